"""How far a run has come."""

import math
from dataclasses import dataclass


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

    def tick(self, interval: str) -> float:
        return self.step if interval == "step" else self.epoch if interval == "epoch" else self.consumed

    @property
    def between_epochs(self) -> bool:
        return self.step == self.epoch_start
