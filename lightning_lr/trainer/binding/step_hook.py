"""Refuses a module's own `lr_scheduler_step` if it does what a rule cannot repeat."""

import copy
import dis
import inspect
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.binding.kept_schedulers import CannotFollow

_METRICS = {"callback_metrics", "logged_metrics", "progress_bar_metrics"}
_DURING_TRAINING = ("on_train_", "on_validation_", "on_before_", "on_after_", "training_step", "validation_step")
_EPOCHS_TRIED = (0, 1, 2, 3, 5, 10, 30, 100)
_READING = 0.625


def check(trainer: Trainer, schedulers: list[Any], plateaus: list[Any]) -> None:
    module = trainer.lightning_module
    if internals.is_lightnings(module.lr_scheduler_step):
        return
    read = _attributes(module.lr_scheduler_step, ("LOAD_ATTR", "LOAD_METHOD"))
    if results := read & (_METRICS | _written_in_training(module)):
        raise CannotFollow(schedulers[0], f"lr_scheduler_step reads {min(results)}, which depends on the training")
    for plateau in plateaus:
        if not all(_hands_the_reading_on(trainer, plateau, epoch) for epoch in _EPOCHS_TRIED):
            raise CannotFollow(plateau, "lr_scheduler_step reads its metric in its own way")


def _attributes(function: Any, operations: tuple[str, ...]) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {each.argval for each in dis.get_instructions(code) if each.opname in operations} if code else set()


def _written_in_training(module: LightningModule) -> set[str]:
    hooks = [getattr(type(module), name) for name in dir(type(module)) if name.startswith(_DURING_TRAINING)]
    return {name for hook in hooks for name in _attributes(hook, ("STORE_ATTR",))}


def _hands_the_reading_on(trainer: Trainer, plateau: Any, epoch: int) -> bool:
    given = []
    stand_in = copy.copy(plateau)
    Patch(stand_in, step=lambda metrics=None, epoch=None: given.append(metrics))
    with internals.standing_at(trainer, 1 + 100 * epoch, epoch):
        trainer.lightning_module.lr_scheduler_step(stand_in, torch.tensor(_READING))
    return given == [_READING]
