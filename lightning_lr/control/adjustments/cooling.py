"""A cooldown under way."""

from dataclasses import dataclass

from lightning_lr.control.plan import Baseline, Place
from lightning_lr.control.progress import Progress
from lightning_lr.schedules.curves import PEAK, Level, ramp


@dataclass
class Cooling:
    """It holds its own settings, so that any resume can continue it. The curve rests meanwhile."""

    step: int
    length: float  # In steps, or in seconds where `second` is set.
    shape: str
    end_factor: float
    stop: bool
    start_values: dict[Place, float]
    second: float | None = None  # The training time at which it began.
    done: float = 0.0
    consumed: float | None = None  # Where it began on a budget's clock, which `length` is then on too.
    unit: str = "steps"

    @property
    def finished(self) -> bool:
        return self.done >= self.length

    @property
    def ends_the_run(self) -> bool:
        return self.stop and self.finished

    def done_at(self, progress: Progress) -> float:
        """Time is not part of the progress, so a cooldown in seconds stays where it was last told to be."""
        if self.second is not None:
            return self.done
        return max(progress.step - self.step if self.consumed is None else progress.consumed - self.consumed, self.done)

    def apply(self, values: list[float], progress: Progress, baseline: Baseline) -> list[float]:
        share = ramp(PEAK, Level(self.end_factor), self.length, self.shape).at(self.done_at(progress), 1.0)
        return [share * self.start_values[place] for place in baseline.places]
