"""What every adjustment has in common: it changes the values, and declares what each turn does to it."""

from collections.abc import Callable
from enum import Enum, auto
from typing import ClassVar

from lightning_lr.control.baseline import Baseline
from lightning_lr.control.progress import Progress

Values = Callable[[Progress, float], list[float]]
"""Returns the value of each group at a progress, multiplied by a factor."""


class Turn(Enum):
    """A moment at which a rule starts a new stretch from the values in use. The value names the declaration."""

    REPLAN = "at_replan"  # The run turned out longer or shorter than planned.
    SMOOTHING = "at_smoothing"  # A resume with on_change="smooth".
    RESTART = "at_restart"  # A resume with on_change="restart".
    COOLDOWN = "at_cooldown"


class Carry(Enum):
    """How an adjustment is carried across a turn. Either way it counts exactly once."""

    ABSORBED = auto()  # The start values of the new stretch include it, and it no longer applies.
    ON_TOP = auto()  # The start values leave it out, and it goes on applying to the new stretch.


class Adjustment:
    """Moves the values away from the curve. A subclass is a frozen dataclass of plain values."""

    at_replan: ClassVar[Carry]
    at_smoothing: ClassVar[Carry]
    at_restart: ClassVar[Carry]
    at_cooldown: ClassVar[Carry]

    def values(self, earlier: Values, baseline: Baseline, progress: Progress, factor: float) -> list[float]:
        """Return the adjusted values times `factor`. `earlier` gives the values before this adjustment."""
        raise NotImplementedError

    def remainder(self) -> "Adjustment | None":
        """Return what stays of this adjustment after a turn has absorbed it."""
        return None


class Factor(Adjustment):
    """An adjustment that multiplies all groups by one number.

    It passes that number on, so any number of factors costs only one pass over the groups.
    """

    def factor_at(self, progress: Progress) -> float:
        raise NotImplementedError

    def values(self, earlier: Values, baseline: Baseline, progress: Progress, factor: float) -> list[float]:
        return earlier(progress, factor * self.factor_at(progress))
