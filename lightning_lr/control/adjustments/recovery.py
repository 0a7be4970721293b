"""What `DivergenceRecovery` has done to a rule."""

from dataclasses import dataclass

from lightning_lr.control.plan import Baseline
from lightning_lr.control.progress import Progress


@dataclass
class Recovery:
    scale: float = 1.0  # The product of the factors of all rewinds.
    rewinds: int = 0
    skipped: int = 0

    def apply(self, values: list[float], progress: Progress, baseline: Baseline) -> list[float]:
        return [value * self.scale for value in values]

    def summary(self) -> str:
        skipped = f"Recovery: {self.skipped} update{'s' * (self.skipped != 1)} skipped"
        if not self.rewinds:
            return f"{skipped} and no rewind."
        rewinds = f"{self.rewinds} rewind{'s' * (self.rewinds != 1)}"
        return f"{skipped} and {rewinds}, which left the rate at {self.scale:.4g} times its plan."
