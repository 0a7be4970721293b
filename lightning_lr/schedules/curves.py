"""The primitives that every schedule resolves to: values over ticks, with all lengths settled."""

import bisect
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

Shape = Callable[[float], float]
"""How much of the way has been gone, for a share of the time. Both run from 0 to 1."""


def linear(x: float) -> float:
    return x


def cosine(x: float) -> float:
    return 0.5 - 0.5 * math.cos(math.pi * x)


def flat(x: float) -> float:
    return 0.0


def polynomial(power: float, x: float) -> float:
    return 1.0 - math.pow(1.0 - x, power)


def logarithmic(length: float, x: float) -> float:
    return min(math.log1p(x * length) / math.log(max(length, 2)), 1.0)


SHAPES: dict[str, Shape] = {"linear": linear, "cosine": cosine, "constant": flat, "1-sqrt": math.sqrt}


class Level(NamedTuple):
    """`factor * peak + value`."""

    factor: float
    value: float = 0.0

    def of(self, peak: float) -> float:
        return self.factor * peak + self.value


PEAK = Level(1.0)


class Phase(NamedTuple):
    start: float
    name: str


class InPeak(IntEnum):
    """How a curve depends on the peak. The simpler, the fewer evaluations many groups need."""

    PROPORTIONAL = 0
    AFFINE = 1
    OTHER = 2


class Curve:
    length: float | None = None  # From here on the value is held. None: it has no end.
    warmup: float = 0
    in_peak = InPeak.PROPORTIONAL
    sets_other_keys = False
    tops: list[float] | None = None  # Each group's highest value, where another library's scheduler states it.

    def other_keys(self, tick: float) -> list[dict[str, Any]]:
        """For each group, what is set beside the value, such as one-cycle's momentum."""
        raise NotImplementedError

    def at(self, tick: float, peak: float) -> float:
        raise NotImplementedError

    def phases(self, since: float = 0) -> Iterator[Phase]:
        """The phases that start at `since` or later, in order. There may be no end to them."""
        raise NotImplementedError

    def values(self, tick: float, peaks: Sequence[float], scale: float = 1.0) -> list[float]:
        """One value for each peak, times `scale`. A peak of 0 stays 0."""
        if self.in_peak:
            return self._values_with_offset(tick, peaks, scale)
        factor = self.at(tick, 1.0) * scale
        return [factor * peak for peak in peaks]

    def _values_with_offset(self, tick: float, peaks: Sequence[float], scale: float) -> list[float]:
        if len(peaks) == 1:
            return [peaks[0] and self.at(tick, peaks[0]) * scale]
        if self.in_peak is InPeak.OTHER:
            return [peak and self.at(tick, peak) * scale for peak in peaks]
        offset = self.at(tick, 0.0) * scale
        slope = max(self.at(tick, 1.0) * scale - offset, 0.0)
        return [peak and slope * peak + offset for peak in peaks]


def _since(since: float, *phases: Phase) -> Iterator[Phase]:
    return (phase for phase in phases if phase.start >= since)


def shifted_phases(curve: Curve, start: float, since: float, end: float = math.inf) -> Iterator[Phase]:
    """The phases of a curve that runs from `start` to `end`."""
    phases = (Phase(start + phase.start, phase.name) for phase in curve.phases(since - start))
    return takewhile(lambda phase: phase.start < end, phases)


class Hold(Curve):
    def __init__(self, level: Level, name: str = "constant") -> None:
        self.level = level
        self.name = name
        self.in_peak = InPeak.AFFINE if level.value else InPeak.PROPORTIONAL

    def at(self, tick: float, peak: float) -> float:
        return self.level.of(peak)

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return _since(since, Phase(0, self.name))


class Ramp(Curve):
    """From one level to another along a shape."""

    length: float

    def __init__(self, start: Level, end: Level, length: float, shape: Shape, name: str) -> None:
        self.start = start
        self.end = end
        self.shape = shape
        self.name = name
        self.length = max(length, 0)
        self.in_peak = InPeak.AFFINE if start.value or end.value else InPeak.PROPORTIONAL
        self._levels = (*start, *end)

    def at(self, tick: float, peak: float) -> float:
        start_factor, start_value, end_factor, end_value = self._levels
        end = end_factor * peak + end_value
        if tick >= self.length:
            return end
        start = start_factor * peak + start_value
        return start + (end - start) * self.shape(tick / self.length)

    def phases(self, since: float = 0) -> Iterator[Phase]:
        moving = [Phase(0, self.name)] if self.length else []
        return _since(since, *moving, Phase(self.length, "hold"))


class GeometricRamp(Ramp):
    """From one level to another by equal ratios."""

    def __init__(self, start: Level, end: Level, length: float, name: str) -> None:
        super().__init__(start, end, length, linear, name)
        if self.in_peak is InPeak.AFFINE:
            self.in_peak = InPeak.OTHER

    def at(self, tick: float, peak: float) -> float:
        x = 1.0 if tick >= self.length else tick / self.length
        return math.pow(self.start.of(peak), 1.0 - x) * math.pow(self.end.of(peak), x)


def ramp(start: Level, end: Level, length: float, shape: str, name: str | None = None) -> Ramp:
    if shape == "exponential":
        return GeometricRamp(start, end, length, name or shape)
    return Ramp(start, end, length, partial(logarithmic, length) if shape == "log" else SHAPES[shape], name or shape)


