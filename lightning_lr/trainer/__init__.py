"""The callback, and the ways in that build one."""
