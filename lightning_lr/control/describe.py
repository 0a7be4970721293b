"""Describes a plan in words: its phases, and the warnings that it deserves before the run."""

import math
from collections.abc import Container
from dataclasses import replace
from itertools import islice

from lightning_lr.control.controller import Controller
from lightning_lr.control.plan import Baseline, Group, Place
from lightning_lr.control.progress import Progress
from lightning_lr.schedules.curves import InPeak

_PHASES_IN_A_LINE = 8


def phases(baseline: Baseline, most: int, end: int | None) -> list[tuple[str, int, int | None]]:
    """Return the name, start and end of each phase before `end`. The phases after the first `most` count as one."""
    run = baseline.plan.run
    found = [(phase.name, run.position(phase.start)) for phase in islice(baseline.curve.phases(), most + 1)]
    found[most:] = [("and so on", start) for _, start in found[most:]]
    found = [(name, start) for name, start in found if end is None or start < max(end, 1)]
    ends = [*(start for _, start in found[1:]), end]
    return [(name, start, stop) for (name, start), stop in zip(found, ends, strict=False)]


def summary(baseline: Baseline) -> str:
    run = baseline.plan.run
    if baseline.interval != run.interval:
        rest = ", ".join(name for name, _, _ in phases(baseline, _PHASES_IN_A_LINE, run.end)[1:])
        return f"{run.end} {run.unit}s: warmup of {baseline.own_warmup:g} steps, then {rest}"
    listed = ", ".join(
        f"{name} from {start}" if end is None else f"{name} {start}-{end}"
        for name, start, end in phases(baseline, _PHASES_IN_A_LINE, run.end)
    )
    length = f"{run.unit}s with no known end" if run.end is None else f"{run.end} {run.unit}s"
    return f"{length}{', held through each epoch' if run.interval == 'epoch' else ''}: {listed}"


def headline(controller: Controller) -> str:
    peaks = controller.baseline.peaks
    if not peaks:
        subject = f"{controller.hyperparameter}, waiting for its groups,"
    elif len(peaks) == 1:
        subject = f"{controller.groups[0].name} (peak {peaks[0]:.4g})"
    else:
        subject = f"{controller.hyperparameter} ({len(peaks)} groups, peaks {min(peaks):.4g} to {max(peaks):.4g})"
    return f"{subject} over {summary(controller.baseline)}"


def plan_warnings(controller: Controller) -> list[str]:
    return [*dict.fromkeys(controller.baseline.span.warnings), *warnings_for(controller, controller.groups)]


def ignores_peaks(controller: Controller) -> bool:
    """Say whether the schedule has absolute values, so that the peaks have no effect."""
    baseline = controller.baseline
    doubled = controller.baseline_with([replace(group, peak=2 * group.peak) for group in controller.groups])
    tick = math.ceil(baseline.curve.warmup)
    return any(baseline.at(tick)) and all(map(math.isclose, baseline.at(tick), doubled.at(tick)))


def ignored_peaks(controller: Controller, late: Container[Place]) -> list[str]:
    """Warn of late groups whose own peak has no effect, because the schedule has absolute rates."""
    if not controller.baseline.curve.sets_other_keys or controller.cooling:  # Only other libraries' schedulers do.
        return []
    groups, tick = controller.groups, math.ceil(max(controller.tick, controller.baseline.curve.warmup))
    doubled = controller.baseline_with([replace(g, peak=2 * g.peak) if g.place in late else g for g in groups])
    return [
        f"The group {group.name} was added with a rate of {group.peak:.4g}, which has no effect: "
        f"{controller.plan.schedule!r} has absolute rates, and gives it {value:.4g} now. Use a schedule of this "
        "library, such as OneCycle, which scales each group's own rate."
        for group, value, other in zip(groups, controller.baseline.at(tick), doubled.at(tick), strict=True)
        if group.place in late and value and math.isclose(value, other)
    ]


def warnings_for(controller: Controller, groups: list[Group]) -> list[str]:
    if groups and not any(group.peak for group in groups):
        return [f"{groups[0].name} has a peak of 0, and so stays 0. Give the optimizer its peak value."]
    curve, end = controller.baseline.curve, getattr(controller.plan.schedule, "end_value", None) or 0.0
    if curve.length is not None and curve.in_peak is not InPeak.PROPORTIONAL:
        end = curve.at(curve.length, 0.0)
    lowest = min((group for group in groups if group.peak), key=lambda group: group.peak, default=None)
    if controller.hyperparameter != "lr" or lowest is None or end <= lowest.peak:
        return []
    return [
        f"end_value={end:.4g} lies above the peak of {lowest.name} ({lowest.peak:.4g}), so that rate rises "
        "instead of falling. Use end_factor, which is relative to each group's peak."
    ]


def idle_epoch(epoch: int, tense: str = "will be") -> str:
    return (
        f"The rate {tense} 0 for the whole of epoch {epoch}, so nothing is learnt in it. In a warmup by epochs, "
        "give start_factor; after a schedule's end, give end_factor or a longer length."
    )


def foreseen_idle_epoch(controller: Controller) -> str | None:
    """Return a warning if a whole epoch will have a rate of 0, in a warmup by epochs or after the schedule's end."""
    run, end = controller.plan.run, controller.baseline.curve.length
    if controller.hyperparameter != "lr" or controller.cooling is not None or not any(controller.baseline.peaks):
        return None
    if run.total is not None and controller.tick >= run.total:
        return None
    if run.interval == "epoch" and not any(controller.values()):
        return idle_epoch(controller.progress.epoch)
    if end is None or run.total is None or end >= run.total or any(controller.values(Progress.at_tick(end))):
        return None
    if run.interval == "epoch":
        return idle_epoch(max(math.ceil(end), controller.progress.epoch))
    if not run.epoch_sizes or run.budget is not None:
        return None
    epoch = max(math.ceil(run.epoch_at(math.ceil(end))), controller.progress.epoch)
    return idle_epoch(epoch) if run.step_at(epoch + 1) <= run.total else None
