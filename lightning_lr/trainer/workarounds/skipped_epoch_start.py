"""Resumed within an epoch, Lightning skips `on_train_epoch_start`.

This makes up for it where the rates depend on that hook. Seen from Lightning 2.5 to 2.6.6.
"""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging

from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.adapters.other_callbacks import is_a


def make_up(trainer: Trainer) -> None:
    """Call the skipped hook on the callbacks that the rates depend on. Call it at the first batch of a fit."""
    for callback in other_callbacks.callbacks_of(trainer):
        is_overdue = is_a(callback, StochasticWeightAveraging) and _swa_is_overdue(trainer, callback)
        if is_overdue or is_a(callback, GradientAccumulationScheduler):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)


def _swa_is_overdue(trainer: Trainer, swa: Any) -> bool:
    return bool(swa.swa_start <= trainer.current_epoch <= swa.swa_end) and not other_callbacks.swa_has_started(trainer)
