"""With `save_last`, Lightning writes `last.ckpt` at every epoch's end and counts that step as saved.

It has not asked whether the step is the best, so "best" would miss a cooled model.
Seen in Lightning 2.4, and not in 2.6.6.
"""

from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters import checkpoint_files


def has_saved_final_step(model_checkpoint: Any, trainer: Trainer) -> bool:
    """Say whether a `ModelCheckpoint` has saved the final step, other than as `last.ckpt` alone."""
    periods = (
        (trainer.global_step, model_checkpoint._every_n_train_steps),
        (trainer.current_epoch, model_checkpoint.every_n_epochs),
    )
    only_as_last = model_checkpoint.save_last and not any(every and count % every == 0 for count, every in periods)
    return checkpoint_files.last_saved_step(model_checkpoint) == trainer.global_step and not only_as_last
