"""What `DivergenceRecovery` has done to a rule."""

from dataclasses import dataclass

from lightning_lr.control.adjustments.base import Carry, Factor
from lightning_lr.control.progress import Progress


@dataclass(frozen=True)
class Recovery(Factor):
    """Multiplies the values by the factor of each rewind, and counts the rewinds and the skipped updates."""

    at_replan = at_smoothing = at_cooldown = Carry.ON_TOP
    at_restart = Carry.ABSORBED

    scale: float = 1.0  # The product of the factors of all rewinds.
    rewinds: int = 0
    skipped: int = 0

    def factor_at(self, progress: Progress) -> float:
        return self.scale

    def summary(self) -> str:
        skipped = f"Recovery: {self.skipped} update{'s' * (self.skipped != 1)} skipped"
        if not self.rewinds:
            return f"{skipped} and no rewind."
        rewinds = f"{self.rewinds} rewind{'s' * (self.rewinds != 1)}"
        return f"{skipped} and {rewinds}, which left the rate at {self.scale:.4g} times its plan."
