"""Lets `BaseFinetuning` derive the rate of a new group from the first group's peak, and not from a scheduled value."""

import functools
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BackboneFinetuning, BaseFinetuning
from torch.optim import Optimizer

from lightning_lr.optim.engine import Engine
from lightning_lr.trainer.adapters import other_callbacks


class PeaksForFinetuning:
    """Shows the peaks to each `finetune_function` during a fit. The rate of a group that it adds is then a peak too.

    `BackboneFinetuning` is left alone, since it follows the rate in use on purpose.
    """

    def __init__(self, trainer: Trainer, engines: list[Engine]) -> None:
        self._engines = engines
        finetunings = other_callbacks.find_all(trainer, BaseFinetuning)
        self._callbacks = [each for each in finetunings if not other_callbacks.is_a(each, BackboneFinetuning)]

    def attach(self) -> None:
        for callback in self._callbacks:
            vars(callback)["finetune_function"] = _WithPeaks(callback, self._engines)

    def detach(self) -> None:
        for callback in self._callbacks:
            vars(callback).pop("finetune_function", None)


class _WithPeaks:
    def __init__(self, callback: BaseFinetuning, engines: list[Engine]) -> None:
        self._callback = callback
        self._engines = engines

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the callback its own method back."""
        return functools.partial, (type(self._callback).finetune_function, self._callback)

    def __call__(self, module: Any, epoch: int, optimizer: Optimizer) -> None:
        swapped = []
        for engine in self._engines:
            for slot, peak in zip(engine.binding.slots, engine.controller.baseline.real_peaks, strict=True):
                launched = engine.binding.as_launched(peak)
                shown = launched if slot.tensor is None else torch.full_like(slot.tensor, launched)
                swapped.append((slot, slot.held(), shown))
                slot.put(shown)
        try:
            type(self._callback).finetune_function(self._callback, module, epoch, optimizer)
        finally:
            for slot, held, shown in swapped:
                if slot.held() is shown:  # Otherwise the function has written it, which the rule will notice.
                    slot.put(held)
