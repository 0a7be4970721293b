"""Curves that take a level or a start from elsewhere: a floor, the end of the curve before, a restart."""

from collections.abc import Iterator, Sequence
from typing import Any

from lightning_lr.schedules.curves import Curve, InPeak, Level, Phase, Segments, shifted_phases


class Floored(Curve):
    """A floor does not lift a group whose peak lies below it."""

    def __init__(self, curve: Curve, floor: Level) -> None:
        self.curve = curve
        self.floor = floor
        self.in_peak = InPeak.OTHER if floor.value else InPeak.PROPORTIONAL

    def at(self, tick: float, peak: float) -> float:
        return max(self.curve.at(tick, peak), min(self.floor.of(peak), peak))

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return self.curve.phases(since)


def floored(curve: Curve, floor: Level) -> Curve:
    return curve if floor == Level(0.0) else Floored(curve, floor)


class ContinuousSegments(Segments):
    """Each curve starts where the last ended: by a peak of its own or, if it has a warmup, by rising from there."""

    def __init__(self, parts: Sequence[tuple[float, Curve]]) -> None:
        super().__init__(parts)
        self.in_peak = InPeak.OTHER if self.in_peak else InPeak.PROPORTIONAL
        self._entry_values: dict[float, list[float]] = {}

    def at(self, tick: float, peak: float) -> float:
        index = self._index(tick)
        entries = self._entry_values.setdefault(peak, [self.curves[0].at(0, peak)])
        for done in range(len(entries) - 1, index):
            entries.append(self._part_at(done, self.starts[done + 1] - self.starts[done], peak, entries[done]))
        return self._part_at(index, tick - self.starts[index], peak, entries[index])

    def _part_at(self, index: int, tick: float, peak: float, entry: float) -> float:
        curve = self.curves[index]
        if index == 0:
            return curve.at(tick, peak)
        if curve.warmup:
            first = curve.at(0, peak)
            top = curve.at(curve.warmup, peak)
            value = curve.at(tick, peak)
            rising = tick < curve.warmup and top != first
            return max(entry + (top - entry) * (value - first) / (top - first), 0.0) if rising else value
        offset = curve.at(0, 0.0)
        slope = curve.at(0, 1.0) - offset
        if slope > 0:
            return curve.at(tick, max(entry - offset, 0.0) / slope)
        return curve.at(tick, peak) + entry  # It starts from 0, so no peak would lift its start.


class ByPeak(Curve):
    """One curve for most groups, and one of their own for those with certain peaks."""

    in_peak = InPeak.OTHER

    def __init__(self, usual: Curve, own: dict[float, Curve]) -> None:
        self.usual = usual
        self.own = own
        self.warmup = usual.warmup
        self.length = usual.length

    def at(self, tick: float, peak: float) -> float:
        return self.own.get(peak, self.usual).at(tick, peak)

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return self.usual.phases(since)


class Delayed(Curve):
    """A curve that starts later, as when a schedule is started again within a run."""

    def __init__(self, curve: Curve, start: float) -> None:
        self.curve = curve
        self.start = start
        self.in_peak = curve.in_peak
        self.sets_other_keys = curve.sets_other_keys
        self.warmup = curve.warmup and start + curve.warmup
        self.length = None if curve.length is None else start + curve.length

    def at(self, tick: float, peak: float) -> float:
        return self.curve.at(max(tick - self.start, 0), peak)

    def values(self, tick: float, peaks: Sequence[float], scale: float = 1.0) -> list[float]:
        return self.curve.values(max(tick - self.start, 0), peaks, scale)

    def other_keys(self, tick: float) -> list[dict[str, Any]]:
        return self.curve.other_keys(max(tick - self.start, 0))

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return shifted_phases(self.curve, self.start, since)
