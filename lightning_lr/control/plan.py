"""What the launched code asks for, before anything has happened."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_lr.control.plateau import Plateau
from lightning_lr.schedules.base import Schedule, needs, resolve
from lightning_lr.schedules.curves import Curve
from lightning_lr.schedules.run import GroupSettings, Run, Span

Place = tuple[int, int]
"""The index of an optimizer, and that of a parameter group within it."""


@dataclass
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
        return needs(self.schedule, replace(self.run, total_steps=None, total_epochs=None))

    @property
    def needs_epoch_sizes(self) -> bool:
        return needs(self.schedule, replace(self.run, epoch_sizes=()))


class Baseline:
    """A plan converted to ticks, for these groups: the values before any adjustment."""

    def __init__(self, plan: Plan, groups: list[Group], kept_warmup: float | None) -> None:
        self.plan, self.interval = plan, plan.run.interval
        self.places, self.peaks = [group.place for group in groups], [group.peak for group in groups]
        self.has_floor = plan.plateau is not None and plan.plateau._has_floor
        settings = tuple(GroupSettings(group.place[0], group.peak, group.settings) for group in groups)
        self.span = replace(Span.of(plan.run, self.peaks[0] if groups else 1.0, kept_warmup), groups=settings)
        self.curve: Curve = resolve(plan.schedule, self.span)

    def at(self, tick: float) -> list[float]:
        return self.curve.values(tick, self.peaks)
