"""The plan of a rule, which is what the launched code asks for before anything has happened."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_lr.control.plateau import Plateau
from lightning_lr.control.progress import Progress
from lightning_lr.schedules.base import Schedule, needs, resolve
from lightning_lr.schedules.bounds import Delayed
from lightning_lr.schedules.curves import Curve
from lightning_lr.schedules.run import GroupSettings, Run, Span

Place = tuple[int, int]
"""The index of an optimizer, and that of a parameter group within it."""


@dataclass(frozen=True)
class Group:
    place: Place
    name: str
    launched: float  # Its peak as `configure_optimizers` gave it. A hook or the LR finder may set another.
    peak: float
    settings: Mapping[str, Any] = field(default_factory=dict)  # Its other keys, as launched. They are not saved.


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    plateau: Plateau | None
    run: Run

    @property
    def needs_total(self) -> bool:
        if self.run.budget is not None:  # The run was to end with it, whatever the curve.
            return True
        return needs(self.schedule, replace(self.run, total_steps=None, total_epochs=None))

    @property
    def needs_epoch_sizes(self) -> bool:
        return needs(self.schedule, replace(self.run, epoch_sizes=()))


class Baseline:
    """Gives the values of a plan for these groups, before any adjustment. All its lengths are converted to ticks."""

    def __init__(self, plan: Plan, groups: list[Group], kept_warmup: float | None, origin: Progress) -> None:
        self.plan, self.interval = plan, plan.run.interval
        self.places, self.peaks = [group.place for group in groups], [group.peak for group in groups]
        self.has_floor = plan.plateau is not None and plan.plateau._has_floor
        span = Span.of(plan.run, self.peaks[0] if groups else 1.0, kept_warmup)
        if start := origin.tick(self.interval):
            left = span.after(start).available
            span = replace(span, start=start, percent_base=left, available=left)
        self.span = replace(span, groups=tuple(GroupSettings(g.place[0], g.peak, g.settings) for g in groups))
        curve = resolve(plan.schedule, self.span)
        if self.span.step_warmups and kept_warmup is None:
            self.interval = "step"  # Until the warmup has ended. Only then is its share of the budget known.
        self.origin = origin.tick(self.interval)
        self.own_warmup = curve.warmup
        self.curve: Curve = Delayed(curve, self.origin) if self.origin else curve

    def at(self, tick: float) -> list[float]:
        return self.curve.values(tick, self.peaks)

    def values(self, progress: Progress, factor: float) -> list[float]:
        return self.curve.values(progress.tick(self.interval), self.peaks, factor)
