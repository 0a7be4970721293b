"""Runs a validation outside Lightning's own order."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar

from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.other_callbacks import callbacks_of, is_a
from lightning_lr.trainer.state.parts import Moment
from lightning_lr.trainer.state.random_state import RandomState

_LEFT_OUT = (Checkpoint, EarlyStopping, ProgressBar)


def validate_aside(trainer: Trainer, epoch: int) -> None:
    """Validate as of that epoch. It saves no checkpoint, stops no run, and puts the random state back."""
    callbacks = [each for each in callbacks_of(trainer) if not any(is_a(each, cls) for cls in _LEFT_OUT)]
    with Moment(RandomState(trainer.strategy.root_device)):
        internals.run_validation(trainer, callbacks, epoch)
