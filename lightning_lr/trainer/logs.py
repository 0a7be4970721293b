"""Showing the values in use: to the loggers, in the progress bar and in `callback_metrics`."""

import struct

import torch
from lightning.pytorch import Trainer

from lightning_lr.trainer import internals

_MOST_IN_BAR = 3
_MOST_FRESH_TENSORS = 8
_ROWS_AT_ONCE = 64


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
        self._pack = struct.Struct(f"{len(names)}d").pack_into
        self._rows: list[tuple[int, dict[str, torch.Tensor]]] = []

    def show(self, values: list[float]) -> None:
        if values is self._shown or not values:
            return
        self._shown = values
        metrics, bar = internals.metric_stores(self._trainer)
        for index in self._in_bar:
            bar[self._names[index]] = _BarValue(values[index])
        if not self._rows:
            self._make_rows()
            metrics.update(self._rows[0][1])
        if len(values) > _MOST_FRESH_TENSORS:  # New tensors for hundreds of groups would cost more than a step.
            offset = 0
        else:
            offset, tensors = self._rows.pop()
            metrics.update(tensors)
        self._pack(self._buffer, offset, *values)

    def _make_rows(self) -> None:
        """Tensors for `callback_metrics` are made many at a time, as views of memory that Python can fill."""
        size = len(self._names)
        count = 1 if size > _MOST_FRESH_TENSORS else _ROWS_AT_ONCE
        self._buffer = bytearray(8 * size * count)
        cells = torch.frombuffer(self._buffer, dtype=torch.float64).unbind()
        starts = range(0, size * count, size)
        self._rows = [(8 * at, dict(zip(self._names, cells[at : at + size], strict=True))) for at in starts]

    def write(self) -> None:
        """Log what was shown, if Lightning logs this batch."""
        trainer = self._trainer
        step = internals.logging_step(trainer)
        if step is None or not self._shown or not trainer.loggers:
            return
        step = int(trainer.callback_metrics.get("step", step))  # `self.log("step", ...)` sets the axis.
        for logger in trainer.loggers:
            logger.log_metrics(dict(zip(self._names, self._shown, strict=True)), step=step)
