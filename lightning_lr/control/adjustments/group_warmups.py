"""The warmups of groups that joined during the run."""

from dataclasses import dataclass

from lightning_lr.control.plan import Baseline, Place
from lightning_lr.control.progress import Progress


@dataclass
class GroupWarmups:
    spans: dict[Place, tuple[float, float]]  # The tick at which a group joined, and the length of its warmup.

    def shares(self, tick: float) -> dict[Place, float]:
        """For each group that is still warming up, how much of its value it gets."""
        spans = self.spans.items()
        return {place: max(tick - start, 0) / length for place, (start, length) in spans if tick < start + length}

    def apply(self, values: list[float], progress: Progress, baseline: Baseline) -> list[float]:
        shares = self.shares(progress.tick(baseline.interval))
        if not shares:
            return values
        return [value * shares.get(place, 1.0) for place, value in zip(baseline.places, values, strict=True)]
