"""Lightning 2.4 trains the last batch of a step checkpoint again, which moves every later epoch by a step.

Mended in Lightning 2.5.
"""

from typing import Any

from lightning.pytorch import Trainer


def count_it(trainer: Trainer) -> None:
    """Count the last batch of the checkpoint as completed. Call it before the first batch."""
    loop: Any = trainer.fit_loop.epoch_loop
    total = loop.batch_progress.total
    if hasattr(loop, "restarted_on_train_batch_end") or total.processed != total.completed + 1:
        return
    loop.batch_progress.increment_completed()
    loop._batches_that_stepped += not loop._should_accumulate()
    if loop.batch_progress.is_last_batch:
        epochs = trainer.fit_loop.epoch_progress
        epochs.increment_processed()
        epochs.increment_completed()
        epochs.reset_on_restart()
        loop.restarting = False
