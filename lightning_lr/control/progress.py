"""How far a run has come."""

import math
from dataclasses import dataclass
from fractions import Fraction

from lightning_lr.schedules.run import Run


@dataclass(slots=True)
class Progress:
    """Says how far a run has come, in steps, epochs and the unit of its budget."""

    step: float = 0
    epoch: int = 0
    epoch_start: float = 0  # The step at which this epoch began.
    consumed: float = 0  # Of a budget, in its unit.

    @classmethod
    def at_tick(cls, tick: float) -> "Progress":
        """Return a progress that stands at that tick in every unit, for looking a value up in a plan."""
        return cls(tick, math.ceil(tick), tick, tick)

    @classmethod
    def at_position(cls, run: Run, position: float) -> "Progress":
        """Return the progress that a run will have at a position in its unit."""
        if run.interval != "epoch" or not run.epoch_sizes:
            return cls.at_tick(position)
        epoch = math.floor(run.epoch_at(Fraction(position)))
        return cls(position, epoch, int(run.step_at(epoch)))

    def tick(self, interval: str) -> float:
        return self.step if interval == "step" else self.epoch if interval == "epoch" else self.consumed

    @property
    def between_epochs(self) -> bool:
        return self.step == self.epoch_start
