"""`Plateau`: a factor on any curve, lowered when a metric stops improving."""

import math
from dataclasses import dataclass, field, replace

from lightning_lr.schedules import checks
from lightning_lr.schedules.choices import Mode, ThresholdMode
from lightning_lr.schedules.value import Value


@dataclass
class Readings:
    """Holds what a plateau rule remembers of its metric."""

    best: float | None = None  # The latest reading that improved by more than the threshold.
    num_bad_readings: int = 0
    cooldown_counter: int = 0
    count: int = 0
    recent: list[float] = field(default_factory=list)  # The earlier readings that the next one is averaged with.
    num_cuts: int = 0  # It includes the cuts that the floor made void.
    exhausted: bool = False  # It has stalled after its last cut.
    mode: str = "min"  # The direction in which these readings were judged.
    record: float | None = None  # A reading that beat `best`, but by less than the threshold.

    @property
    def very_best(self) -> float | None:
        return self.best if self.record is None else self.record

    def judged_by(self, mode: str) -> "Readings":
        """Return the readings that hold under a mode. Another mode keeps only what the cuts have left."""
        return self if mode == self.mode else replace(self.without_history(), mode=mode)

    def without_history(self) -> "Readings":
        return Readings(cooldown_counter=self.cooldown_counter, num_cuts=self.num_cuts)


class Plateau(Value):
    """Reduces the rate by a factor when a metric stops improving. It works on top of any schedule.

    A reading is the value of the metric after one validation. A cut is one reduction.

    Args:
        monitor: The logged metric to read after each validation.
        mode: "min" or "max": the direction that counts as better. By default it follows from the torchmetrics object,
            from another callback on that metric or from its name, and is "min" if none of those tells.
        factor: What each cut multiplies the rate by.
        patience: Number of validations with no improvement to allow before the rate is reduced.
        threshold: How much better a reading must be to renew the patience.
        threshold_mode: "rel" for a share of the best reading's size, or "abs".
        cooldown: Number of validations after a cut that do not count against patience.
        min_lr: No cut takes a rate below this.
        strict: Whether a monitor that is not logged is an error, rather than a warning.
        min_factor: No cut takes a rate below this share of its group's peak.
        window: Judge the mean of this many of the latest readings, for a noisy metric.
        max_cuts: After this many cuts, the next stall ends the run, or starts a `Cooldown(when="plateau")`.
        restore_best: At each cut, and at that last stall, go back to the weights and optimizer state of the best
            reading. A copy of them is kept on the host and in each checkpoint.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import Plateau, ScheduleCallback
        >>> from lightning_lr.demo import DemoModel
        >>> rule = ScheduleCallback(plateau=Plateau("val_loss", factor=0.5, patience=2, max_cuts=3))
        >>> trainer = Trainer(max_epochs=5, callbacks=[rule], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(DemoModel())
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        mode: Mode | None = None,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: ThresholdMode = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        strict: bool = True,
        min_factor: float = 0.0,
        window: int = 1,
        max_cuts: int | None = None,
        restore_best: bool = False,
    ) -> None:
        if not isinstance(monitor, str) or not monitor.strip():
            raise ValueError(f'monitor={checks.brief(monitor)} is not valid: name a metric, such as "val_loss".')
        self.monitor = monitor
        self.mode: str | None = None if mode is None else checks.choice("mode", mode, Mode)
        self.factor = checks.number("factor", factor, above=0, at_most=1)
        if self.factor == 1:
            raise ValueError("factor=1 would never lower the rate: give a number below 1, such as 0.5.")
        self.patience = checks.whole_number("patience", patience)
        self.threshold = checks.number("threshold", threshold)
        self.threshold_mode = checks.choice("threshold_mode", threshold_mode, ThresholdMode)
        self.cooldown = checks.whole_number("cooldown", cooldown)
        self.min_lr = checks.number("min_lr", min_lr)
        self.strict = checks.flag("strict", strict)
        self.min_factor = checks.number("min_factor", min_factor, at_most=1)
        self.window = checks.whole_number("window", window, at_least=1)
        if self.window > checks.MAX_SIZE:
            raise ValueError(f"window={checks.brief(window)} is beyond the limit: give at most {checks.MAX_SIZE:,}.")
        self.max_cuts = None if max_cuts is None else checks.whole_number("max_cuts", max_cuts)
        self.restore_best = checks.flag("restore_best", restore_best)

    def _averaged(self, metric: float, readings: Readings) -> float:
        """Return the mean of the latest readings. A reading that is not finite is returned as it is, and not kept."""
        if not math.isfinite(metric):
            return metric
        latest = [*readings.recent, metric][-self.window :]
        readings.recent = latest[len(latest) == self.window :]
        return metric if len(set(latest)) == 1 else sum(each / len(latest) for each in latest)

    def _improves(self, metric: float, readings: Readings) -> bool:
        best = readings.best
        margin = self.threshold * (abs(best or 0) if self.threshold_mode == "rel" else 1)
        return _beats(metric, best, margin, readings.mode)

    def _count(self, metric: float, readings: Readings) -> int:
        """Count a reading. Return the number of bad readings in a row if a cut is due, and otherwise 0."""
        readings.count += 1
        if _beats(metric, readings.very_best, 0, readings.mode):
            readings.record = metric
        if self._improves(metric, readings):
            readings.best = metric
            readings.num_bad_readings = 0
        elif not readings.cooldown_counter:
            readings.num_bad_readings += 1
        if readings.record == readings.best:
            readings.record = None
        readings.cooldown_counter = max(readings.cooldown_counter - 1, 0)
        num_bad_readings = readings.num_bad_readings
        if num_bad_readings <= self.patience:
            return 0
        readings.num_bad_readings = 0
        readings.cooldown_counter = self.cooldown
        return num_bad_readings

    @property
    def _has_floor(self) -> bool:
        return self.min_lr > 0 or self.min_factor > 0

    def _reduced(self, values: list[float], scale: float, peaks: list[float]) -> list[float]:
        floors = [max(self.min_lr, self.min_factor * peak) for peak in peaks]
        # The floor limits cuts. It does not lift a curve that is lower by itself.
        pairs = zip(values, floors, strict=True)
        return [value * scale if value * scale > floor else min(value, floor) for value, floor in pairs]


def _beats(metric: float, best: float | None, margin: float, mode: str) -> bool:
    if best is None or not math.isfinite(metric):
        return math.isfinite(metric)
    return metric < best - margin if mode == "min" else metric > best + margin
