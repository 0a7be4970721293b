"""The way from the values in use to a new curve, without a jump."""

from dataclasses import dataclass

from lightning_lr.control.adjustments.base import Adjustment, Carry, Values
from lightning_lr.control.baseline import Baseline
from lightning_lr.control.plan import Place
from lightning_lr.control.progress import Progress


@dataclass(frozen=True)
class Smoothing(Adjustment):
    """Leads from `start_values` to the curve. The gap closes as the curve nears its end, or evenly if it is flat."""

    at_replan = at_smoothing = at_restart = at_cooldown = Carry.ABSORBED

    since: float  # A tick.
    start_values: dict[Place, float]
    until: float | None = None  # Set where it ends before the curve does.

    def end(self, baseline: Baseline) -> float | None:
        """Return the tick by which the values have met the new curve."""
        curve = baseline.curve
        if self.until is not None:
            return self.until
        if self.since < curve.warmup:
            return curve.warmup
        return baseline.plan.run.total if curve.length is None else curve.length

    def values(self, earlier: Values, baseline: Baseline, progress: Progress, factor: float) -> list[float]:
        tick = progress.tick(baseline.interval)
        since = self.since
        end = self.end(baseline)
        if end is None or tick >= end:
            return earlier(progress, factor)
        values = earlier(progress, 1.0)
        smoothed = []
        columns = zip(baseline.places, baseline.peaks, values, baseline.at(since), baseline.at(end), strict=True)
        for place, peak, value, first, last in columns:
            start = self.start_values.get(place, first)
            left = (end - tick) / (end - since) if first == last else (value - last) / (first - last)
            moved = value + (start - first) * min(max(left, 0.0), 1.0)
            smoothed.append(start if tick == since else min(max(moved, 0.0), max(start, value, peak)))
        return [factor * value for value in smoothed]
