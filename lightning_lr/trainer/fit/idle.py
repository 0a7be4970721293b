"""Keeps a run from training at a rate of 0: it refuses such a plan, and ends an open run where its curve has."""

import math

from lightning.pytorch import Trainer

from lightning_lr.control import foresight
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.run_length import RunLength
from lightning_lr.trainer.reporter import announce
from lightning_lr.trainer.workarounds import default_epochs


class IdleWatch:
    """Looks at all rules on the rate together, since an update learns as long as any group's rate is above 0."""

    def __init__(self, trainer: Trainer, rules: list[ActiveRule], run_length: RunLength) -> None:
        self._trainer = trainer
        self._run_length = run_length
        self._rules = rules
        self._next_look: float = 0  # The step from which a rate of 0 is looked into again.

    @property
    def _is_in_charge(self) -> bool:
        """Whether the curves decide every rate, and nobody has asked for what they give at their end."""
        rules = self._rules
        trainer = self._trainer
        groups = sum(len(optimizer.param_groups) for optimizer in trainer.optimizers)
        if not rules or sum(len(rule.engine.binding.slots) for rule in rules) < groups:
            return False
        if any(rule.engine.binding.missing() or rule.guard.handed_to_swa for rule in rules):
            return False
        return not any(rule.controller.cooling or rule.rule.on_change == "keep" or rule.rule.is_kept for rule in rules)

    def check_plan(self) -> str | None:
        """Refuse a run that would spend over a tenth of its updates at 0. Return a warning of a whole epoch at 0."""
        if not self._is_in_charge:
            return None
        if not any(map(_has_a_peak, self._rules)):
            raise ValueError(
                "The optimizer's rate is 0. That is the peak, so nothing would be learnt. Give the optimizer its "
                "highest rate: a warmup starts from 0 by itself."
            )
        ends = [end for rule in self._rules if (end := self._end_of(rule)) is not None]
        if len(ends) < len(self._rules):
            if all(map(_ends_at_zero, self._rules)):
                default_epochs.lift(self._trainer)
            ends = [end for rule in self._rules if (end := self._earliest_end_of(rule))]
        if len(ends) < len(self._rules):
            return None
        samples = [foresight.idle_samples(rule.controller, end) for rule, end in zip(self._rules, ends, strict=True)]
        idle = list(map(all, zip(*samples, strict=True)))
        if self._run_length.may_end_sooner and idle[-1]:  # If the run does get that far, it ends there.
            last_learning = max((index for index, is_idle in enumerate(idle) if not is_idle), default=0)
            idle[last_learning:] = [False] * (len(idle) - last_learning)
        controller = self._rules[0].controller
        saved = self._rules[0].earlier
        goes_on = saved is not None and saved.run.planned.total == controller.plan.run.planned.total
        return foresight.judge_idle(controller, ends[0], idle, goes_on=goes_on)

    def _end_of(self, rule: ActiveRule) -> float | None:
        """Return where the rule stops setting the rate, in its run's unit, if that is known."""
        limits = rule.limits()
        swa = other_callbacks.find_swa(self._trainer)
        if swa is None or limits.end is None or limits.budget is not None:
            return limits.budget or limits.end
        if limits.epoch_sizes:
            return min(limits.end, int(limits.step_at(swa.swa_start)))
        return swa.swa_start if limits.unit == "epoch" else None

    def _earliest_end_of(self, rule: ActiveRule) -> float | None:
        """Return the Trainer's minimum in the unit of a run that has no known end, if it can be told in that."""
        limits = rule.limits()
        if limits.unit == "epoch":
            return self._trainer.min_epochs
        return other_callbacks.fewest_steps(self._trainer, limits) if limits.unit == "step" else None

    def end_if_idle_for_good(self) -> None:
        """End a run whose rate has reached 0 for good, unless it is known to end soon anyway."""
        if any(map(_is_learning, self._rules)) or not self._is_in_charge:
            return
        step = self._rules[0].controller.progress.step
        if step < self._next_look or any(rule.ending for rule in self._rules):
            return
        self._next_look = step * 1.01 + 1  # A long pause is looked into ever less often.
        if other_callbacks.find_swa(self._trainer) is None and all(map(self._would_stay_idle, self._rules)):
            for rule in self._rules:
                rule.has_ended_at_zero = True
            announce(self._rules[0].controller.record("schedule_end"))
            self._trainer.should_stop = True

    def _would_stay_idle(self, rule: ActiveRule) -> bool:
        controller = rule.controller
        end = self._end_of(rule)
        position = controller.progress.tick(controller.plan.run.unit)
        if end is not None and end - position <= max(foresight.MOST_IDLE * end, 1):
            return False
        return foresight.stays_idle(controller, position)


def _has_a_peak(rule: ActiveRule) -> bool:
    baseline = rule.controller.baseline
    return any(baseline.peaks) or any(baseline.real_peaks)


def _ends_at_zero(rule: ActiveRule) -> bool:
    controller = rule.controller
    length = rule.controller.baseline.curve.length
    return length is not None and foresight.is_idle_at(controller, controller.plan.run.position(length))


def _is_learning(rule: ActiveRule) -> bool:
    controller = rule.controller
    if controller.plan.schedule._is_replayed and controller.tick >= (controller.baseline.curve.length or math.inf):
        return False
    return any(rule.engine.binding.written)
