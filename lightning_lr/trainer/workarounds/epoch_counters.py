"""After a resume, Lightning miscounts its epochs, and so trains too many steps or too few.

- Resumed from an epoch's last batch, it enters the next without counting it as started. Seen from 2.5 to 2.6.6.
- It counts an epoch twice if `max_steps` had cut that short, and counts an empty one where a stateful loader
  was saved at its end. Seen from 2.4 to 2.6.6.
"""

from typing import Any

from lightning.pytorch import Trainer


def _trackers(trainer: Trainer) -> list[Any]:
    return [trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current]


def mend(trainer: Trainer) -> None:
    """Count the running epoch as started."""
    for tracker in _trackers(trainer):
        if tracker.started == tracker.ready == tracker.processed:
            tracker.started = tracker.ready = tracker.processed + 1


def uncount_extra_epoch(trainer: Trainer, epochs_done: int, *, in_batch: bool) -> None:
    """Take back an epoch that was counted twice. Call it in the first batch of a resume, or in an epoch end before."""
    if _trackers(trainer)[1].processed == epochs_done + 1:
        for tracker in _trackers(trainer):
            tracker.processed -= 1
            tracker.ready = tracker.started = tracker.processed + in_batch
            tracker.completed = tracker.processed - (not in_batch)
