"""A factor that the user has set during the run."""

from dataclasses import dataclass

from lightning_lr.control.adjustments.base import Carry, Factor
from lightning_lr.control.progress import Progress


@dataclass(frozen=True)
class ManualScale(Factor):
    """Moves in a straight line from `start_factor` to `factor`, in `over` steps from the step `since`."""

    at_replan = at_smoothing = at_restart = at_cooldown = Carry.ON_TOP

    factor: float = 1.0
    start_factor: float = 1.0
    since: float = 0
    over: float = 0

    def factor_at(self, progress: Progress) -> float:
        gone = progress.step - self.since
        if gone >= self.over:
            return self.factor
        return self.start_factor + (self.factor - self.start_factor) * (gone / self.over if gone > 0 else 0)
