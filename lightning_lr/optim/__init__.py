"""Reading and writing parameter groups, with or without Lightning."""
