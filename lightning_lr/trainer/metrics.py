"""Reading the monitored metric: once for each validation, only when fresh, and alike on all ranks."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_lr.control.plateau import Plateau
from lightning_lr.schedules import checks
from lightning_lr.trainer import internals
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.saved import LoopState

_ABSENCES_BORNE = 3


def validates(trainer: Trainer) -> bool:
    batches = trainer.num_val_batches  # Empty until the loaders are first needed.
    return trainer.enable_validation and (not batches or sum(batches) > 0)


class MetricFeed:
    """Passes readings to `deliver`. All ranks must call it alike, since a reading is a collective call."""

    def __init__(
        self,
        trainer: Trainer,
        plateau: Plateau,
        loop: LoopState,
        deliver: Callable[[float], None],
        warn: Warner,
    ) -> None:
        self._trainer, self._plateau, self._loop = trainer, plateau, loop
        self._deliver, self._warn = deliver, warn
        self._latest: Any = None
        self.waiting = False  # For a value that may yet be logged at the end of the epoch.
        self._epoch_hooks_ran = False
        self._absences = 0

    def after_validation(self) -> None:
        # The extra validation of a stopped run would make its resume differ from an uninterrupted one.
        if self._trainer.should_stop and not internals.validation_is_scheduled(self._trainer):
            return
        epoch_is_over = self._loop.epoch_batches == 0
        if self._read(last_chance=not epoch_is_over):
            self._loop.metric_comes_late = False
        elif epoch_is_over:
            self.waiting, self._epoch_hooks_ran = True, False

    def after_last_batch(self) -> None:
        if not validates(self._trainer):
            self.waiting, self._epoch_hooks_ran = True, False

    def at_epoch_end(self) -> None:
        """The module's own hook comes after this one, so what that logs is read by `settle`."""
        self.settle(last_chance=False)
        self._epoch_hooks_ran = True

    def settle(self, *, last_chance: bool = True) -> None:
        if self.waiting:
            found = self._read(last_chance)
            self._loop.metric_comes_late |= found
            self.waiting = not (found or last_chance)

    def before_saving(self, loop: LoopState, unvalidated: bool) -> LoopState:
        """The loop state to save, with any reading that a resume from here would lose."""
        trainer = self._trainer
        could_hang = trainer.interrupted and trainer.world_size > 1
        if self._epoch_hooks_ran and not could_hang:
            self.settle(last_chance=False)
        late = loop.metric_may_come_late or not validates(trainer)
        if unvalidated and internals.validation_is_scheduled(trainer):
            return replace(loop, due="validation", due_epoch=trainer.current_epoch)
        if self.waiting and late and (could_hang or not self._epoch_hooks_ran):
            return replace(loop, due="epoch")
        return loop

    def report_missed(self, step: float) -> None:
        self.waiting = False
        self._warn(
            f"The plateau rule missed the validation at step {step:.0f}: the checkpoint was saved before "
            f"{self._plateau.monitor!r} was read, and it cannot be computed again. Later cuts may come one "
            "reading late. ModelCheckpoint(save_on_train_epoch_end=True), without every_n_train_steps, avoids this."
        )

    def _read(self, last_chance: bool) -> bool:
        monitor = self._plateau.monitor
        logged = self._trainer.callback_metrics
        value = logged.get(monitor)
        scalar = value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, numbers.Real)
        fresh = scalar and not _same_reading(value, self._latest)
        self._latest = value
        own = [float(value) if value is not None and fresh else 0.0, fresh, value is not None, scalar]
        total, fresh_ranks, logging_ranks, scalar_ranks = self._sum_over_ranks(own)
        if scalar_ranks < logging_ranks:
            raise ValueError(
                f"Plateau monitors {monitor!r}, which is not a scalar. Log a single number, such as its mean."
            )
        if fresh_ranks:
            self._loop.metric_seen = True
            self._deliver(total / fresh_ranks)
        elif last_chance and not self._loop.metric_seen:
            self._report_absent(list(logged), strict=self._plateau.strict)
        elif last_chance and not logging_ranks:
            # Seen before the resume but not since. One that is logged at some validations only may still come.
            self._absences += 1
            if self._absences == _ABSENCES_BORNE:
                self._report_absent(list(logged), strict=False)
        return bool(fresh_ranks)

    def _sum_over_ranks(self, own: list[float]) -> list[float]:
        if self._trainer.world_size == 1:
            return own
        strategy = self._trainer.strategy
        tensor = torch.tensor(own, dtype=torch.float64, device=strategy.root_device)
        return list(strategy.reduce(tensor, reduce_op="sum").tolist())

    def _report_absent(self, keys: list[str], *, strict: bool) -> None:
        monitor = self._plateau.monitor
        message = (
            f"Plateau monitors {monitor!r}, which was not logged.{checks.suggestion(monitor, keys)} The logged "
            f"keys are: {', '.join(keys[:50]) or 'none'}. Call self.log({monitor!r}, ...), or monitor one of those"
        )
        if strict:
            raise ValueError(f"{message}; strict=False makes this a warning.")
        self._warn(f"{message}. Until then it counts no readings.", topic="no reading")


def _same_reading(value: object, latest: object) -> bool:
    """Keys stay in `callback_metrics` for the whole fit. A value logged again has new storage, even if equal;
    and since the latest is kept alive, its address cannot have been reused."""
    if not isinstance(value, torch.Tensor) or not isinstance(latest, torch.Tensor):
        return False
    return value.data_ptr() == latest.data_ptr() != 0
