"""The cuts that a plateau rule has made."""

from dataclasses import dataclass

from lightning_lr.control.adjustments.base import Adjustment, Carry, Values
from lightning_lr.control.baseline import Baseline
from lightning_lr.control.progress import Progress


@dataclass(frozen=True)
class PlateauCuts(Adjustment):
    """Multiplies the values by the product of all cuts, but takes none below the plateau rule's floor."""

    at_replan = at_smoothing = Carry.ON_TOP
    at_restart = at_cooldown = Carry.ABSORBED

    scale: float = 1.0  # The product of all cuts.
    # A value that is held through an epoch keeps the scale that the epoch began with.
    held_epoch: int | None = None
    held_scale: float = 1.0

    def scale_at(self, progress: Progress) -> float:
        return self.held_scale if progress.epoch == self.held_epoch else self.scale

    def values(self, earlier: Values, baseline: Baseline, progress: Progress, factor: float) -> list[float]:
        plateau = baseline.plan.plateau
        scale = self.scale_at(progress)
        if plateau is None or not baseline.has_floor:
            return earlier(progress, factor * scale)
        return [factor * value for value in plateau._reduced(earlier(progress, 1.0), scale, baseline.peaks)]
