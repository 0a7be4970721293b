"""Counts the samples, tokens or seconds of a budget, and adds them up over the ranks."""