class Formula(Curve):
    """The peak times a function of the tick: the one place where a bad value can arise, so it is checked."""

    def __init__(self, factor: Callable[[float], float], name: str, length: float | None = None) -> None:
        self.factor = factor
        self.name = name
        self.length = length

    def at(self, tick: float, peak: float) -> float:
        try:
            factor = self.factor(tick if self.length is None else min(tick, self.length))
        except OverflowError:
            factor = math.inf
        if not 0 <= factor < 1e100:
            raise ValueError(
                f"The schedule ({self.name}) gave {factor} at step {tick:g}. A rate must be finite and "
                "not negative: bound the formula, or give the schedule a length to end at."
            )
        return factor * peak

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return _since(since, Phase(0, self.name))


class Segments(Curve):
    """Curves one after another, each on its own clock. The first starts at 0."""

    def __init__(self, parts: Sequence[tuple[float, Curve]]) -> None:
        self.starts = [start for start, _ in parts]
        self.curves = [curve for _, curve in parts]
        last = self.curves[-1].length
        self.length = None if last is None else self.starts[-1] + last
        self.warmup = self.curves[self._index(0)].warmup
        self.in_peak = max(curve.in_peak for curve in self.curves)

    def _index(self, tick: float) -> int:
        return max(bisect.bisect_right(self.starts, tick) - 1, 0)

    def at(self, tick: float, peak: float) -> float:
        index = bisect.bisect_right(self.starts, tick) - 1
        return self.curves[index].at(tick - self.starts[index], peak)

    def phases(self, since: float = 0) -> Iterator[Phase]:
        for index in range(self._index(since), len(self.starts)):
            end = self.starts[index + 1] if index + 1 < len(self.starts) else math.inf
            yield from shifted_phases(self.curves[index], self.starts[index], since, end)


class Ended(Curve):
    """A curve held from `length` on."""

    length: float

    def __init__(self, curve: Curve, length: float) -> None:
        self.curve = curve
        self.length = length
        self.warmup = min(curve.warmup, length)
        self.in_peak = curve.in_peak

    def at(self, tick: float, peak: float) -> float:
        return self.curve.at(min(tick, self.length), peak)

    def phases(self, since: float = 0) -> Iterator[Phase]:
        yield from shifted_phases(self.curve, 0, since, self.length)
        yield from _since(since, Phase(self.length, "hold"))


class WarmedUp(Curve):
    """A rise to the body's value. A body that `waits` starts its clock when the rise ends."""

    def __init__(self, rise: Ramp, body: Curve, *, waits: bool = True, to_peak: bool = False) -> None:
        self.rise = rise
        self.body = body
        self.delay = rise.length if waits else 0
        self.target = Hold(PEAK) if to_peak or (waits and body.length == 0) else body
        self.warmup = max(rise.length, self.delay + body.warmup)
        self.length = None if body.length is None else max(rise.length, self.delay + body.length)
        self.in_peak = max(rise.in_peak, body.in_peak)

    def at(self, tick: float, peak: float) -> float:
        if tick >= self.rise.length:
            return self.body.at(tick - self.delay, peak)
        return self.rise.at(tick, self.target.at(0 if self.delay else tick, peak))

    def phases(self, since: float = 0) -> Iterator[Phase]:
        end = self.rise.length
        yield from _since(since, Phase(0, "warmup"))
        if not self.delay and since <= end:
            under_way = [phase.name for phase in takewhile(lambda p: p.start <= end, self.body.phases())]
            yield Phase(end, under_way[-1])
            since = math.nextafter(end, math.inf)
        yield from shifted_phases(self.body, self.delay, since)


class Scaled(Curve):
    """`floor + (curve - floor) * factors`, where the factors are curves taken at a peak of 1."""

    def __init__(self, curve: Curve, factors: Sequence[Curve], floor: Level | None = None) -> None:
        self.curve = curve
        self.factors = factors
        self.floor = floor or Level(0.0)
        lengths = [part.length for part in (curve, *factors)]
        self.length = None if None in lengths else max(length or 0 for length in lengths)
        self.warmup = max(part.warmup for part in (curve, *factors))
        self.in_peak = curve.in_peak

    def at(self, tick: float, peak: float) -> float:
        floor = self.floor.of(peak)
        height = self.curve.at(tick, peak) - floor
        for factor in self.factors:
            height *= factor.at(tick, 1.0)
        return floor + height

    def phases(self, since: float = 0) -> Iterator[Phase]:
        parts = (part.phases(since) for part in (self.curve, *self.factors))
        pending: Phase | None = None
        for phase in heapq.merge(*parts, key=lambda phase: phase.start):
            if phase.name == "hold" and phase.start != self.length:  # Another part is still moving.
                continue
            if pending is None or phase.start != pending.start:
                yield from [pending] if pending else []
                pending = phase
            elif phase.name not in pending.name:
                pending = Phase(phase.start, f"{pending.name} x {phase.name}")
        yield from [pending] if pending else []


class Factor(Curve):
    """For `Scaled`: a function of the tick that adds no phase, and no length beyond the one given."""

    def __init__(self, factor: Callable[[float], float] | float, length: float | None = 0) -> None:
        self.factor = factor
        self.length = length

    def at(self, tick: float, peak: float) -> float:
        return self.factor(tick) if callable(self.factor) else self.factor

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return iter(())
