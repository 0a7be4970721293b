"""A factor that the user has set during the run."""

from dataclasses import dataclass

from lightning_lr.control.plan import Baseline
from lightning_lr.control.progress import Progress


@dataclass
class ManualScale:
    factor: float = 1.0
    # It gets there in a straight line from `start_factor`, over that many steps from `since`.
    start_factor: float = 1.0
    since: float = 0
    over: float = 0

    def factor_at(self, progress: Progress) -> float:
        gone = progress.step - self.since
        if gone >= self.over:
            return self.factor
        return self.start_factor + (self.factor - self.start_factor) * (gone / self.over if gone > 0 else 0)

    def apply(self, values: list[float], progress: Progress, baseline: Baseline) -> list[float]:
        factor = self.factor_at(progress)
        return [value * factor for value in values]
