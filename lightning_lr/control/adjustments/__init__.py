"""What moves a value away from its curve. Each holds its own plain state, and has one method in common."""

from typing import Protocol

from lightning_lr.control.plan import Baseline
from lightning_lr.control.progress import Progress


class Adjustment(Protocol):
    def apply(self, values: list[float], progress: Progress, baseline: Baseline) -> list[float]:
        """The adjusted value of each group at that progress. It changes nothing."""
