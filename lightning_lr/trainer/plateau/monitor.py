"""Reads the monitored metric once for each validation, only when it is fresh, and alike on all ranks."""

import math
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_lr.control.fields import Fields
from lightning_lr.control.plateau import Plateau
from lightning_lr.schedules import checks
from lightning_lr.trainer.adapters import internals, other_callbacks, ranks
from lightning_lr.trainer.adapters.other_callbacks import validates
from lightning_lr.trainer.fit.tracker import LoopTracker, Phase, Position
from lightning_lr.trainer.reporter import say, warn
from lightning_lr.trainer.workarounds import partial_mean

_ABSENCES_ALLOWED = 3
_ABOUT_VALIDATION = re.compile(r"(^|[_/.])(val|valid|validation)([_/.]|$)", re.IGNORECASE)


class _Sighting(NamedTuple):
    fresh: float | None  # The mean over the ranks that have logged it since the last reading.
    logged: bool
    scalar: bool


class Monitor:
    """Passes readings to `deliver`. All ranks must call it alike, since a reading is a collective call."""

    def __init__(
        self,
        trainer: Trainer,
        plateau: Plateau,
        tracker: LoopTracker,
        loop: Fields,
        is_same_metric: bool,
        deliver: Callable[[float], None],
    ) -> None:
        self._trainer = trainer
        self._plateau = plateau
        self._tracker = tracker
        self._deliver = deliver
        self._seen = loop.of_type("metric_seen", bool) and is_same_metric
        self._comes_late = loop.of_type("metric_comes_late", bool)  # It is logged after any validation of the epoch.
        # A reading that was still to come: from the "validation", at this "epoch" end, or "later" at the next.
        self._was_due = loop.one_of("due", (None, "validation", "epoch", "later"))
        self.lost_validation = loop.count("due_epoch") if self._was_due == "validation" else None  # Its epoch.
        self._uncounted = loop.optional("reading", loop.of_type, float) if is_same_metric else None
        self._latest: Any = None
        self._waiting = self._was_due == "later"  # For a value that may yet be logged at the end of the epoch.
        self._absences = 0
        # The readings so far, if no validation has ever gone without one.
        self._streak = loop.optional("metric_streak", loop.count) if self._seen else 0
        # The sum and the count of a mean over the epoch, from before the resume.
        earlier = loop.optional("partial_mean", loop.section) if is_same_metric else None
        self._partial_mean = None if earlier is None else [earlier.of_type(0, float), earlier.number(1)]
        self._lacks_batches = tracker.position.epoch_batches > 0 and earlier is None

    def after_batch(self) -> None:
        if self._partial_mean and partial_mean.add_back(self._trainer, self._plateau.monitor, *self._partial_mean):
            self._partial_mean = None

    def check_source(self) -> None:
        """Refuse at once a metric that only a validation could log, if validation is switched off."""
        trainer = self._trainer
        only_source = _ABOUT_VALIDATION.search(self._plateau.monitor) and other_callbacks.user_has_hook(
            trainer, "validation_step"
        )
        if self._plateau.strict and only_source and not validates(trainer):
            if not other_callbacks.user_has_hook(trainer, "on_train_epoch_end") and not other_callbacks.is_dev_run(
                trainer
            ):
                self._report_absent(strict=True)

    @property
    def _may_come_late(self) -> bool:
        return self._comes_late or not self._seen

    def after_validation(self) -> None:
        # The extra validation of a stopped run would make its resume differ from an uninterrupted one.
        if self._trainer.should_stop and not internals.validation_is_scheduled(self._trainer):
            return
        if self._is_epoch_mean():
            self._waiting = True
            return
        epoch_is_over = self._tracker.position.epoch_batches == 0
        may_wait = epoch_is_over or self._comes_late or (not self._seen and self._expected_at_epoch_end())
        if self._read(last_chance=not may_wait):
            self._comes_late = self._waiting = False
        elif may_wait:
            self._waiting = True

    def _is_epoch_mean(self) -> bool:
        """Say whether training logs the metric by epoch. Until the epoch ends, its key may hold the last batch's."""
        trainer = self._trainer
        monitor = self._plateau.monitor
        own = monitor in internals.logged_for_the_epoch(trainer) and not internals.logged_by_validation(
            trainer, monitor
        )
        return ranks.sums(trainer, [own])[0] > 0

    def _expected_at_epoch_end(self) -> bool:
        trainer = self._trainer
        by_hook = (
            other_callbacks.user_has_hook(trainer, "on_train_epoch_end") and trainer.num_training_batches < math.inf
        )
        return ranks.sums(trainer, [by_hook])[0] > 0

    def after_last_batch(self) -> None:
        self._waiting |= not validates(self._trainer)

    def read_pending(self, last_chance: bool) -> None:
        if self._waiting and self._tracker.position.epoch_batches == 0:
            found = self._read(last_chance)
            self._comes_late |= found
            self._waiting = not (found or last_chance)

    def save(self, position: Position, counts: bool, on_all_ranks: bool) -> dict[str, Any]:
        """Return the state for a checkpoint, with any reading that a resume would lose. It changes nothing."""
        trainer = self._trainer
        due = None
        reading = None
        after_batch = self._tracker.phase is Phase.AFTER_BATCH or position.batches != self._tracker.position.batches
        epoch_just_ended = after_batch and position.epoch_batches == 0
        if counts and after_batch and internals.validation_is_scheduled(trainer):
            due = "validation"
        elif self._waiting and position.epoch_batches:
            due = "later"
        elif counts and (self._waiting or (epoch_just_ended and not validates(trainer))):
            if on_all_ranks and self._tracker.phase in (Phase.AFTER_EPOCH, Phase.BEFORE_EPOCH):
                reading = self._look().fresh
            if reading is None and (self._may_come_late or not validates(trainer)):
                due = "epoch"
        so_far = self._partial_mean or partial_mean.save(trainer, self._plateau.monitor)
        return {
            "metric_seen": self._seen,
            "metric_comes_late": self._comes_late,
            "metric_streak": self._streak or None,
            "due": due,
            "due_epoch": trainer.current_epoch if due else 0,
            "reading": reading,
            "partial_mean": so_far if position.epoch_batches and not self._lacks_batches else None,
        }

    def catch_up(self, validated: bool) -> None:
        """After a resume, count the reading that the checkpoint holds, or say that one is lost."""
        epoch_is_over = self._tracker.position.epoch_batches == 0
        lost = self._waiting and epoch_is_over and self._may_come_late
        self._waiting &= not epoch_is_over
        if self._uncounted is not None:
            self._seen = self._comes_late = True
            self._deliver(self._uncounted)
        elif self._was_due in ("validation", "epoch") and (lost or not validated):
            say(
                f"The plateau rule missed the reading at step {self._tracker.position.progress.step:.0f}: the "
                f"checkpoint was saved before {self._plateau.monitor!r} was read, and it cannot be computed again. "
                "Later cuts may come one reading late."
            )

    def _look(self) -> _Sighting:
        value = self._trainer.callback_metrics.get(self._plateau.monitor)
        scalar = value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, numbers.Real)
        fresh = scalar and not _same_reading(value, self._latest)
        own = [float(value) if value is not None and fresh else 0.0, fresh, value is not None, scalar]
        total, fresh_ranks, logging_ranks, scalar_ranks = ranks.sums(self._trainer, own)
        return _Sighting(total / fresh_ranks if fresh_ranks else None, logging_ranks > 0, scalar_ranks == logging_ranks)

    def _read(self, last_chance: bool) -> bool:
        sighting = self._look()
        monitor = self._plateau.monitor
        self._latest = self._trainer.callback_metrics.get(monitor)
        if not sighting.scalar:
            raise ValueError(
                f"Plateau monitors {monitor!r}, which is not a scalar. Log a single number, such as its mean."
            )
        if sighting.fresh is not None and self._is_partial():
            self._seen = True
            say(f"The plateau rule leaves out this epoch's {monitor!r}, which lacks the batches before the resume.")
        elif sighting.fresh is not None:
            self._seen = True
            self._streak = None if self._streak is None or self._absences else self._streak + 1
            self._deliver(sighting.fresh)
        elif last_chance and not self._seen:
            self._report_absent(strict=self._plateau.strict)
        elif last_chance and sighting.logged:
            self._streak = None
        elif last_chance:
            self._note_gone()
        return sighting.fresh is not None

    def _is_partial(self) -> bool:
        lacks_batches = self._lacks_batches
        self._lacks_batches = False
        return lacks_batches and self._is_epoch_mean()

    def _note_gone(self) -> None:
        """Deal with a metric that was seen before the resume, but not since."""
        self._absences += 1
        if self._streak is not None and self._streak > 1:
            self._report_absent(strict=self._plateau.strict)
        elif self._absences == _ABSENCES_ALLOWED:  # One that is logged at some validations only may still come.
            self._report_absent(strict=self._plateau.strict and self._streak is not None)

    def _report_absent(self, *, strict: bool) -> None:
        monitor = self._plateau.monitor
        keys = list(self._trainer.callback_metrics)
        listed = ", ".join(keys[:50]) or "none"
        message = (
            f"Plateau monitors {monitor!r}, which was not logged.{checks.suggestion(monitor, keys)} The logged "
            f"keys are: {listed}. Call self.log({monitor!r}, ...), or monitor one of those"
        )
        if not validates(self._trainer):
            message = (
                f"Plateau monitors {monitor!r}, which was not logged, and validation is switched off: there is no "
                "validation loader, or limit_val_batches is 0. Switch it on, or monitor a training metric"
                f"{f' (the logged keys are: {listed})' if keys else ''}"
            )
        if strict:
            raise ValueError(f"{message}; strict=False makes this a warning.")
        warn(self._trainer, f"{message}. Until then it counts no readings.", topic=f"no reading of {monitor}")


def _same_reading(value: object, latest: object) -> bool:
    """Say whether a value is the one that was read before. Keys stay in `callback_metrics` for the whole fit.

    A value that was logged again has new storage. The earlier one is kept alive, so its address is not reused.
    """
    if not isinstance(value, torch.Tensor) or not isinstance(latest, torch.Tensor):
        return False
    return value.data_ptr() == latest.data_ptr() != 0
