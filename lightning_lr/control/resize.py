"""Keeps a plan that is laid out in epochs, when a resume has another number of steps in an epoch."""

import math
from dataclasses import replace

from lightning_lr.control.plan import Plan
from lightning_lr.control.state import SavedRule
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.stretch import Stretch


def kept_in_epochs(plan: Plan, saved: SavedRule, *, ends_by_epochs: bool) -> Plan:
    """Return the plan with its curve stretched from here on, if the curve follows epochs that have changed.

    `ends_by_epochs` says that the run's length comes from a number of epochs, and not from one of steps.
    """
    old = saved.run
    new = plan.run
    step = saved.state.progress.step
    if not (new.interval == old.interval == "step" and new.epoch_sizes and old.epoch_sizes and step):
        return plan
    if not (ends_by_epochs if plan.needs_total else plan.needs_epoch_sizes):
        return plan
    if new.epoch_sizes == old.epoch_sizes:
        return replace(plan, run=replace(new, stretch=old.stretch))
    stretched = replace(plan, run=replace(new, stretch=_stretch_from(old, step)))
    # A phase that is under way and lasts a number of steps, such as a warmup, goes on as it is.
    is_within_steps = _jumps(stretched, saved) and not _jumps(plan, saved)
    return plan if is_within_steps else stretched


def _stretch_from(old: Run, step: float) -> Stretch:
    if old.step_map is None:
        return Stretch(old.epoch_sizes, ((0, 0), (step, step)))
    steps = [*(each for each in old.step_map.steps if each < step), step]
    return Stretch(old.planned.epoch_sizes, tuple((each, old.step_map.tick_at(each)) for each in steps))


def _jumps(plan: Plan, saved: SavedRule) -> bool:
    """Say whether the plan's run puts the curve elsewhere than the saved run did."""
    if plan.schedule.to_dict() != saved.schedule:
        return True
    before, after = (saved.state.baseline(replace(plan, run=run)).at(saved.tick) for run in (saved.run, plan.run))
    return not all(math.isclose(was, now, rel_tol=1e-7) for was, now in zip(before, after, strict=True))
