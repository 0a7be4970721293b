"""How much of a budget is consumed, alike on all ranks, without a call between them at every batch."""

import inspect
import math
import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from lightning_lr.control.budget import Budget
from lightning_lr.schedules.base import needs
from lightning_lr.schedules.run import Run
from lightning_lr.trainer import counting, other_callbacks, ranks
from lightning_lr.trainer.checkpoint import Tally
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.rule import Rule

SETTLE_EVERY = 10  # Batches.


class Meter:
    """In one process, counts on the host are exact. Others are settled now and then, and estimated in between."""

    def __init__(self, trainer: Trainer, budget: Budget, timer: Timer | None = None) -> None:
        self._trainer, self.budget, self.size, self.unit = trainer, budget, budget._total, budget._unit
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
        if (
            self.unit != "second"
            and "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
        ):
            raise ValueError(f"A budget of {self.unit}s cannot count the batches that training_step draws itself.")

    @classmethod
    def for_rule(cls, trainer: Trainer, rule: Rule, run: Run) -> "Meter | None":
        """A schedule that needs a length takes `max_time` for its budget, if that is the Trainer's only limit."""
        if rule.budget is not None:
            return cls(trainer, rule.budget)
        timer, unlimited = other_callbacks.find(trainer, Timer), run.total_steps is None and run.total_epochs is None
        if (
            timer is None
            or not unlimited
            or rule.interval != "step"
            or (limit := other_callbacks.max_time(trainer)) is None
        ):
            return None
        lacks_only_a_length = needs(rule.schedule, run) and not needs(rule.schedule, Run(10**9, None, run.epoch_sizes))
        return cls(trainer, Budget(f"{round(limit, 3)}s"), timer) if lacks_only_a_length else None

    def resume(self, saved: Tally) -> None:
        if not self._follows_timer:
            self._tally = saved

    def __str__(self) -> str:
        return counting.describe(self.budget)

    @property
    def total(self) -> float:
        """With the batches of an update that is still being accumulated."""
        return self._tally.total

    def before_batch(self, batch: Any) -> None:
        if self.unit != "second":
            self._in_batch = counting.count(self.budget, batch)

    def after_batch(self) -> None:
        """A collective call at the first batch, at every tenth, and where the budget seems spent."""
        counted, self._in_batch = self._batch_count(), 0
        if self.unit == "second":
            self._last_time += float(counted)
        own, tally = self._own + counted, self._tally
        first, self._first_batch = self._first_batch, False
        if self._ranks == 1 and not isinstance(own, Tensor):  # Exact, with nothing to estimate.
            self._own, self._tally = 0, Tally(tally.settled + tally.carried + own, 0, own)
            return
        self._own = own
        self._tally = tally = tally._replace(unsettled_batches=tally.unsettled_batches + 1)
        if first and tally.mean and tally.ranks == self._ranks:
            # A resume keeps the saved run's estimates, unless they show that the batches have changed.
            first = tally.even and self._over_ranks(counted) != tally.mean
        if first or tally.unsettled_batches >= SETTLE_EVERY or self.total >= self.size:
            self._settle(alone=first)

    def _batch_count(self) -> float | Tensor:
        if self.unit != "second":
            return self._in_batch
        return self._now() - self._last_time if self._trainer.is_global_zero else 0

    def _over_ranks(self, own: float | Tensor) -> float:
        total = ranks.sums(self._trainer, [float(own)])[0] / self._copies
        return int(total) if total.is_integer() else total

    def _settle(self, alone: bool) -> None:
        """`alone` says that the batches before this one are no guide to the next."""
        tally, counted, self._own = self._tally, self._over_ranks(self._own), 0
        mean = counted if alone else (tally.carried + counted) / tally.unsettled_batches
        even = alone or (tally.even and mean == tally.mean)
        self._tally = Tally(tally.settled + tally.carried + counted, 0, mean, 0, even, self._ranks)

    def to_save(self, ahead: bool, on_all_ranks: bool) -> Tally:
        """It changes nothing. `ahead` says that the batch under way has been trained."""
        tally, alone = self._tally, self._ranks == 1
        own, batches = self._own + (self._batch_count() if ahead else 0), tally.unsettled_batches + ahead
        if alone and not isinstance(own, Tensor):
            return Tally(tally.settled + tally.carried + own)
        carried = tally.carried + self._over_ranks(own) if alone or on_all_ranks else batches * tally.mean
        return tally._replace(
            unsettled_batches=batches, carried=carried, even=tally.even and carried == batches * tally.mean
        )

    def check_limits(self, steps_left: float | None, warn: Warner) -> None:
        """Call after the first batch, whose count stands for the rest."""
        trainer, left = self._trainer, self.size - self.total
        if self.unit == "second":
            timer, limit = other_callbacks.find(trainer, Timer), other_callbacks.max_time(trainer)
            reach = math.inf if timer is None or limit is None else limit - timer.time_elapsed() + 1
        else:
            reach = math.inf if steps_left is None else steps_left * trainer.accumulate_grad_batches * self._tally.mean
        if reach < left:
            warn.about_length(
                f"The Trainer's own limit ends this run after about {self.total + reach:.4g} of the budget's "
                f"{self.size:.4g} {self.unit}s, before the curve ends. Raise it, or pass max_epochs=-1."
            )
