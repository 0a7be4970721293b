"""Lengths, curves and ways to combine them. Nothing here has state."""
