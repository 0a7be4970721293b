"""Resumed within an epoch, or from the last batch of the one before, Lightning skips `on_train_epoch_start`.

This makes up for it where the rates depend on that hook. Seen from Lightning 2.5 to 2.6.6.
"""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler, StochasticWeightAveraging

from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.messages import Warner


def make_up(trainer: Trainer, never_started: bool, warn: Warner) -> None:
    """Call the skipped hook on the callbacks that the rates depend on. Call it at the first batch of a fit."""
    module = trainer.lightning_module
    for callback in other_callbacks.callbacks_of(trainer):
        if (
            is_a(callback, GradientAccumulationScheduler)
            or (is_a(callback, StochasticWeightAveraging) and _swa_is_overdue(trainer, callback))
            or (is_a(callback, BaseFinetuning) and never_started)
        ):
            callback.on_train_epoch_start(trainer, module)
    own_hook = type(module).on_train_epoch_start.__qualname__ != "ModelHooks.on_train_epoch_start"
    if never_started and own_hook and other_callbacks.groups_may_join(trainer):
        warn(
            f"After this resume, Lightning skips on_train_epoch_start for epoch {trainer.current_epoch}. A group "
            "that your hook adds there is missing: add it from a BaseFinetuning callback, or save at epoch ends."
        )


def _swa_is_overdue(trainer: Trainer, swa: Any) -> bool:
    return bool(swa.swa_start <= trainer.current_epoch <= swa.swa_end) and not other_callbacks.swa_has_started(trainer)
