"""A schedule that was started again within a run."""

from dataclasses import dataclass

from lightning_lr.control.plan import Baseline, Place
from lightning_lr.control.progress import Progress


@dataclass
class Restart:
    """The baseline starts at `origin`. This makes its warmup rise from the values that were in use."""

    origin: Progress
    start_values: dict[Place, float]

    def apply(self, values: list[float], progress: Progress, baseline: Baseline) -> list[float]:
        if progress.tick(baseline.interval) >= baseline.curve.warmup:
            return values
        risen = []
        ends = baseline.at(baseline.origin), baseline.at(baseline.curve.warmup)
        for place, value, first, top in zip(baseline.places, values, *ends, strict=True):
            start = self.start_values.get(place, first)
            risen.append(value if top == first else max(start + (top - start) * (value - first) / (top - first), 0.0))
        return risen
