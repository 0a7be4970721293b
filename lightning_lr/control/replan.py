"""Taking up a run that turns out longer or shorter than planned, or has epochs of other sizes."""

from dataclasses import replace
from itertools import islice

from lightning_lr.control.adjustments.smoothing import Smoothing
from lightning_lr.control.controller import Controller
from lightning_lr.control.history import Event, first_value
from lightning_lr.control.plan import Baseline
from lightning_lr.control.progress import Progress
from lightning_lr.control.resume import run_changes
from lightning_lr.schedules.run import Run

_PHASES_SEARCHED = 100


def replan(controller: Controller, run: Run) -> Event | None:
    """The curve then ends with `run`, and does not rise on that account. Returns an event if it has moved."""
    state, old, tick = controller.state, controller.baseline, controller.tick
    plan = replace(old.plan, run=run)
    smoothing = state.smoothing is not None and tick < (state.smoothing.end(old) or 0)
    changes = run_changes(plan, old.plan.run, tick, smoothing)
    if not changes or state.cooling is not None:
        controller.baseline = state.baseline(plan)
        return None

    # A run that outlasts its plan goes on from the last value that was meant to be used.
    last_planned = tick - 1 if old.curve.length == tick == old.plan.run.total else tick
    curve_only = controller.without("cuts", "group_warmups", "scale")
    start_values, before = curve_only.values(Progress.at_tick(last_planned)), first_value(controller.values())
    state.smoothing = None
    new = state.baseline(plan)
    if state.warmed_up and new.curve.warmup not in (0, old.curve.warmup):
        state.kept_warmup = old.own_warmup
        new = state.baseline(plan)
    controller.baseline = new

    would_rise = any(value > start for value, start in zip(new.at(tick), start_values, strict=True))
    if (smoothing or would_rise) and tick >= old.curve.warmup and not _rises(new, tick - 1):
        state.smoothing = Smoothing(tick, dict(zip(new.places, start_values, strict=True)), _next_low(new, tick))
    return state.record("run_changed", changes=changes, before=before, after=first_value(controller.values()))


def _rises(baseline: Baseline, tick: float) -> bool:
    return tick >= 0 and baseline.at(tick + 1) > baseline.at(tick)


def _next_low(baseline: Baseline, tick: float) -> float | None:
    """The last tick before the curve next rises by its own plan, as at a restart."""
    for phase in islice(baseline.curve.phases(tick + 1), _PHASES_SEARCHED):
        for low in (phase.start - 1, phase.start):
            if _rises(baseline, low):
                return max(low, tick + 1)
    return None
