"""The plan of a rule, which is what the launched code asks for before anything has happened."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_lr.control.plateau import Plateau
from lightning_lr.schedules.base import Schedule, needs
from lightning_lr.schedules.run import Run

Place = tuple[int, int]
"""The index of an optimizer, and that of a parameter group within it."""


@dataclass(frozen=True)
class Group:
    place: Place
    name: str
    launched: float  # Its peak as `configure_optimizers` gave it. A hook or the LR finder may set another.
    peak: float
    settings: Mapping[str, Any] = field(default_factory=dict)  # Its other keys, as launched. They are not saved.
    is_late: bool = False  # Whether it was added during the run.


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    plateau: Plateau | None
    run: Run
    is_foreign: bool = False  # The schedule stands for another library's scheduler, and keeps that one's rates.
    peak: float | None = None  # The rule's `peak=`. It counts here only if the schedule has absolute rates.

    @property
    def needs_total(self) -> bool:
        if self.run.budget is not None:  # The run was to end with it, whatever the curve.
            return True
        return needs(self.schedule, replace(self.run, total_steps=None, total_epochs=None))

    @property
    def needs_epoch_sizes(self) -> bool:
        return needs(self.schedule, replace(self.run, epoch_sizes=()))
