"""Measures how much of a budget is consumed, alike on all ranks, without a collective call at every batch."""

import inspect
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from lightning_lr.control.budget import Budget
from lightning_lr.control.fields import Fields
from lightning_lr.trainer.adapters import ranks
from lightning_lr.trainer.budget import counting

SETTLE_EVERY = 10  # Batches.


class Tally(NamedTuple):
    """Holds what a meter has counted. The fields are the saved keys."""

    settled: float = 0
    unsettled_batches: int = 0
    mean: float = 0  # The count of one batch, over all ranks.
    carried: float = 0  # The real count of the unsettled batches of an earlier run.
    even: bool = True  # Whether every estimate so far was exact.
    ranks: int = 0

    @classmethod
    def load(cls, tally: Fields) -> "Tally":
        return cls(
            tally.ticks("settled"),
            tally.count("unsettled_batches"),
            tally.ticks("mean"),
            tally.ticks("carried"),
            tally.of_type("even", bool),
            tally.count("ranks"),
        )

    @property
    def total(self) -> float:
        return self.settled + self.unsettled_batches * self.mean


class Meter:
    """Adds up the counts of the batches. Counts on several ranks or on a device are estimated between settlings."""

    def __init__(self, trainer: Trainer, budget: Budget, timer: Timer | None = None) -> None:
        self._trainer = trainer
        self.budget = budget
        self.size = budget._total
        self.unit = budget._unit
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
        self._ranks = trainer.world_size
        self._copies = 1 if self.unit == "second" else trainer.world_size // replicas  # Tensor-parallel ranks.
        self._now: Callable[[], float] = time.monotonic if timer is None else timer.time_elapsed
        self._last_time = self._now()
        # A Timer has the time of earlier runs, with or without this rule.
        self._follows_timer = timer is not None
        self._tally = Tally(float(trainer.strategy.broadcast(self._last_time))) if self._follows_timer else Tally()
        self._own: float | Tensor = 0  # This rank's count since the last settling.
        self._in_batch: float | Tensor = 0
        self._first_batch = True
        self._counter = counting.Counter(trainer, budget)
        if (
            self.unit != "second"
            and "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
        ):
            raise ValueError(f"A budget of {self.unit}s cannot count the batches that training_step draws itself.")

    def resume(self, saved: Tally) -> bool:
        """Continue a saved tally. Return True if the Timer has lost the earlier jobs' time, which lengthens the run."""
        if not self._follows_timer:
            self._tally = saved
            return False
        lost = saved.settled + saved.carried - self._tally.settled
        if has_started_again := lost > self._tally.settled:
            self.size = round(self.size + lost, 3)
            self._tally = Tally(self._tally.settled + lost)
        return has_started_again

    def __str__(self) -> str:
        return counting.describe(self.budget)

    @property
    def total(self) -> float:
        """The amount so far, including the batches of an update that is still being accumulated."""
        return self._tally.total

    def before_batch(self, batch: Any) -> None:
        if self.unit != "second":
            self._in_batch = self._counter.count(batch)

    def after_batch(self) -> None:
        """Count the batch.

        This is a collective call at the first batch, at every tenth, and when the budget seems spent.
        """
        counted = self._batch_count()
        self._in_batch = 0
        if self.unit == "second":
            self._last_time += float(counted)
        self._own = self._own + counted
        first = self._first_batch
        self._first_batch = False
        self._tally = tally = self._tally._replace(unsettled_batches=self._tally.unsettled_batches + 1)
        if first and tally.mean and tally.ranks == self._ranks:
            # A resume keeps the saved run's estimates, unless they show that the batches have changed.
            first = tally.even and self._over_ranks(counted) != tally.mean
        costs_nothing = self._ranks == 1 and not isinstance(self._own, Tensor)
        if first or costs_nothing or tally.unsettled_batches >= SETTLE_EVERY or self.total >= self.size:
            self._settle(alone=first)

    def _batch_count(self) -> float | Tensor:
        if self.unit != "second":
            return self._in_batch
        return self._now() - self._last_time if self._trainer.is_global_zero else 0

    def _over_ranks(self, own: float | Tensor) -> float:
        total = ranks.sums(self._trainer, [float(own)])[0] / self._copies
        return int(total) if total.is_integer() else total

    def _settle(self, alone: bool) -> None:
        """Replace the estimates with the real counts. With `alone`, only this batch is a guide to the next ones."""
        tally = self._tally
        counted = self._over_ranks(self._own)
        self._own = 0
        mean = counted if alone else (tally.carried + counted) / tally.unsettled_batches
        even = alone or (tally.even and mean == tally.mean)
        self._tally = Tally(tally.settled + tally.carried + counted, 0, mean, 0, even, self._ranks)

    def to_save(self, ahead: bool, on_all_ranks: bool) -> Tally:
        """Return the tally for a checkpoint, and change nothing.

        `ahead` says that the running batch has been trained.
        """
        tally = self._tally
        alone = self._ranks == 1
        own = self._own + (self._batch_count() if ahead else 0)
        batches = tally.unsettled_batches + ahead
        carried = tally.carried + self._over_ranks(own) if alone or on_all_ranks else batches * tally.mean
        return tally._replace(
            unsettled_batches=batches, carried=carried, even=tally.even and carried == batches * tally.mean
        )

    @property
    def mean_batch(self) -> float:
        """The count of a recent batch, over all ranks."""
        return self._tally.mean
