"""Reads and writes parameter groups, with or without Lightning."""
