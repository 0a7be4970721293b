"""Resumed from an epoch's last batch, Lightning enters the next epoch without counting it as started.

A later resume then trains too many steps or too few. Seen from Lightning 2.5 to 2.6.6.
"""

from typing import Any

from lightning.pytorch import Trainer


def mend(trainer: Trainer) -> bool:
    """Call within an epoch. Says whether that had never been started."""
    progress = trainer.fit_loop.epoch_progress
    trackers: list[Any] = [progress.total, progress.current]
    uncounted = [tracker for tracker in trackers if tracker.started == tracker.ready == tracker.processed]
    for tracker in uncounted:
        tracker.started = tracker.ready = tracker.processed + 1
    return bool(uncounted)
