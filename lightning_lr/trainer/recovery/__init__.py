"""Skips bad updates, and rewinds a run that has diverged."""

# Pickles and configs name the class by this path.
from lightning_lr.trainer.recovery.callback import DivergenceRecovery

__all__ = ["DivergenceRecovery"]
