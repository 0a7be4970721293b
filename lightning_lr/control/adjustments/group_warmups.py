"""The warmups of groups that joined during the run."""

from dataclasses import dataclass

from lightning_lr.control.adjustments.base import Adjustment, Carry, Values
from lightning_lr.control.baseline import Baseline
from lightning_lr.control.plan import Place
from lightning_lr.control.progress import Progress


@dataclass(frozen=True)
class GroupWarmups(Adjustment):
    """Raises the value of each late group from 0 to the curve, in a straight line."""

    at_replan = at_smoothing = Carry.ON_TOP
    at_restart = at_cooldown = Carry.ABSORBED

    spans: dict[Place, tuple[float, float]]  # The tick at which a group joined, and the length of its warmup.

    def shares(self, tick: float) -> dict[Place, float]:
        """Return the share of its value that each group gets, for the groups that are still warming up."""
        spans = self.spans.items()
        return {place: max(tick - start, 0) / length for place, (start, length) in spans if tick < start + length}

    def values(self, earlier: Values, baseline: Baseline, progress: Progress, factor: float) -> list[float]:
        shares = self.shares(baseline.exact_tick(progress))
        values = earlier(progress, factor)
        return [value * shares.get(place, 1.0) for place, value in zip(baseline.places, values, strict=True)]
