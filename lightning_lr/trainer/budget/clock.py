"""Runs a rule's schedule on the amount that its budget has consumed, in place of the steps."""

import math
from dataclasses import replace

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
from lightning_lr.trainer.budget.meter import Meter
from lightning_lr.trainer.checkpoint import Saved
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.rule import Rule


class BudgetClock:
    """Adds the consumed amount to a rule's run and progress. For a rule with no budget it changes neither."""

    def __init__(self, trainer: Trainer, rule: Rule, run: Run, shared: Budget | None, warn: Warner) -> None:
        self._trainer, self._rule, self._warn = trainer, rule, warn
        budget = rule.budget or (shared if shared is not None and _can_follow(rule, run, shared) else None)
        self.meter = _on_max_time(trainer, rule, run) if budget is None else Meter(trainer, budget)

    def run(self, run: Run) -> Run:
        return run if self.meter is None else replace(run, interval=self.meter.unit, budget=self.meter.size)

    def resume(self, progress: Progress, saved: Saved | None) -> Progress:
        """Return the progress at the start of the fit. A run that did not count cannot say what it has consumed."""
        if (meter := self.meter) is None:
            return progress
        if saved is not None and saved.loop.tally is not None and saved.rule.run.interval == meter.unit:
            if meter.resume(saved.loop.tally):
                self._warn(
                    "The Trainer's Timer has started again from 0, so this job adds its max_time to the run. The "
                    f"schedule now spans {meter.size:.0f} seconds. For one schedule over all jobs, give their whole "
                    'time as a budget, such as budget="24h".'
                )
            return replace(progress, consumed=saved.rule.state.progress.consumed)
        if progress.step and self._rule.budget is not None and self._rule.on_change != "restart":
            raise ValueError(
                f"The checkpoint does not say how many {meter.unit}s were consumed in its {progress.step:.0f} steps. "
                'Resume without budget=, or pass on_change="restart" to start the budget and the schedule here.'
            )
        return replace(progress, consumed=meter.total)

    def advance(self, earlier: Progress, progress: Progress, *, trained: bool) -> Progress:
        """Count the batch, if one was trained. An update uses the amount consumed before its first batch."""
        if self.meter is None:
            return progress
        if trained:
            self.meter.after_batch()
        consumed = earlier.consumed if progress.step == earlier.step else max(earlier.consumed, self.meter.total)
        return Progress(progress.step, progress.epoch, progress.epoch_start, consumed)

    def check_limits(self, limits: Run, step: float) -> None:
        """Tell of a Trainer that will not stop where the budget is spent. Call it after the first batch."""
        trainer, meter = self._trainer, self.meter
        if meter is None or self._rule.budget is None:
            return
        if meter.unit == "second":
            timer, limit = other_callbacks.find(trainer, Timer), other_callbacks.max_time(trainer)
            reach = math.inf if timer is None or limit is None else limit - timer.time_elapsed() + 1
        else:
            a_step = trainer.accumulate_grad_batches * meter.mean_batch
            reach = math.inf if limits.total_steps is None else (limits.total_steps - step) * a_step
        if meter.total + reach < meter.size:
            self._warn.about_length(
                f"The Trainer's own limit ends this run after about {meter.total + reach:.4g} of the budget's "
                f"{meter.size:.4g} {meter.unit}s, before the curve ends. Raise it, or pass max_epochs=-1."
            )
        left = self.steps_left()
        if left is not None and (step + math.ceil(left)) * (1 + MOST_IDLE) < other_callbacks.fewest_steps(
            trainer, limits
        ):
            raise ValueError(
                f"{other_callbacks.describe_minimum(trainer)}, so it would train on after the budget is spent at about "
                f"step {step + left:.0f}. Lower those, or raise the budget."
            )

    def steps_left(self) -> float | None:
        """Estimate the steps until the budget is spent. The time of a first step says nothing of the others."""
        meter = self.meter
        if meter is None or meter.unit == "second" or not meter.mean_batch:
            return None
        return max(meter.size - meter.total, 0) / (meter.mean_batch * self._trainer.accumulate_grad_batches)

    def check_warmup(self, controller: Controller, progress: Progress) -> None:
        """Warn if the one update that led to `progress` has used up nearly all of the warmup."""
        baseline, before = controller.baseline, controller.progress.consumed
        if self.meter is None or baseline.interval == "step" or controller.kept_warmup is not None:
            return
        gone = min(progress.consumed, baseline.curve.warmup) - before
        if baseline.own_warmup and controller.cooling is None and gone > 0.9 * baseline.own_warmup:
            self._warn.about_length(
                f"One update took {progress.consumed - before:.4g} {self.meter.unit}s, which used up the "
                f"warmup of {baseline.own_warmup:.4g}. The rate therefore jumps instead of rising. Give the warmup in "
                "steps, such as warmup=100.",
                topic="short warmup",
            )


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
