"""Lets `BaseFinetuning` derive the rate of a new group from the first group's peak, and not from a scheduled value."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BackboneFinetuning, BaseFinetuning
from torch.optim import Optimizer

from lightning_lr.optim.engine import Engine
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.adapters.patch import Patch


class PeaksForFinetuning:
    """Shows the peaks to each `finetune_function` during a fit. The rate of a group that it adds is then a peak too.

    `BackboneFinetuning` is left alone, since it follows the rate in use on purpose.
    """

    def __init__(self, trainer: Trainer, engines: list[Engine]) -> None:
        self._engines = engines
        finetunings = other_callbacks.find_all(trainer, BaseFinetuning)
        self._callbacks = [each for each in finetunings if not other_callbacks.is_a(each, BackboneFinetuning)]
        self._patches: list[Patch] = []

    def attach(self) -> None:
        for callback in self._callbacks:
            with_peaks = functools.partial(self._finetune, callback.finetune_function)
            self._patches.append(Patch(callback, finetune_function=with_peaks))

    def detach(self) -> None:
        for patch in self._patches:
            patch.undo()

    def _finetune(self, function: Callable[..., None], module: Any, epoch: int, optimizer: Optimizer) -> None:
        swapped = []
        for engine in self._engines:
            for slot, launched in zip(engine.binding.slots, engine.launched_peaks().values(), strict=True):
                shown = launched if slot.tensor is None else torch.full_like(slot.tensor, launched)
                swapped.append((slot, slot.held(), shown))
                slot.put(shown)
        try:
            function(module, epoch, optimizer)
        finally:
            for slot, held, shown in swapped:
                if slot.held() is shown:  # Otherwise the function has written it, which the rule will notice.
                    slot.put(held)
