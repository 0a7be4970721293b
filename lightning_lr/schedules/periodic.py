"""Schedules that rise again."""

from dataclasses import replace
from functools import partial

from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Decay, Schedule, factor_or_value, level
from lightning_lr.schedules.choices import OneCycleShape, WarmupShape
from lightning_lr.schedules.combinations import Repeat
from lightning_lr.schedules.curves import PEAK, Curve, Factor, Level, Scaled, Segments, ramp
from lightning_lr.schedules.cycles import Cycles
from lightning_lr.schedules.decays import Cosine
from lightning_lr.schedules.endless import geometric
from lightning_lr.schedules.lengths import WHOLE_RUN, Length, normalize
from lightning_lr.schedules.periods import Period, UnevenPeriod, period_of
from lightning_lr.schedules.span import Findings, Span

_BASE_FACTOR = 0.04  # As torch's OneCycleLR: 1 / div_factor, and that over final_div_factor.
_END_FACTOR = 4e-6


class CosineRestarts(Schedule):
    """Cosine decays that restart from the peak, after one warmup.

    Formula: `peak_decay ** i * (1 + cos(pi * x)) / 2` in cycle `i`, where `x` is the share of that cycle that has
    passed. The cycle lasts `period * period_growth ** i`.

    Paper: Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", arXiv:1608.03983.

    Args:
        period: The length of the first cycle. Without it, the cycles share the run.
        period_growth: Each cycle is this many times as long as the one before.
        peak_decay: Each cycle's peak is this share of the one before.
        cycles: How many there are before the end value is held. By default there is no limit.
        end_factor: Where each cycle ends, as a share of its peak.
        end_value: Where each cycle ends, as an absolute value.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import CosineRestarts
        >>> [round(value, 2) for value in CosineRestarts(2, peak_decay=0.5).values(4)]
        [1.0, 0.5, 0.5, 0.25]
    """

    def __init__(
        self,
        period: Length | None = None,
        period_growth: float = 1.0,
        peak_decay: float = 1.0,
        cycles: int | None = None,
        *,
        end_factor: float = 0.0,
        end_value: float | None = None,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
        length: Length | None = None,
    ) -> None:
        super().__init__(
            warmup=warmup, warmup_shape=warmup_shape, start_factor=start_factor, start_value=start_value, length=length
        )
        cosine = Cosine(end_factor=end_factor, end_value=end_value)
        self._repeat = repeat = Repeat(cosine, period, period_growth, peak_decay, cycles)
        self.end_factor = cosine.end_factor
        self.end_value = cosine.end_value
        self.period = repeat.period
        self.period_growth = repeat.period_growth
        self.peak_decay = repeat.peak_decay
        self.cycles = repeat.cycles

    @property
    def _ends_by_itself(self) -> bool:
        return self._repeat._ends_by_itself

    def _body(self, span: Span, warmup: float) -> Curve:
        return self._repeat._body(span, warmup)


