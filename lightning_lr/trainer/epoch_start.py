"""A resume within an epoch, or from the last batch of the one before, skips `on_train_epoch_start`.
This makes up for it where the rates depend on that hook."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.trainer import internals, neighbours
from lightning_lr.trainer.messages import Warner


def catch_up(trainer: Trainer, warn: Warner) -> None:
    """Call at the first batch of a fit."""
    module = trainer.lightning_module
    never_started = internals.mend_epoch_counters(trainer)
    for callback in neighbours.callbacks_of(trainer):
        if (
            neighbours.is_a(callback, "GradientAccumulationScheduler")
            or (neighbours.is_a(callback, "StochasticWeightAveraging") and _swa_is_overdue(trainer, callback))
            or (neighbours.is_a(callback, "BaseFinetuning") and never_started)
        ):
            callback.on_train_epoch_start(trainer, module)
    own_hook = type(module).on_train_epoch_start.__qualname__ != "ModelHooks.on_train_epoch_start"
    if never_started and own_hook and neighbours.groups_may_join(trainer):
        warn(
            f"After this resume, Lightning skips on_train_epoch_start for epoch {trainer.current_epoch}. A group "
            "that your hook adds there is missing: add it from a BaseFinetuning callback, or save at epoch ends."
        )


def _swa_is_overdue(trainer: Trainer, swa: Any) -> bool:
    return bool(swa.swa_start <= trainer.current_epoch <= swa.swa_end) and not neighbours.swa_has_started(trainer)
