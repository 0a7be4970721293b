"""Schedules that fall with no end, and so need no length."""

import math
from functools import partial

from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule, factor_or_value, level
from lightning_lr.schedules.bounds import floored
from lightning_lr.schedules.choices import WarmupShape
from lightning_lr.schedules.curves import (
    Curve,
    Formula,
)
from lightning_lr.schedules.lengths import Length, normalize
from lightning_lr.schedules.periods import Period, period_of
from lightning_lr.schedules.span import Span


class Exponential(Schedule):
    """Falls smoothly by the same ratio in every period.

    Formula: `gamma ** (t / every)`, where `t` counts steps from the end of the warmup.

    Paper: Szegedy et al., "Rethinking the Inception Architecture for Computer Vision", arXiv:1512.00567, is one
    use.

    Args:
        gamma: The factor that applies over each period.
        every: The length of that period.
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
        >>> from lightning_lr import Exponential
        >>> Exponential(0.25, every=2).values(4)
        [1.0, 0.5, 0.25, 0.125]
    """

    def __init__(
        self,
        gamma: float,
        every: Length = 1,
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
        curve = Formula(partial(geometric, self.gamma, period_of(span, self.every)), "exponential")
        return floored(curve, level(self.min_factor, self.min_value))


def geometric(gamma: float, every: Period, tick: float) -> float:
    return math.pow(gamma, every.count(tick))


class InversePower(Schedule):
    """Falls ever more slowly, and needs no known length.

    Formula: `(1 + t / timescale) ** -power`, where `t` counts steps from the end of the warmup.

    Paper: Robbins and Monro, "A Stochastic Approximation Method", 1951.

    Args:
        power: 1 is inverse time; 0.5 is the inverse square root.
        timescale: By default the warmup's length, and 1 where there is no warmup.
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
        >>> from lightning_lr import InversePower
        >>> InversePower(1, timescale=1).values(2)
        [1.0, 0.5]
    """

    def __init__(
        self,
        power: float,
        timescale: Length | None = None,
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
        self.power = checks.number("power", power, above=0)
        self.timescale = None if timescale is None else normalize("timescale", timescale, positive=True)

    def _body(self, span: Span, warmup: float) -> Curve:
        timescale = Period(max(warmup, 1)) if self.timescale is None else period_of(span, self.timescale)
        return floored(Formula(partial(self._fall, timescale), "inverse power"), level(self.min_factor, self.min_value))

    def _fall(self, timescale: Period, tick: float) -> float:
        return math.pow(1 + timescale.count(tick), -self.power)


class InverseSqrt(Schedule):
    """`InversePower` with a power of 0.5: the Noam schedule.

    Formula: `(1 + t / timescale) ** -0.5`, where `t` counts steps from the end of the warmup. With a warmup of `W`
    steps that is `sqrt(W / step)`.

    Paper: Vaswani et al., "Attention Is All You Need", arXiv:1706.03762.

    Args:
        timescale: By default the warmup's length, and 1 where there is no warmup.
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
        >>> from lightning_lr import InverseSqrt
        >>> InverseSqrt(warmup=1).values(5)[-1]
        0.5
    """

    def __init__(
        self,
        timescale: Length | None = None,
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
        self._general = InversePower(0.5, timescale, min_factor=min_factor, min_value=min_value)
        self.timescale = self._general.timescale

    def _body(self, span: Span, warmup: float) -> Curve:
        return self._general._body(span, warmup)
