"""`AutoLR` and `LIGHTNING_LR`. They only choose, and build the same objects that a user could write."""
