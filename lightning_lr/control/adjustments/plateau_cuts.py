"""The cuts that a plateau rule has made."""

from dataclasses import dataclass

from lightning_lr.control.plan import Baseline
from lightning_lr.control.progress import Progress


@dataclass
class PlateauCuts:
    scale: float = 1.0  # The product of all cuts.
    # A value that is held through an epoch keeps the scale that the epoch began with.
    held_epoch: int | None = None
    held_scale: float = 1.0

    def scale_at(self, progress: Progress) -> float:
        return self.held_scale if progress.epoch == self.held_epoch else self.scale

    def apply(self, values: list[float], progress: Progress, baseline: Baseline) -> list[float]:
        plateau = baseline.plan.plateau
        return values if plateau is None else plateau._reduced(values, self.scale_at(progress), baseline.peaks)
