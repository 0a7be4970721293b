"""One rule's planned values by step, and a bounded choice of steps that shows their shape."""

import math
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from lightning_lr.control.controller import Controller

_BUCKETS = 500
_PHASES_PER_BUCKET = 4
_SHORTEST_OPEN_END = 1000


@dataclass(frozen=True)
class Track:
    controller: Controller
    known_end: int | None

    @property
    def names(self) -> list[str]:
        return [group.name for group in self.controller.state.groups]

    @property
    def unit(self) -> str:
        return self.controller.plan.run.unit

    @property
    def start(self) -> int:
        state = self.controller.state
        return int(state.step if self.unit == "step" else state.epoch)

    @property
    def end(self) -> int:
        curve, cooling = self.controller.curve, self.controller.state.cooling
        if cooling is not None and cooling.second is not None:
            return self.start + 1  # Time drives it, so no later step is known.
        if cooling is not None and cooling.stop:
            return cooling.step + int(cooling.length)
        if self.known_end is not None:
            return self.known_end
        shown = curve.length or max(4 * curve.warmup, _SHORTEST_OPEN_END if self.unit == "step" else 100)
        return max(self.controller.position(shown), 2 * self.start)

    def at(self, step: int) -> list[float]:
        controller, cooling = self.controller, self.controller.state.cooling
        if cooling is None:
            return controller.values_at(self._tick(step))
        return controller.cooled(cooling if cooling.second is not None else replace(cooling, done=step - cooling.step))

    def _tick(self, step: int) -> int:
        run = self.controller.plan.run
        return math.floor(run.epoch_at(step)) if run.interval != run.unit else step

    def samples(self) -> list[int]:
        """Even spacing alone would miss a short phase, so each bucket adds the first boundaries within it."""
        start, end = self.start, self.end
        if end - start <= _BUCKETS * _PHASES_PER_BUCKET:
            return list(range(start, end))
        edges = [start + (end - start) * index // _BUCKETS for index in range(_BUCKETS + 1)]
        steps = {*edges, end - 1}
        for low, high in pairwise(edges):
            for phase in islice(self.controller.curve.phases(self._tick(low)), _PHASES_PER_BUCKET):
                boundary = self.controller.position(phase.start)
                if boundary < high:
                    steps |= {boundary - 1, boundary}
        return sorted(step for step in steps if start <= step < end)
