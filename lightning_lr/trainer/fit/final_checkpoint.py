"""Ends a run with a validation and a checkpoint, when a rule has stopped it."""

import weakref

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lr.trainer.adapters import checkpoint_files, other_callbacks, probe
from lightning_lr.trainer.adapters.other_callbacks import validates
from lightning_lr.trainer.extra_validation import validate_aside
from lightning_lr.trainer.fit.tracker import Position
from lightning_lr.trainer.reporter import say
from lightning_lr.trainer.workarounds.saved_only_as_last import has_saved_final_step


def conclude(trainer: Trainer, position: Position, cause: str, restored: bool) -> None:
    """Validate and save the final weights, unless the Trainer's own settings have done so.

    `restored` says that the best weights have come back since the latest score and checkpoint.
    """
    probe.require("ending a run", trainer)
    if position.validated_at != position.batches and validates(trainer):
        validate_aside(trainer, trainer.current_epoch - 1)
        restored = False
    savers = [] if other_callbacks.is_dev_run(trainer) else other_callbacks.find_all(trainer, ModelCheckpoint)
    behind = [saver for saver in savers if restored or not has_saved_final_step(saver, trainer)]
    if behind and behind == savers:
        _save_under_own_name(trainer, behind.pop(0), cause, restored)
    for saver in behind:
        checkpoint_files.save_as_final(
            saver, trainer, None, ranks_it=not (restored and other_callbacks.is_ranked(saver))
        )


def _save_under_own_name(trainer: Trainer, saver: ModelCheckpoint, cause: str, restored: bool) -> None:
    path = checkpoint_files.free_path(saver, trainer, f"{cause}-step={trainer.global_step}")
    if saver.monitor is None:
        saver.best_model_path = path  # With nothing to monitor, its best is its latest.
    trainer.save_checkpoint(path)
    checkpoint_files.save_as_final(saver, trainer, path, ranks_it=not restored)
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.after_save_checkpoint(weakref.proxy(saver))
    say(f"Saved the final model to {path}")
