"""Showing the values in use: to the loggers, in the progress bar and in `callback_metrics`."""

import struct

import torch
from lightning.pytorch import Trainer

from lightning_lr.trainer import internals

_MOST_IN_BAR = 3
_MOST_FRESH_TENSORS = 8


class _BarValue(float):
    """The rich bar's fixed three decimals would show 3e-5 as 0.000."""

    __slots__ = ()

    def __format__(self, spec: str) -> str:
        return format(float(self), ".3g")


class RateLog:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._names: list[str] = []
        self._shown: list[float] | None = None

    def rename(self, names: list[str], peaks: list[float]) -> None:
        for store in internals.metric_stores(self._trainer):
            for name in self._names:
                store.pop(name, None)
        self._names, self._shown = names, None
        self._in_bar = list(range(len(names))) if len(names) <= _MOST_IN_BAR else [peaks.index(max(peaks))]
        self._buffer: bytearray | None = None
        if len(names) > _MOST_FRESH_TENSORS:
            # A new tensor for each of hundreds of groups would cost more than all the rest of a step.
            self._buffer, self._pack = bytearray(8 * len(names)), struct.Struct(f"{len(names)}d").pack_into
            self._views = dict(zip(names, torch.frombuffer(self._buffer, dtype=torch.float64).unbind(), strict=True))

    def show(self, values: list[float]) -> None:
        if values is self._shown:
            return
        self._shown, names = values, self._names
        metrics, bar = internals.metric_stores(self._trainer)
        for index in self._in_bar:
            bar[names[index]] = _BarValue(values[index])
        if self._buffer is None:
            for index, name in enumerate(names):
                metrics[name] = torch.scalar_tensor(values[index], dtype=torch.float64, device="cpu")
            return
        self._pack(self._buffer, 0, *values)
        if metrics.get(names[0]) is not self._views[names[0]]:
            metrics.update(self._views)

    def write(self) -> None:
        """Log what was shown, if Lightning logs this batch."""
        trainer = self._trainer
        step = internals.logging_step(trainer)
        if step is None or not self._shown or not trainer.loggers:
            return
        step = int(trainer.callback_metrics.get("step", step))  # `self.log("step", ...)` sets the axis.
        for logger in trainer.loggers:
            logger.log_metrics(dict(zip(self._names, self._shown, strict=True)), step=step)
