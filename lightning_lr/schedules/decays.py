"""Schedules that hold the peak or fall from it once. `x` is the share of the decay gone by."""

from collections.abc import Callable
from functools import partial

from lightning_lr.schedules import checks, functions
from lightning_lr.schedules.base import Decay, Schedule, check_geometric, users_curve
from lightning_lr.schedules.choices import DecayShape, WarmupShape
from lightning_lr.schedules.curves import (
    PEAK,
    Curve,
    Hold,
    Ramp,
    Segments,
    polynomial,
    ramp,
)
from lightning_lr.schedules.lengths import WHOLE_RUN, Length, exceeds, normalize
from lightning_lr.schedules.span import Span


class Constant(Schedule):
    """Holds the peak, after any warmup.

    Formula: `1`. Over a linear warmup of `W` steps, step `t` uses `t / W`.

    Paper: Goyal et al., "Accurate, Large Minibatch SGD", arXiv:1706.02677, for the warmup.

    Args:
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Constant
        >>> Constant(warmup=2).values(4)
        [0.0, 0.5, 1.0, 1.0]
    """

    def _body(self, span: Span, warmup: float) -> Curve:
        return Hold(PEAK)


class Linear(Decay):
    """Falls in a straight line from the peak to the end value.

    Formula: `1 - x`, where `x` is the share of the time after the warmup that has passed.

    Paper: Defazio et al., "Optimal Linear Decay Learning Rate Schedules and Further Refinements", arXiv:2310.07831.

    Args:
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.
        end_factor: Where it ends, as a share of the peak.
        end_value: Where it ends, as an absolute value.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Linear
        >>> Linear().values(4)
        [1.0, 0.75, 0.5, 0.25]
    """

    def _body(self, span: Span, warmup: float) -> Curve:
        return ramp(PEAK, span.level(self._end), span.require_available(), "linear")


class Cosine(Decay):
    """Falls along half a cosine from the peak to the end value.

    Formula: `(1 + cos(pi * x)) / 2`, where `x` is the share of the time after the warmup that has passed.

    Paper: Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", arXiv:1608.03983.

    Args:
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.
        end_factor: Where it ends, as a share of the peak.
        end_value: Where it ends, as an absolute value.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Cosine
        >>> [round(value, 2) for value in Cosine(warmup=1).values(5)]
        [0.0, 1.0, 0.85, 0.5, 0.15]
    """

    def _body(self, span: Span, warmup: float) -> Curve:
        return ramp(PEAK, span.level(self._end), span.require_available(), "cosine")


class Polynomial(Decay):
    """Falls along a power curve from the peak to the end value.

    Formula: `(1 - x) ** power`, where `x` is the share of the time after the warmup that has passed.

    Paper: Chen et al., "DeepLab", arXiv:1606.00915, where it is called "poly".

    Args:
        power: 1 is a straight line; more falls sooner.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.
        end_factor: Where it ends, as a share of the peak.
        end_value: Where it ends, as an absolute value.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Polynomial
        >>> Polynomial(2).values(4)
        [1.0, 0.5625, 0.25, 0.0625]
    """

    def __init__(
        self,
        power: float = 1.0,
        *,
        length: Length = WHOLE_RUN,
        end_factor: float = 0.0,
        end_value: float | None = None,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
    ) -> None:
        super().__init__(
            length=length,
            end_factor=end_factor,
            end_value=end_value,
            warmup=warmup,
            warmup_shape=warmup_shape,
            start_factor=start_factor,
            start_value=start_value,
        )
        self.power = checks.number("power", power, above=0)

    def _body(self, span: Span, warmup: float) -> Curve:
        return Ramp(
            PEAK, span.level(self._end), span.require_available(), partial(polynomial, self.power), "polynomial"
        )


class WSD(Decay):
    """Warmup, a stable phase at the peak, then a decay.

    Formula: `1`, and then by default `1 - sqrt(x)`, where `x` is the share of the decay that has passed.

    Paper: Hu et al., "MiniCPM", arXiv:2404.06395. The shape is from Hägele et al., arXiv:2405.18392.

    Args:
        decay: The length of the closing decay.
        decay_shape: "1-sqrt", "linear", "cosine" or "exponential".
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.
        end_factor: Where it ends, as a share of the peak.
        end_value: Where it ends, as an absolute value.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import WSD
        >>> WSD(decay=2, decay_shape="linear", warmup=1).values(5)
        [0.0, 1.0, 1.0, 1.0, 0.5]
    """

    def __init__(
        self,
        decay: Length = "20%",
        decay_shape: DecayShape = "1-sqrt",
        *,
        length: Length = WHOLE_RUN,
        end_factor: float = 0.0,
        end_value: float | None = None,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
    ) -> None:
        super().__init__(
            length=length,
            end_factor=end_factor,
            end_value=end_value,
            warmup=warmup,
            warmup_shape=warmup_shape,
            start_factor=start_factor,
            start_value=start_value,
        )
        self.decay = normalize("decay", decay)
        self.decay_shape = checks.choice("decay_shape", decay_shape, DecayShape)
        check_geometric("decay_shape", self.decay_shape, "end", self._end)
        if self.length and exceeds(self.decay, self.length):
            raise ValueError(f"decay={self.decay!r} is longer than length={self.length!r}: shorten the decay.")

    def _body(self, span: Span, warmup: float) -> Curve:
        available = span.require_available()
        wanted = span.near_end().ticks(self.decay)
        if wanted > available:
            span.findings.warnings.append(
                f"decay={self.decay!r} does not fit after the warmup, and is cut to {available:g} "
                f"{span.run.interval}s. Shorten the decay or the warmup."
            )
        decay = ramp(PEAK, span.level(self._end), min(wanted, available), self.decay_shape, f"{self.decay_shape} decay")
        return Segments([(0, Hold(PEAK, "stable")), (available - decay.length, decay)])


class Function(Schedule):
    """Your own function of the step.

    Formula: `function(t, total)` or `function(t)`. Both arguments count from the end of the warmup.

    Args:
        function: Takes the step and the total, or just the step, and returns a share of the peak.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Function
        >>> Function(lambda step, total: 1 - step / total).values(2)
        [1.0, 0.5]
    """

    def __init__(
        self,
        function: Callable[..., float],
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
        if not isinstance(function, str) and not callable(function):
            raise TypeError(f"function={checks.brief(function)} cannot be called: give f(step, total).")
        self.function = functions.remember(function)

    def _body(self, span: Span, warmup: float) -> Curve:
        return users_curve(functions.with_total(self.function), span, "function")
