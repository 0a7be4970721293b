"""Resumed at the end of an epoch, Lightning may take that epoch up again instead of starting the next.

It does so under `max_steps`, from `on_train_epoch_start`, and from the last batch of a stream or of a loader that
then grows. The result is an epoch that is empty, has one batch, or counts its batches on from the last.
From the last batch of any loader, it starts the next epoch without `on_train_epoch_start`.
Seen from Lightning 2.4 to 2.6.6.
"""

from typing import Any

from lightning.pytorch import Trainer


def move_on(trainer: Trainer, epoch_is_over: bool) -> None:
    """Make Lightning start the next epoch if the saved one is finished. Call it in `on_train_start`."""
    fit_loop: Any = trainer.fit_loop
    loop = fit_loop.epoch_loop
    epochs = fit_loop.epoch_progress
    batches = loop.batch_progress
    finished = (epoch_is_over or batches.is_last_batch) and batches.current.processed == batches.current.ready
    if not loop.restarting or not finished:
        return
    if getattr(loop, "restarted_on_train_batch_end", False):
        batches.increment_completed()
        loop._batches_that_stepped += 1
        if epochs.total.started == epochs.total.processed:  # It has closed the epoch, but would not open the next.
            _forget_restart(fit_loop)
    elif epochs.total.started > epochs.total.processed:
        return  # Its validation or its closing hooks are still to come.
    else:
        epochs.current.processed += epochs.total.processed > epochs.current.processed  # Lightning 2.4 took one back.
        for tracker in (epochs.total, epochs.current):
            tracker.ready = tracker.started = tracker.completed = tracker.processed
        _forget_restart(fit_loop)
    _forget_restart(loop)
    loop.restarting = False


def _forget_restart(loop: Any) -> None:
    if hasattr(loop, "reset_restart_stage"):  # From Lightning 2.5 on.
        loop.reset_restart_stage()
