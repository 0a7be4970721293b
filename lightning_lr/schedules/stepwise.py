"""Schedules that change at set points."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule, factor_or_value, level
from lightning_lr.schedules.bounds import floored
from lightning_lr.schedules.choices import PiecewiseShape, WarmupShape
from lightning_lr.schedules.curves import SHAPES, Curve, Formula, Hold, Level, Ramp, Segments
from lightning_lr.schedules.lengths import Length, check_ascending, normalize
from lightning_lr.schedules.periods import Period, period_of
from lightning_lr.schedules.span import Span


class Step(Schedule):
    """Drops by the same factor at regular intervals.

    Formula: `gamma ** floor(t / every)`, where `t` counts steps from the end of the warmup.

    Paper: Ge et al., "The Step Decay Schedule", arXiv:1904.12838.

    Args:
        gamma: The factor of each stair.
        every: The length of each stair. It must be given.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.
        min_factor: It falls no lower than this share of the peak.
        min_value: It falls no lower than this absolute value.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Step
        >>> Step(0.5, every=2).values(5)
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    def __init__(
        self,
        gamma: float = 0.1,
        every: Length | None = None,
        *,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
        length: Length | None = None,
        min_factor: float = 0.0,
        min_value: float | None = None,
    ) -> None:
        super().__init__(
            warmup=warmup, warmup_shape=warmup_shape, start_factor=start_factor, start_value=start_value, length=length
        )
        self.min_factor, self.min_value = factor_or_value("min", min_factor, min_value)
        self.gamma = checks.number("gamma", gamma, above=0)
        self.every = normalize("every", every, positive=True)

    def _body(self, span: Span, warmup: float) -> Curve:
        every = period_of(span, self.every)
        span.warn_if_beyond_end(f"The first stair (every={self.every!r})", every.ticks(every.size) + 1)
        return floored(Formula(partial(self._stair, every), "stairs"), level(self.min_factor, self.min_value))

    def _stair(self, every: Period, tick: float) -> float:
        return math.pow(self.gamma, math.floor(every.count(tick)))


class MultiStep(Schedule):
    """Drops by a factor at each milestone.

    Formula: `gamma ** n`, where `n` is the number of milestones reached.

    Paper: He et al., "Deep Residual Learning for Image Recognition", arXiv:1512.03385, is one use.

    Args:
        milestones: In ascending order, counted from step 0. One given twice applies twice.
        gamma: The factor at each milestone.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import MultiStep
        >>> MultiStep([1, 3], gamma=0.5).values(4)
        [1.0, 0.5, 0.5, 0.25]
    """

    _counts_from_zero = True

    def __init__(
        self,
        milestones: Sequence[Length],
        gamma: float = 0.1,
        *,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
        length: Length | None = None,
    ) -> None:
        super().__init__(
            warmup=warmup, warmup_shape=warmup_shape, start_factor=start_factor, start_value=start_value, length=length
        )
        normalized = [normalize("milestones", m) for m in checks.items("milestones", milestones, '["50%", "75%"]')]
        check_ascending("milestones", normalized)
        self.milestones = tuple(normalized)
        self.gamma = checks.number("gamma", gamma, above=0)
        if math.log10(self.gamma) * len(normalized) > 100:
            raise ValueError(f"gamma={self.gamma} at every milestone makes the rate overflow: lower it.")

    def _body(self, span: Span, warmup: float) -> Curve:
        ticks = _ticks("milestones", self.milestones, span)
        for milestone, tick in zip(self.milestones, ticks, strict=True):
            span.warn_if_beyond_end(f"The milestone {milestone!r}", tick + 1)
        return Segments([(tick, Hold(Level(self.gamma**passed))) for passed, tick in enumerate([0, *ticks])])


class Piecewise(Schedule):
    """Passes through the points that you give. Without a point at 0 it starts from the peak.

    Formula: by default `a + (b - a) * x` between two points with the values `a` and `b`, where `x` is the share of
    the way from one to the other.

    Args:
        points: Shares of the peak by position, in ascending order and counted from step 0.
        shape: Between points: "linear", "cosine", or "constant" to hold each value until the next.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Piecewise
        >>> Piecewise({0: 0.0, 2: 1.0, "100%": 0.5}).values(4)
        [0.0, 0.5, 1.0, 0.75]
    """

    _counts_from_zero = True

    def __init__(
        self,
        points: dict[Any, float],
        shape: PiecewiseShape = "linear",
        *,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
        length: Length | None = None,
    ) -> None:
        super().__init__(
            warmup=warmup, warmup_shape=warmup_shape, start_factor=start_factor, start_value=start_value, length=length
        )
        if not isinstance(points, Mapping) or not points:
            raise ValueError(f'points={checks.brief(points)} is not valid: give a dict such as {{"50%": 0.1}}.')
        checks.check_size("points", len(points))
        normalized = {normalize("points", key): checks.number(f"points[{key!r}]", points[key]) for key in points}
        if len(normalized) < len(points):
            raise ValueError(f"points={checks.brief(points)} names one position twice: keep one of them.")
        check_ascending("points", list(normalized))
        self.points = _Points(normalized)
        self.shape = checks.choice("shape", shape, PiecewiseShape)

    @property
    def _ends_by_itself(self) -> bool:
        return True

    def _body(self, span: Span, warmup: float) -> Curve:
        ticks = _ticks("points", list(self.points), span)
        span.warn_if_beyond_end(f"The point {list(self.points)[-1]!r}", ticks[-1])
        points = [(0, 1.0), *zip(ticks, self.points.values(), strict=True)]
        shape = SHAPES[self.shape]
        return Segments(
            [
                (start, Ramp(Level(first), Level(last), end - start, shape, self.shape))
                for (start, first), (end, last) in pairwise(points)
            ]
        )


class _Points(Mapping[int | str, float]):
    """A read-only dict. It is pickled as a plain one."""

    def __init__(self, points: dict[int | str, float]) -> None:
        self._points = points

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._points,)

    def __getitem__(self, position: int | str) -> float:
        return self._points[position]

    def __iter__(self) -> Iterator[int | str]:
        return iter(self._points)

    def __len__(self) -> int:
        return len(self._points)


def _ticks(name: str, positions: Sequence[Length], span: Span) -> list[float]:
    ticks = [span.ticks(position) for position in positions]
    if ticks != sorted(ticks):
        raise ValueError(
            f"The {name} {checks.brief(list(positions))} fall at {checks.brief(ticks)} in this run, "
            "which is not sorted. Put them in order, or give them all in one unit."
        )
    return ticks
