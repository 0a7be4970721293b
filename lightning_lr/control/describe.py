"""Describes a plan in words: its phases, and what the user should know of it before the run."""

import math
from dataclasses import replace
from itertools import islice

from lightning_lr.control.baseline import Baseline
from lightning_lr.control.controller import Controller
from lightning_lr.control.plan import Group
from lightning_lr.control.progress import Progress

_PHASES_IN_A_LINE = 8
_NEXT_TO_NOTHING = 1e-9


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
        # Laid out as if the warmup took nothing, since its steps are no amount of the budget.
        later = Baseline(baseline.plan, [], _NEXT_TO_NOTHING, Progress(), is_rate=False)
        rest = ", ".join(name for name, _, _ in phases(later, _PHASES_IN_A_LINE, run.end)[1:])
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
    findings = controller.baseline.span.findings
    return [*findings.errors[:1], *findings.warnings[:1], *warnings_for(controller.groups)]


def warnings_for(groups: list[Group]) -> list[str]:
    if groups and not any(group.peak for group in groups):
        return [f"{groups[0].name} has a peak of 0, and so stays 0. Give the optimizer its peak value."]
    return []


def held_below_peaks(controller: Controller) -> str | None:
    """Say which groups have a peak below an absolute start or end of the schedule, if any do."""
    level = max(controller.baseline.span.findings.levels, default=0.0)
    names = [group.name for group in controller.groups if 0 < group.peak < level]
    if not names or not controller.baseline.keeps_below_peaks:
        return None
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"The schedule's {level:.4g} lies above the peak of {names[0]}{others}, so there the peak takes its place."


def ignores_peaks(controller: Controller) -> bool:
    """Say whether the schedule has absolute values, so that the peaks have no effect."""
    baseline = controller.baseline
    doubled = controller.baseline_with([replace(group, peak=2 * group.peak) for group in controller.groups])
    tick = math.ceil(baseline.curve.warmup)
    return any(baseline.at(tick)) and all(map(math.isclose, baseline.at(tick), doubled.at(tick)))
