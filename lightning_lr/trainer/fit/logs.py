"""Shows the values in use to the loggers, in the progress bar and in `callback_metrics`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.optim.binding import Binding
from lightning_lr.optim.engine import Engine
from lightning_lr.trainer.adapters import internals, listening
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.budget.meter import Meter

_MOST_IN_BAR = 3


class _BarValue(float):
    """A float that always prints three digits. The rich progress bar would show 3e-5 as 0.000."""

    __slots__ = ()

    def __format__(self, spec: str) -> str:
        return format(float(self), ".3g")


class _Carrier:
    """Stands in for a logger during one call, and adds values to it. A key that the module logs stays the module's."""

    def __init__(self, logger: Logger, values: dict[str, float]) -> None:
        self.logger = logger
        self.values = values

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.logger.log_metrics(metrics=self.values | metrics, step=step)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("logger"), name)


class RateLog:
    """Logs the values. It makes tensors only when somebody reads them, since hundreds would cost more than a step."""

    def __init__(
        self, trainer: Trainer, engines: list[Engine], meters: list[Meter], launched_counts: list[int]
    ) -> None:
        self._trainer = trainer
        self._engines = engines
        self._logged_at: int | None = None
        self._meters = meters
        # The keys that a store of files may have, from this run or from the one that it resumes.
        self._files = {engine.binding.hyperparameter for engine in engines} if launched_counts == [1] else set()
        self._used: list[tuple[list[str], list[float]]] = []  # Each rule's names and values, in the latest batch.
        self._in_bar: list[tuple[Binding, int]] = []
        self._in_callback_metrics = True
        self._listening: Patch | None = None

    def attach(self) -> None:
        self.rename()
        self._listening = listening.to_logging(self._trainer, self._before_read, self._around_logging)

    def detach(self) -> None:
        self._before_read()
        if self._listening is not None:
            self._listening.undo()

    def rename(self) -> None:
        for store in internals.metric_stores(self._trainer):
            for name in self._values():
                store.pop(name, None)
        self._used = []
        self._in_bar = []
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
            values = self._values()
            self._in_callback_metrics = True
            tensors = torch.tensor(list(values.values()), dtype=torch.float64, device="cpu").unbind()
            internals.metric_stores(self._trainer)[0].update(zip(values, tensors, strict=True))

    @contextlib.contextmanager
    def _around_logging(self, theirs: dict[str, Any]) -> Iterator[None]:
        """Let the values travel in the call that logs the loss. Where there is no such call, log them alone."""
        trainer = self._trainer
        loggers = self._trainer.loggers
        values = self._values() if loggers and self._is_due(theirs) else {}
        if not values:
            yield
            return
        self._files.update("".join(key.partition("/")[:2]) for key in theirs)
        self._logged_at = internals.logged_step(trainer)
        values["epoch"] = trainer.current_epoch
        carriers: list[Any] = [_Carrier(logger, self._keyed_for(logger, values)) for logger in loggers]
        for carrier in () if theirs else carriers:
            carrier.log_metrics({}, self._logged_at)
        trainer.loggers = carriers
        try:
            yield
        finally:
            trainer.loggers = loggers

    def _is_due(self, theirs: dict[str, Any]) -> bool:
        trainer = self._trainer
        is_batch = internals.is_logging_a_batch(trainer)
        if trainer.training and theirs:
            return True
        by_epoch = internals.logged_by_training(trainer)
        if not trainer.training:  # The loss of a validation counts if training logs none.
            return bool(theirs) and not is_batch and not by_epoch and self._logged_at != internals.logged_step(trainer)
        epoch_will_log_it = trainer.is_last_batch and any(by_epoch.values())
        return is_batch and not epoch_will_log_it and not by_epoch.get("step")  # That would be another axis.

    def _keyed_for(self, logger: Logger, values: dict[str, float]) -> dict[str, float]:
        if not internals.stores_keys_as_files(logger):
            return values
        return {self._file_name(key): value for key, value in values.items()}

    def _file_name(self, key: str) -> str:
        """Return a key that can be a path. In a store of files, `lr` cannot be a file and also the folder of `lr/0`."""
        folder, slash, _ = key.partition("/")
        if slash and folder in self._files:
            return key.replace("/", "-")
        self._files.add(folder + slash)
        return f"{key}-all" if not slash and f"{key}/" in self._files else key
