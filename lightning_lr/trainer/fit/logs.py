"""Shows the values in use to the loggers, in the progress bar and in `callback_metrics`."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.optim.binding import Binding
from lightning_lr.optim.engine import Engine
from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.budget.meter import Meter
from lightning_lr.trainer.messages import Warner

_MOST_IN_BAR = 3


class _BarValue(float):
    """A float that always prints three digits. The rich progress bar would show 3e-5 as 0.000."""

    __slots__ = ()

    def __format__(self, spec: str) -> str:
        return format(float(self), ".3g")


class RateLog:
    """Logs the values. It makes tensors only when somebody reads them, since hundreds would cost more than a step."""

    def __init__(
        self, trainer: Trainer, engines: list[Engine], meters: list[Meter], launched_counts: list[int], warn: Warner
    ) -> None:
        self._trainer, self._engines, self._warn = trainer, engines, warn
        self._meters = meters
        # The keys that a store of files may have, from this run or from the one that it resumes.
        self._files = {engine.binding.hyperparameter for engine in engines} if launched_counts == [1] else set()
        self._used: list[tuple[list[str], list[float]]] = []  # Each rule's names and values, in the latest batch.
        self._in_bar: list[tuple[Binding, int]] = []
        self._in_callback_metrics = True

    def attach(self) -> None:
        self.rename()
        internals.listen_to_logging(self._trainer, self._before_read, self._on_batch_logged)

    def detach(self) -> None:
        self._before_read()
        internals.stop_listening(self._trainer)

    def rename(self) -> None:
        for store in internals.metric_stores(self._trainer):
            for name in self._values():
                store.pop(name, None)
        self._used, self._in_bar = [], []
        for engine in self._engines:
            peaks = engine.controller.baseline.peaks
            shown = range(len(peaks)) if len(peaks) <= _MOST_IN_BAR else [peaks.index(max(peaks))]
            self._in_bar += [(engine.binding, index) for index in shown]

    def show(self) -> None:
        self._used = [(engine.binding.names, engine.binding.written) for engine in self._engines]
        self._in_callback_metrics = False
        _, bar = internals.metric_stores(self._trainer)
        for binding, index in self._in_bar:
            bar[binding.names[index]] = _BarValue(binding.written[index])

    def refresh(self) -> None:
        """Note that a count has changed since the batch began."""
        self._in_callback_metrics = False

    def _values(self) -> dict[str, float]:
        consumed = {f"consumed_{meter.unit}s": meter.total for meter in self._meters if self._used}
        recovery = next(filter(None, (engine.controller.adjustment(Recovery) for engine in self._engines)), None)
        counts = {"skipped_updates": recovery.skipped, "rewinds": recovery.rewinds} if recovery and self._used else {}
        return (
            consumed
            | counts
            | {name: value for names, values in self._used for name, value in zip(names, values, strict=True)}
        )

    def _before_read(self) -> None:
        if not self._in_callback_metrics:
            self._in_callback_metrics, values = True, self._values()
            tensors = torch.tensor(list(values.values()), dtype=torch.float64, device="cpu").unbind()
            internals.metric_stores(self._trainer)[0].update(zip(values, tensors, strict=True))

    def _on_batch_logged(self, step: int, theirs: dict[str, Any]) -> None:
        values = self._values()
        if shared := values.keys() & theirs.keys():
            self._warn(
                f"Your code logs {min(shared)!r}, and so does ScheduleCallback, which gives two points for each step. "
                "Remove your own call of self.log, or pass log=False.",
                topic="own key",
            )
        self._files.update(theirs)
        for logger in self._trainer.loggers if values else ():
            own = (
                {self._file_name(key): value for key, value in values.items()}
                if internals.stores_keys_as_files(logger)
                else values
            )
            logger.log_metrics(own | {"epoch": self._trainer.current_epoch}, step=step)

    def _file_name(self, key: str) -> str:
        """Return a key that can be a path. In a store of files, `lr` cannot be a file and also the folder of `lr/0`."""
        folder, slash, _ = key.partition("/")
        if slash and folder in self._files:
            return key.replace("/", "-")
        self._files.add(folder + slash)
        return f"{key}-all" if not slash and f"{key}/" in self._files else key
