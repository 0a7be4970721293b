"""Keeps a cooldown branch from removing or replacing the files of the run that it branches off."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_lr.trainer.adapters import checkpoint_files, other_callbacks, probe

_PREFIX = "cooldown-"


def spare_the_trunk(trainer: Trainer, *, starts_here: bool) -> None:
    """Make each `ModelCheckpoint` save under new names, and remove only what the branch itself has saved."""
    probe.require("a cooldown branch", trainer)
    for saver in other_callbacks.find_all(trainer, ModelCheckpoint):
        checkpoint_files.count_versions(saver)
        if starts_here:
            checkpoint_files.forget_saved_files(saver)
        name = saver.filename or "{epoch}-{step}"
        if getattr(saver, "save_on_exception", False) and not name.startswith(_PREFIX):
            saver.filename = _PREFIX + name  # After an exception, Lightning counts no versions.
    for rescuer in other_callbacks.find_all(trainer, OnExceptionCheckpoint):
        rescuer.filename = _PREFIX + rescuer.filename.removeprefix(_PREFIX)
