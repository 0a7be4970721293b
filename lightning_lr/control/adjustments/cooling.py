"""A cooldown that has started."""

from dataclasses import dataclass

from lightning_lr.control.adjustments.base import Adjustment, Carry, Values
from lightning_lr.control.baseline import Baseline
from lightning_lr.control.plan import Place
from lightning_lr.control.progress import Progress
from lightning_lr.schedules.curves import PEAK, Level, ramp


@dataclass(frozen=True)
class Cooling(Adjustment):
    """Replaces the curve with a fall from `start_values`. It holds its settings, so any resume can continue it."""

    at_replan = at_smoothing = at_cooldown = Carry.ON_TOP
    at_restart = Carry.ABSORBED

    step: int
    length: float  # In steps, or in seconds where `second` is set.
    shape: str
    end_factor: float
    stop: bool
    start_values: dict[Place, float]
    second: float | None = None  # The training time at which it began.
    done: float = 0.0
    consumed: float | None = None  # Under a budget, the amount at which it began. `length` then has that unit.
    unit: str = "steps"

    @property
    def finished(self) -> bool:
        return self.done >= self.length

    @property
    def ends_the_run(self) -> bool:
        return self.stop and self.finished

    def done_at(self, progress: Progress) -> float:
        """Return how much of the length has passed. A cooldown in seconds moves only when it is told the time."""
        if self.second is not None:
            return self.done
        return max(progress.step - self.step if self.consumed is None else progress.consumed - self.consumed, self.done)

    def values(self, earlier: Values, baseline: Baseline, progress: Progress, factor: float) -> list[float]:
        # A cooldown replaces the curve, so the curve is not evaluated. A user's function need not work this far.
        share = factor * ramp(PEAK, Level(self.end_factor), self.length, self.shape).at(self.done_at(progress), 1.0)
        return [share * self.start_values[place] for place in baseline.places]
