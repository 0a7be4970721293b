"""Keeps a curve where it was in epochs, after the number of steps in an epoch has changed.

The curve stays laid out in the steps that were planned, which are its ticks. A real step is then some other number
of ticks.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_lr.schedules.curves import Curve, Phase

_DIGITS = 9  # So that a rounding error does not put a step just before the milestone that it stands on.


class Stretch(NamedTuple):
    planned_sizes: tuple[tuple[int, int], ...]  # The epoch sizes that the curve is laid out in.
    past: tuple[tuple[float, float], ...]  # Pairs of a step and its tick, up to the latest change of size.


class StepMap:
    """Converts between steps and ticks, in straight lines through pairs of both, and on beyond the last pair."""

    def __init__(self, pairs: Sequence[tuple[float, float]]) -> None:
        self.steps = [step for step, _ in pairs]
        self.ticks = [tick for _, tick in pairs]

    def tick_at(self, step: float) -> float:
        return _interpolate(step, self.steps, self.ticks)

    def step_at(self, tick: float) -> float:
        return _interpolate(tick, self.ticks, self.steps)


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    after = min(max(bisect.bisect_right(xs, x), 1), len(xs) - 1)
    before = after - 1
    return round(ys[before] + (x - xs[before]) * (ys[after] - ys[before]) / (xs[after] - xs[before]), _DIGITS)


class Stretched(Curve):
    """A curve over ticks, seen in real steps. Both count from the step `start`."""

    def __init__(self, curve: Curve, step_map: StepMap, start: float) -> None:
        self._curve = curve
        self._map = step_map
        self._start = start
        self._first_tick = step_map.tick_at(start)
        self.in_peak = curve.in_peak
        self.warmup = self._step(curve.warmup)
        self.length = None if curve.length is None else self._step(curve.length)

    def _tick(self, step: float) -> float:
        return self._map.tick_at(self._start + step) - self._first_tick

    def _step(self, tick: float) -> float:
        return self._map.step_at(self._first_tick + tick) - self._start

    def at(self, tick: float, peak: float) -> float:
        return self._curve.at(self._tick(tick), peak)

    def values(self, tick: float, peaks: Sequence[float], scale: float = 1.0) -> list[float]:
        return self._curve.values(self._tick(tick), peaks, scale)

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return (Phase(self._step(phase.start), phase.name) for phase in self._curve.phases(self._tick(since)))
