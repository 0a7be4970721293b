"""How far a run has come."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Progress:
    """One clock, which a plan reads in its own unit."""

    step: float = 0
    epoch: int = 0
    epoch_start: float = 0  # The step at which this epoch began.
    consumed: float = 0  # Of a budget, in its unit.

    @classmethod
    def at_tick(cls, tick: float) -> "Progress":
        """For a look at a plan: it reads as that tick in any unit."""
        return cls(tick, math.ceil(tick), tick, tick)

    def tick(self, interval: str) -> float:
        return self.step if interval == "step" else self.epoch if interval == "epoch" else self.consumed

    @property
    def between_epochs(self) -> bool:
        return self.step == self.epoch_start
