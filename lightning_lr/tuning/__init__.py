"""The peak search."""
