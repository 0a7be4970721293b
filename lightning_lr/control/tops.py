"""Finds the highest rates of another library's scheduler, and scales one whose rates are absolute."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any

from lightning_lr.schedules.curves import Curve, InPeak, Phase

MOST_STEPS = 200_000  # Stepping a scheduler this far takes a few seconds.
_PATIENCE = 20_000  # Steps without a new top, after which none is expected.


def find_tops(rates: Iterable[list[float]]) -> list[float] | None:
    """Return each group's highest rate, from its rates step by step. Return None if they keep rising."""
    tops: list[float] = []
    last_rise = step = 0
    for step, now in enumerate(islice(rates, MOST_STEPS)):
        if (higher := list(map(max, tops, now)) if tops else now) != tops:
            tops = higher
            last_rise = step
        has_fallen = any(tops) and all(rate <= top / 2 for rate, top in zip(now, tops, strict=True))
        if has_fallen or step - last_rise >= _PATIENCE:
            return tops
    return tops if tops and step > last_rise else None


def absolute_tops(curve: Curve, peaks: list[float], doubled: Curve) -> list[float] | None:
    """Return the highest values of a curve, if they are the same as those of the curve for doubled peaks."""
    tops = _tops_of(curve, peaks)
    others = _tops_of(doubled, [2 * peak for peak in peaks])
    return tops if tops and others and any(tops) and all(map(math.isclose, tops, others)) else None


def _tops_of(curve: Curve, peaks: list[float]) -> list[float] | None:
    return curve.tops or find_tops(until_it_fails(curve.values(tick, peaks) for tick in count()))


def until_it_fails(rates: Iterator[list[float]]) -> Iterator[list[float]]:
    """Yield the rates as far as they go. A scheduler need not work beyond the run that it was made for."""
    try:
        yield from rates
    except Exception:
        return


class Rescaled(Curve):
    """A curve with a factor for each group."""

    in_peak = InPeak.OTHER

    def __init__(self, curve: Curve, factors: list[float]) -> None:
        self._curve = curve
        self._factors = factors
        self.warmup = curve.warmup
        self.length = curve.length
        self.sets_other_keys = curve.sets_other_keys

    def values(self, tick: float, peaks: Sequence[float], scale: float = 1.0) -> list[float]:
        values = self._curve.values(tick, peaks, scale)
        return [value * factor for value, factor in zip(values, self._factors, strict=True)]

    def other_keys(self, tick: float) -> list[dict[str, Any]]:
        return self._curve.other_keys(tick)

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return self._curve.phases(since)
