"""The adjustments, which move a value away from its curve. Their order is written here and nowhere else."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from lightning_lr.control.adjustments import (
    cooling,
    group_warmups,
    manual_scale,
    plateau_cuts,
    recovery,
    restart,
    smoothing,
)
from lightning_lr.control.adjustments.base import Adjustment, Carry, Factor, Turn, Values
from lightning_lr.control.baseline import Baseline
from lightning_lr.control.progress import Progress

ORDER: tuple[type[Adjustment], ...] = (
    restart.Restart,
    smoothing.Smoothing,
    group_warmups.GroupWarmups,
    plateau_cuts.PlateauCuts,
    cooling.Cooling,
    manual_scale.ManualScale,
    recovery.Recovery,
)

A = TypeVar("A", bound=Adjustment)


@dataclass(frozen=True)
class Adjustments:
    """The adjustments that one rule has: at most one of each class, in the order in which they apply."""

    items: tuple[Adjustment, ...] = ()

    def get(self, cls: type[A]) -> A | None:
        return next((item for item in self.items if isinstance(item, cls)), None)

    def including(self, *new: Adjustment | None) -> "Adjustments":
        """Add adjustments. Each replaces the one of its class."""
        by_class = {type(item): item for item in (*self.items, *new) if item is not None}
        return Adjustments(tuple(sorted(by_class.values(), key=lambda item: ORDER.index(type(item)))))

    def without(self, cls: type[Adjustment]) -> "Adjustments":
        return Adjustments(tuple(item for item in self.items if not isinstance(item, cls)))

    def carried(self, turn: Turn, carry: Carry) -> "Adjustments":
        """Select the adjustments that declare `carry` for that turn."""
        return Adjustments(tuple(item for item in self.items if getattr(item, turn.value) is carry))

    def after(self, turn: Turn) -> "Adjustments":
        """Return what still applies after a turn."""
        remainders = (item.remainder() for item in self.carried(turn, Carry.ABSORBED).items)
        return self.carried(turn, Carry.ON_TOP).including(*remainders)

    def factor_on_top(self, turn: Turn, progress: Progress) -> float:
        """Return the product of the plain factors that the start values of a turn leave out."""
        on_top = self.carried(turn, Carry.ON_TOP).items
        return math.prod(item.factor_at(progress) for item in on_top if isinstance(item, Factor))

    def applied_to(self, baseline: Baseline) -> Values:
        values: Values = baseline.values
        for item in self.items:
            values = partial(item.values, values, baseline)
        return values
