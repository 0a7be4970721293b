"""`Plateau`: a factor on any curve, lowered when a metric stops improving."""

import math
from dataclasses import dataclass

from lightning_lr.schedules import checks
from lightning_lr.schedules.value import Value


@dataclass
class PlateauProgress:
    best: float | None = None
    waited: int = 0
    resting: int = 0
    readings: int = 0
    scale: float = 1.0  # The product of all cuts.
    scale_in_use: float = 1.0  # It lags behind `scale` while a value is held through an epoch.


class Plateau(Value):
    """Cuts the rate when a metric stops improving.

    Args:
        monitor: The logged metric to read after each validation.
        mode: "min" or "max": the direction that counts as better.
        factor: What each cut multiplies the rate by.
        patience: How many readings without improvement are borne. The next one cuts.
        threshold: How much better a reading must be to count.
        threshold_mode: "rel" for a share of the best reading's size, or "abs".
        cooldown: How many readings after a cut do not count against patience.
        min_lr: No cut takes a rate below this.
        strict: Whether a monitor that is not logged is an error, rather than a warning.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        strict: bool = True,
    ) -> None:
        if not isinstance(monitor, str) or not monitor.strip():
            raise ValueError(f'monitor={checks.brief(monitor)} is not valid: name a metric, such as "val_loss".')
        self.monitor = monitor
        self.mode = checks.choice("mode", mode, ("min", "max"))
        self.factor = checks.number("factor", factor, above=0, at_most=1)
        if self.factor == 1:
            raise ValueError("factor=1 would never lower the rate: give a number below 1, such as 0.5.")
        self.patience = checks.whole_number("patience", patience)
        self.threshold = checks.number("threshold", threshold)
        self.threshold_mode = checks.choice("threshold_mode", threshold_mode, ("rel", "abs"))
        self.cooldown = checks.whole_number("cooldown", cooldown)
        self.min_lr = checks.number("min_lr", min_lr)
        self.strict = checks.flag("strict", strict)

    def _improves(self, metric: float, best: float | None) -> bool:
        if best is None or not math.isfinite(metric):
            return math.isfinite(metric)
        margin = self.threshold * (abs(best) if self.threshold_mode == "rel" else 1)
        return metric < best - margin if self.mode == "min" else metric > best + margin

    def _read(self, metric: float, progress: PlateauProgress) -> int:
        """Count one reading. Where a cut is due, return how many were waited, and otherwise 0."""
        progress.readings += 1
        if self._improves(metric, progress.best):
            progress.best, progress.waited = metric, 0
        elif not progress.resting:
            progress.waited += 1
        progress.resting = max(progress.resting - 1, 0)
        waited = progress.waited
        if waited <= self.patience:
            return 0
        progress.waited, progress.resting = 0, self.cooldown
        return waited

    def _reduced(self, values: list[float], scale: float) -> list[float]:
        floor = self.min_lr
        if not floor:
            return [value * scale for value in values]
        # The floor limits cuts. It does not lift a curve that is lower by itself.
        return [max(value * scale, min(value, floor)) for value in values]
