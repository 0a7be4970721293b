"""Runs a rule's schedule on the amount that its budget has consumed, in place of the steps."""

import math
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lightning_lr.control.budget import Budget
from lightning_lr.control.controller import Controller
from lightning_lr.control.foresight import MOST_IDLE
from lightning_lr.control.progress import Progress
from lightning_lr.schedules.base import needs, resolve
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.span import Span
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.budget.meter import Meter, Tally
from lightning_lr.trainer.checkpoint import Saved
from lightning_lr.trainer.reporter import warn, warn_of_length
from lightning_lr.trainer.rule import Rule


class BudgetClock:
    """Adds the consumed amount to a rule's run and progress. For a rule with no budget it changes neither."""

    def __init__(self, trainer: Trainer, rule: Rule, run: Run, shared: Budget | None, saved: Saved | None) -> None:
        self._trainer = trainer
        self._rule = rule
        self._saved = saved
        budget = rule.budget
        knows_its_past = saved is None or "tally" in saved.loop
        if budget is None and shared is not None and knows_its_past and _can_follow(rule, run, shared):
            budget = shared
        self.meter = _on_max_time(trainer, rule, run) if budget is None else Meter(trainer, budget)
        self._first_step: float = 0
        self._after_first_update: Progress | None = None

    def run(self, run: Run) -> Run:
        return run if self.meter is None else replace(run, interval=self.meter.unit, budget=self.meter.size)

    def resume(self, progress: Progress) -> Progress:
        """Return the progress at the start of the fit. A run that did not count cannot say what it has consumed."""
        if self.meter is not None:
            progress = replace(progress, consumed=self._consumed_before(self.meter, progress.step))
        self._first_step = progress.step
        return progress

    def _consumed_before(self, meter: Meter, step: float) -> float:
        saved = self._saved
        if saved is not None and "tally" in saved.loop and saved.rule.run.interval == meter.unit:
            if meter.resume(Tally.load(saved.loop.section("tally"))):
                warn(
                    self._trainer,
                    "The Trainer's Timer has started again from 0, so this job adds its max_time to the run. The "
                    f"schedule now spans {meter.size:.0f} seconds. For one schedule over all jobs, give their whole "
                    'time as a budget, such as budget="24h".',
                )
            return saved.rule.state.progress.consumed
        if step and self._rule.budget is not None and self._rule.on_change != "restart":
            raise ValueError(
                f"The checkpoint does not say how many {meter.unit}s were consumed in its {step:.0f} steps. "
                'Resume without budget=, or pass on_change="restart" to start the budget and the schedule here.'
            )
        return meter.total

    def advance(self, earlier: Progress, progress: Progress, *, trained: bool) -> Progress:
        """Count the batch, if one was trained. An update uses the amount consumed before its first batch."""
        if self.meter is None:
            return progress
        if trained:
            self.meter.after_batch()
        consumed = earlier.consumed if progress.step == earlier.step else max(earlier.consumed, self.meter.total)
        progress = Progress(progress.step, progress.epoch, progress.epoch_start, consumed)
        if self._after_first_update is None and progress.step != earlier.step:
            self._after_first_update = replace(progress)
        return progress

    def save(self, earlier: Progress, step: float, ahead: bool, on_all_ranks: bool) -> tuple[float, dict[str, Any]]:
        """Return the amount consumed before that step, and the entries to save. `ahead` is as for the meter."""
        if self.meter is None:
            return earlier.consumed, {}
        tally = self.meter.to_save(ahead, on_all_ranks)
        has_stepped = ahead and step != earlier.step
        return max(earlier.consumed, tally.total) if has_stepped else earlier.consumed, {"tally": tally._asdict()}

    def last_step(self, progress: Progress) -> float | None:
        """Estimate the step at which the budget will be spent, from the steps of this fit so far."""
        if self.meter is None or not (per_step := self._per_step(self.meter, progress)):
            return None
        return progress.step + max(self.meter.size - progress.consumed, 0) / per_step

    def _per_step(self, meter: Meter, progress: Progress) -> float | None:
        first = self._after_first_update
        if first is not None and progress.step > first.step:
            return _per_step_between(first, progress)
        if meter.unit == "second":  # The time of a first step says nothing of the others.
            return None
        # The progress of one update is no guide: after a resume, it may only catch up with an estimate.
        steps = 1 if first is None else first.step - self._first_step
        return meter.mean_batch * self._trainer.accumulate_grad_batches / steps

    def check_limits(self, limits: Run, progress: Progress) -> None:
        """Tell of a Trainer that will not stop where the budget is spent. Call it after the first batch."""
        trainer = self._trainer
        meter = self.meter
        if meter is None or self._rule.budget is None:
            return
        if (reach := self._reach(meter, limits, progress)) < meter.size:
            warn_of_length(
                trainer,
                f"The Trainer's own limit ends this run after about {reach:.4g} of the budget's "
                f"{meter.size:.4g} {meter.unit}s, before the curve ends. Raise it, or pass max_epochs=-1.",
            )
        last = self.last_step(progress)
        if last is not None and math.ceil(last) * (1 + MOST_IDLE) < other_callbacks.fewest_steps(trainer, limits):
            raise ValueError(
                f"{other_callbacks.describe_minimum(trainer)}, so it would train on after the budget is spent at about "
                f"step {last:.0f}. Lower those, or raise the budget."
            )

    def _reach(self, meter: Meter, limits: Run, progress: Progress) -> float:
        """Return how much will have been consumed at the Trainer's own limit."""
        if meter.unit == "second":
            timer = other_callbacks.find(self._trainer, Timer)
            left = None if timer is None else timer.time_remaining()
            return math.inf if left is None else meter.total + left + 1
        if limits.total_steps is None:
            return math.inf
        return progress.consumed + (limits.total_steps - progress.step) * (self._per_step(meter, progress) or 0)

    def check_warmup(self, controller: Controller, progress: Progress) -> None:
        """Warn if the one update that led to `progress` has used up nearly all of the warmup."""
        baseline = controller.baseline
        before = controller.progress.consumed
        if self.meter is None or baseline.interval == "step" or controller.kept_warmup is not None:
            return
        gone = min(progress.consumed, baseline.curve.warmup) - before
        if baseline.own_warmup and controller.cooling is None and gone > 0.9 * baseline.own_warmup:
            warn_of_length(
                self._trainer,
                f"One update took {progress.consumed - before:.4g} {self.meter.unit}s, which used up the "
                f"warmup of {baseline.own_warmup:.4g}. The rate therefore jumps instead of rising. Give the warmup in "
                "steps, such as warmup=100.",
                topic="short warmup",
            )