class OneCycle(Decay):
    """One rise and one fall, as torch's `OneCycleLR`.

    Formula: `a + (b - a) * (1 - cos(pi * x)) / 2` in each phase from a value `a` to `b`, where `x` is 0 at its
    start and 1 at its last update.

    Paper: Smith and Topin, "Super-Convergence", arXiv:1708.07120.

    Args:
        rise: The length of the rise from the base to the peak. A percentage is one of the cycle.
        shape: "cosine" or "linear".
        three_phase: Return to the base as fast as it rose, then fall to the end.
        base_factor: Where the rise starts, as a share of the peak.
        end_factor: Where it ends, as a share of the peak.
        end_value: Where it ends, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import OneCycle
        >>> OneCycle(3, base_factor=0.5, end_factor=0.0, shape="linear").values(5)
        [0.5, 0.75, 1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        rise: Length = "30%",
        *,
        shape: OneCycleShape = "cosine",
        three_phase: bool = False,
        base_factor: float = _BASE_FACTOR,
        end_factor: float = _END_FACTOR,
        end_value: float | None = None,
        length: Length = WHOLE_RUN,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
    ) -> None:
        super().__init__(
            length=length, warmup=warmup, warmup_shape=warmup_shape, start_factor=start_factor, start_value=start_value
        )
        self.rise = normalize("rise", rise, positive=True)
        self.shape = checks.choice("shape", shape, OneCycleShape)
        self.three_phase = checks.flag("three_phase", three_phase)
        self.base_factor = checks.number("base_factor", base_factor)
        self.end_factor, self.end_value = factor_or_value("end", end_factor, end_value, _END_FACTOR)

    def _body(self, span: Span, warmup: float) -> Curve:
        base = Level(self.base_factor)
        rise = max(float(replace(span, percent_base=span.available).exact_ticks(self.rise) - 1), 0)
        parts: list[tuple[float, Curve]] = [(0, ramp(base, PEAK, rise, self.shape, "rise"))]
        if self.three_phase:
            parts.append((rise, ramp(PEAK, base, rise, self.shape, "return")))
        start = rise * len(parts)
        last = span.require_available() - 1
        span.warn_if_beyond_end(f"The fall after rise={self.rise!r}", start + 1)
        fall = ramp(base if self.three_phase else PEAK, span.level(self._end), last - start, self.shape, "fall")
        curve = Segments([*parts, (start, fall)])
        curve.length = max(span.require_available(), start)
        return curve


class Cyclic(Schedule):
    """Triangles between a base and the peak, as torch's `CyclicLR`.

    Formula: `base + (1 - base) * h * peak_decay ** i * gamma ** t` in cycle `i`, where `h` rises from 0 to 1 and
    falls back, and `t` counts steps from the end of the warmup.

    Paper: Smith, "Cyclical Learning Rates for Training Neural Networks", arXiv:1506.01186.

    Args:
        rise: The length of each rise.
        fall: The length of each fall. By default that of the rise.
        base_factor: The base, as a share of the peak.
        base_value: The base, as an absolute value.
        peak_decay: Each triangle's height is this share of the one before.
        gamma: The height also shrinks by this factor at every step.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Cyclic
        >>> Cyclic(2, base_factor=0.5).values(5)
        [0.5, 0.75, 1.0, 0.75, 0.5]
    """

    def __init__(
        self,
        rise: Length,
        fall: Length | None = None,
        *,
        base_factor: float = 0.0,
        base_value: float | None = None,
        peak_decay: float = 1.0,
        gamma: float = 1.0,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
        length: Length | None = None,
    ) -> None:
        super().__init__(
            warmup=warmup, warmup_shape=warmup_shape, start_factor=start_factor, start_value=start_value, length=length
        )
        self.rise = normalize("rise", rise, positive=True)
        self.fall = None if fall is None else normalize("fall", fall)
        self.base_factor, self.base_value = factor_or_value("base", base_factor, base_value)
        self.peak_decay = checks.number("peak_decay", peak_decay, above=0, at_most=1)
        self.gamma = checks.number("gamma", gamma, above=0, at_most=1)

    def _body(self, span: Span, warmup: float) -> Curve:
        base = span.level(level(self.base_factor, self.base_value))
        period = period_of(span, self.rise, self.rise if self.fall is None else self.fall)
        if self.fall is None and not isinstance(period, UnevenPeriod):
            period = Period(2 * max(span.ticks(self.rise), 1))
        cycles = Cycles(partial(self._triangle, base, span, isinstance(period, UnevenPeriod)), period)
        return Scaled(cycles, [Factor(partial(geometric, self.gamma, Period(1)))], base)

    def _triangle(self, base: Level, span: Span, uneven: bool, index: int, start: float, ticks: float) -> Curve:
        rise = (
            float(span.after(start).exact_ticks(self.rise))
            if uneven
            else max(replace(span, findings=Findings()).ticks(self.rise), 1)
        )
        up = ramp(base, PEAK, rise, "linear", "rise")
        down = ramp(PEAK, base, ticks - rise, "linear", "fall")
        return Scaled(Segments([(0, up), (rise, down)]), [Factor(self.peak_decay**index)], base)
