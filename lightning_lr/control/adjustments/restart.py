"""A schedule that was started again within a run."""

from dataclasses import dataclass

from lightning_lr.control.adjustments.base import Adjustment, Carry, Values
from lightning_lr.control.baseline import Baseline
from lightning_lr.control.plan import Place
from lightning_lr.control.progress import Progress


@dataclass(frozen=True)
class Restart(Adjustment):
    """Starts the curve at `origin`, and makes its warmup rise from the values that were in use there."""

    at_replan = at_smoothing = at_restart = at_cooldown = Carry.ABSORBED

    origin: Progress
    start_values: dict[Place, float]

    def values(self, earlier: Values, baseline: Baseline, progress: Progress, factor: float) -> list[float]:
        if progress.tick(baseline.interval) >= baseline.curve.warmup:
            return earlier(progress, factor)
        values = earlier(progress, 1.0)
        risen = []
        ends = baseline.at(baseline.origin), baseline.at(baseline.curve.warmup)
        for place, value, first, top in zip(baseline.places, values, *ends, strict=True):
            start = self.start_values.get(place, first)
            risen.append(value if top == first else max(start + (top - start) * (value - first) / (top - first), 0.0))
        return [factor * value for value in risen]

    def remainder(self) -> "Restart":
        """Keep the origin, because the curve still starts there."""
        return Restart(self.origin, {})
