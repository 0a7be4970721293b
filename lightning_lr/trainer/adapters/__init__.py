"""Access to the private attributes of Lightning and torch, to other callbacks and to other ranks."""
