"""A curve that repeats, in cycles that may grow or shrink."""

import math
from collections.abc import Callable, Iterator

from lightning_lr.schedules.curves import Curve, InPeak, Phase, shifted_phases


class Cycles(Curve):
    """Cycle `i` lasts `period * growth**i` ticks, not rounded, and is the curve `make(i, ticks)`.

    The cycle of a tick is computed, not searched for, so a late tick costs what an early one does.
    """

    def __init__(
        self, make: Callable[[int, float], Curve], period: float, growth: float = 1, count: int | None = None
    ) -> None:
        self.make, self.period, self.growth = make, period, growth
        if growth < 1:  # Shrinking cycles add up to a finite length. Stop where they have reached it.
            spent = math.ceil(math.log(1e-13) / math.log(growth))
            count = spent if count is None else min(count, spent)
        self.count = count
        self.length = None if count is None else self.start_of(count)
        first = make(0, period)
        self.warmup = min(first.warmup, period)
        self.in_peak = max(first.in_peak, make(1, period).in_peak)
        self._latest = (0.0, self.start_of(1), first)

    def start_of(self, index: int) -> float:
        if self.growth == 1:
            start = self.period * index
        else:
            try:
                start = self.period * (math.pow(self.growth, index) - 1) / (self.growth - 1)
            except OverflowError:
                return math.inf
        # 10 + 11 comes out as 21.000000000000018 above, which would miss the restart at 21.
        return round(start) if start < math.inf and math.isclose(start, round(start), rel_tol=1e-13) else start

    def _index(self, tick: float) -> int:
        last = math.inf if self.count is None else self.count - 1
        if self.length is not None and tick >= self.length:
            return int(last)
        turns = max(tick, 0) / self.period
        if self.growth != 1:
            turns = math.log1p(turns * (self.growth - 1)) / math.log(self.growth)
        index = int(min(turns, last))
        while index > 0 and self.start_of(index) > tick:
            index -= 1
        while index < last and self.start_of(index + 1) <= tick:
            index += 1
        return index

    def _cycle(self, index: int) -> tuple[float, float, Curve]:
        size = self.period if self.growth == 1 else self.period * math.pow(self.growth, index)
        return self.start_of(index), self.start_of(index + 1), self.make(index, size)

    def at(self, tick: float, peak: float) -> float:
        start, end, curve = self._latest
        if not start <= tick < end:
            start, end, curve = self._latest = self._cycle(self._index(tick))
            if tick >= end:
                return curve.at(max(end - start, curve.length or 0), peak)
        return curve.at(tick - start, peak)

    def phases(self, since: float = 0) -> Iterator[Phase]:
        index = self._index(since)
        while self.count is None or index < self.count:
            start, end, curve = self._cycle(index)
            index += 1
            for phase in shifted_phases(curve, start, since, end - 1e-9):
                yield Phase(phase.start, f"cycle {index} {phase.name}")
        if self.length is not None and self.length >= since:
            yield Phase(self.length, "hold")


class LowerPeak(Curve):
    """A curve under a peak scaled down, though not below the absolute value that the curve ends at."""

    def __init__(self, curve: Curve, scale: float) -> None:
        self.curve, self.scale = curve, scale
        self.length, self.warmup = curve.length, curve.warmup
        self.floor = 0.0 if curve.length is None else curve.at(curve.length, 0.0)
        self.in_peak = InPeak.OTHER if self.floor else curve.in_peak

    def at(self, tick: float, peak: float) -> float:
        return self.curve.at(tick, max(peak * self.scale, min(peak, self.floor)))

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return self.curve.phases(since)
