"""Changes the plan when a run turns out longer or shorter than planned, or has epochs of other sizes."""

from dataclasses import replace
from itertools import islice

from lightning_lr.control.adjustments.base import Turn
from lightning_lr.control.adjustments.smoothing import Smoothing
from lightning_lr.control.baseline import Baseline
from lightning_lr.control.controller import Controller
from lightning_lr.control.history import Event, first_value
from lightning_lr.control.progress import Progress
from lightning_lr.control.resume import run_changes
from lightning_lr.schedules.run import Run

_PHASES_SEARCHED = 100


def replan(controller: Controller, run: Run) -> Event | None:
    """Make the curve end with `run`, without a rise on that account. Return an event if the curve has moved."""
    old = controller.baseline
    tick = controller.tick
    earlier = controller.adjustment(Smoothing)
    plan = replace(old.plan, run=run)
    smoothing = earlier is not None and tick < (earlier.end(old) or 0)
    changes = run_changes(plan, old.plan.run, tick, smoothing)
    if not changes or controller.cooling is not None:
        controller.set_plan(plan)
        return None

    # A run that outlasts its plan goes on from the last value that was meant to be used.
    last_planned = tick - 1 if old.curve.length == tick == old.plan.run.total else tick
    start_values = controller.start_values(Turn.REPLAN, Progress.at_tick(last_planned))
    before = first_value(controller.values())
    controller.set_plan(plan, keep_warmup=True)
    new = controller.baseline
    would_rise = any(value > start for value, start in zip(new.at(tick), start_values.values(), strict=True))
    smooths = (smoothing or would_rise) and tick >= old.curve.warmup and not _rises(new, tick - 1)
    controller.smooth(Turn.REPLAN, Smoothing(tick, start_values, _next_low(new, tick)) if smooths else None)
    return controller.record("run_changed", changes=changes, before=before, after=first_value(controller.values()))


def _rises(baseline: Baseline, tick: float) -> bool:
    return tick >= 0 and baseline.at(tick + 1) > baseline.at(tick)


def _next_low(baseline: Baseline, tick: float) -> float | None:
    """Return the last tick before the curve next rises by its own plan, as at a restart."""
    for phase in islice(baseline.curve.phases(tick + 1), _PHASES_SEARCHED):
        for low in (phase.start - 1, phase.start):
            if _rises(baseline, low):
                return max(low, tick + 1)
    return None
