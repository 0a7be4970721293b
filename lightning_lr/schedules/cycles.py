"""A curve that repeats, in cycles that may grow or shrink."""

import functools
import math
from collections.abc import Callable, Iterator

from lightning_lr.schedules.curves import Curve, InPeak, Phase, shifted_phases
from lightning_lr.schedules.periods import Period, UnevenPeriod


class Cycles(Curve):
    """Cycle `i` lasts `growth**i` periods, not rounded, and is the curve `make(i, start, ticks)`.

    The cycle of a tick is computed, not searched for, so a late tick costs what an early one does.
    """

    def __init__(
        self, make: Callable[[int, float, float], Curve], period: Period, growth: float = 1, count: int | None = None
    ) -> None:
        self.make = make
        self.period = period
        self.growth = growth
        if growth < 1:  # Shrinking cycles add up to a finite length. Stop where they have reached it.
            spent = math.ceil(math.log(1e-13) / math.log(growth))
            count = spent if count is None else min(count, spent)
        self.count = count
        self.length = None if count is None else self.start_of(count)
        self._latest = _, end, first = self._cycle(0)
        self.warmup = min(first.warmup, end)
        self.in_peak = first.in_peak

    def start_of(self, index: int) -> float:
        size = self.period.size
        growth = self.growth
        try:
            start = self.period.ticks(
                size * index if growth == 1 else size * (math.pow(growth, index) - 1) / (growth - 1)
            )
        except OverflowError:
            return math.inf
        # 10 + 11 comes out as 21.000000000000018 above, which would miss the restart at 21.
        return round(start) if start < math.inf and math.isclose(start, round(start), rel_tol=1e-13) else start

    def _index(self, tick: float) -> int:
        last = math.inf if self.count is None else self.count - 1
        if self.length is not None and tick >= self.length:
            return int(last)
        turns = self.period.count(max(tick, 0))
        if self.growth != 1:
            turns = math.log1p(turns * (self.growth - 1)) / math.log(self.growth)
        index = int(min(turns, last))
        while index > 0 and self.start_of(index) > tick:
            index -= 1
        while index < last and self.start_of(index + 1) <= tick:
            index += 1
        return index

    def _cycle(self, index: int) -> tuple[float, float, Curve]:
        start = self.start_of(index)
        end = self.start_of(index + 1)
        even = not isinstance(self.period, UnevenPeriod)  # Then the length has no rounding error from the two ends.
        ticks = self.period.size * math.pow(self.growth, index) if even else end - start
        return start, end, self.make(index, start, ticks)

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
        self.curve = curve
        self.scale = scale
        self.length = curve.length
        self.warmup = curve.warmup
        self.in_peak = InPeak.OTHER if curve.in_peak else InPeak.PROPORTIONAL

    @functools.cached_property
    def _floor(self) -> float:
        return self.curve.at(self.curve.length, 0.0) if self.in_peak and self.curve.length is not None else 0.0

    def at(self, tick: float, peak: float) -> float:
        # Asking a nested curve for its floor passes a peak of 0, and must not ask for the floors within it.
        return self.curve.at(tick, peak and max(peak * self.scale, min(peak, self._floor)))

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return self.curve.phases(since)
