"""One rule's planned values by step, and a bounded choice of steps that shows their shape."""

import math
from dataclasses import dataclass
from itertools import islice, pairwise

from lightning_lr.control.controller import Controller
from lightning_lr.control.progress import Progress
from lightning_lr.schedules.run import Run

_BUCKETS = 500
_PHASES_PER_BUCKET = 4
_SHORTEST_OPEN_END = 1000


@dataclass(frozen=True)
class Track:
    controller: Controller
    known_end: int | None

    @property
    def names(self) -> list[str]:
        return [group.name for group in self.controller.groups]

    @property
    def run(self) -> Run:
        return self.controller.plan.run

    @property
    def unit(self) -> str:
        return self.run.unit

    @property
    def start(self) -> int:
        return int(self.controller.progress.tick(self.unit))

    @property
    def end(self) -> int:
        curve = self.controller.baseline.curve
        cooling = self.controller.cooling
        if cooling is not None and cooling.second is not None:
            return self.start + 1  # Time drives it, so no later step is known.
        if cooling is not None and cooling.stop:
            return math.ceil((cooling.step if cooling.consumed is None else cooling.consumed) + cooling.length)
        if self.known_end is not None:
            return self.known_end
        shown = curve.length or max(4 * curve.warmup, _SHORTEST_OPEN_END if self.unit == "step" else 100)
        return max(self.run.position(shown), 2 * self.start)

    def at(self, step: int) -> list[float]:
        """Under a budget, `step` is an amount. Its steps are not known, so a warmup in steps is drawn that short."""
        return self.controller.values(Progress.at_position(self.run, step))

    def _tick(self, step: int) -> int:
        run = self.run
        return math.floor(run.epoch_at(step)) if run.interval != run.unit else step

    def samples(self) -> list[int]:
        """Even spacing alone would miss a short phase, so each bucket adds the first boundaries within it."""
        start, end = self.start, self.end
        if end - start <= _BUCKETS * _PHASES_PER_BUCKET:
            return list(range(start, end))
        edges = [start + (end - start) * index // _BUCKETS for index in range(_BUCKETS + 1)]
        steps = {*edges, end - 1}
        for low, high in pairwise(edges):
            for phase in islice(self.controller.baseline.curve.phases(self._tick(low)), _PHASES_PER_BUCKET):
                boundary = self.run.position(phase.start)
                if boundary < high:
                    steps |= {boundary - 1, boundary}
        return sorted(step for step in steps if start <= step < end)
