"""Resumed at a batch that a shorter loader no longer has, Lightning trains that epoch again, or ends it at once.

Which of them depends on the hook that saved. Seen from Lightning 2.4 to 2.6.6.
"""

from lightning.pytorch import Trainer


def leave_one_batch(trainer: Trainer) -> None:
    """Make such an epoch end after one more batch. Call it in `on_train_start` of a resume within an epoch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    counts = progress.current.state_dict()
    too_many = counts["processed"] - (trainer.num_training_batches - 1)
    if too_many > 0 and trainer.num_training_batches > 1 and not progress.is_last_batch:
        progress.current.load_state_dict({name: count - too_many for name, count in counts.items()})