def _per_step_between(earlier: Progress, later: Progress) -> float:
    return (later.consumed - earlier.consumed) / (later.step - earlier.step)


def _can_follow(rule: Rule, run: Run, budget: Budget) -> bool:
    """Say whether a rule's curve is to span the run, and has no length that the budget's unit cannot express."""
    if rule.interval != "step" or rule.total_steps is not None or rule.cooldown is not None or rule.is_foreign:
        return False
    if not needs(rule.schedule, replace(run, total_steps=None, total_epochs=None)):
        return False
    try:
        resolve(rule.schedule, Span.of(replace(run, interval=budget._unit, budget=budget._total)))
    except ValueError:
        return False
    return True


def _on_max_time(trainer: Trainer, rule: Rule, run: Run) -> Meter | None:
    """Use `max_time` as the budget of a schedule that needs a length, if the Trainer has no other limit."""
    limit = other_callbacks.max_time(trainer)
    if limit is None or run.total_steps is not None or run.total_epochs is not None or rule.interval != "step":
        return None
    lacks_only_a_length = needs(rule.schedule, run) and not needs(rule.schedule, Run(10**9, None, run.epoch_sizes))
    return Meter(trainer, Budget(f"{limit}s"), other_callbacks.find(trainer, Timer)) if lacks_only_a_length else None
