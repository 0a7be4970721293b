"""Saves time in each process of the tests. Python runs this at its start, when the folder is on PYTHONPATH."""

import atexit
import functools
import gc
import importlib.metadata

# Collections take a third of the time that a process needs to import Lightning and to end.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

# Each Trainer would read the metadata of every installed package again.
importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)
