"""Keeps a plan that is laid out in epochs, when a resume has another number of steps in an epoch."""

from dataclasses import replace

from lightning_lr.control.plan import Plan
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.stretch import Stretch


def kept_in_epochs(plan: Plan, old: Run, step: float, *, ends_by_epochs: bool) -> Plan:
    """Return the plan with its curve stretched from `step` on, if the curve follows epochs that have changed.

    `ends_by_epochs` says that the run's length comes from a number of epochs, and not from one of steps.
    """
    new = plan.run
    if not (new.interval == old.interval == "step" and new.epoch_sizes and old.epoch_sizes and step):
        return plan
    if not (ends_by_epochs if plan.needs_total else plan.needs_epoch_sizes):
        return plan
    if new.epoch_sizes == old.epoch_sizes:
        return replace(plan, run=replace(new, stretch=old.stretch))
    if old.step_map is None:
        past: list[tuple[float, float]] = [(0, 0), (step, step)]
    else:
        earlier = [each for each in old.step_map.steps if each < step]
        past = [(each, old.step_map.tick_at(each)) for each in (*earlier, step)]
    return replace(plan, run=replace(new, stretch=Stretch(old.planned.epoch_sizes, tuple(past))))
