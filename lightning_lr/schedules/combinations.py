"""Schedules made of other schedules."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import accumulate
from statistics import NormalDist
from typing import Any

from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Product, Schedule, as_schedule, as_schedules, needs
from lightning_lr.schedules.bounds import ContinuousSegments
from lightning_lr.schedules.choices import WarmupShape
from lightning_lr.schedules.curves import Curve, Factor, Scaled, Segments
from lightning_lr.schedules.cycles import Cycles, LowerPeak
from lightning_lr.schedules.lengths import Length, exceeds, normalize
from lightning_lr.schedules.periods import Period, UnevenPeriod, period_of
from lightning_lr.schedules.span import Findings, Span

__all__ = ["Chain", "Noisy", "Product", "Repeat"]  # Pickles of a Product name this module.

_NORMAL = NormalDist()


class Chain(Schedule):
    """Runs schedules one after another, all relative to the same peak.

    Formula: `part(t - start)`, where `start` is the step at which the current part began.

    Args:
        schedules: The parts. One may leave its length open, and takes the rest.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.
        continuous: Each part starts from the value at which the one before ended, instead of from the peak.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Chain, Constant, Linear
        >>> Chain([Constant(warmup=2, length=3), Linear()]).values(5)
        [0.0, 0.5, 1.0, 1.0, 0.5]
    """

    def __init__(
        self,
        schedules: Sequence[Schedule],
        *,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
        length: Length | None = None,
        continuous: bool = False,
    ) -> None:
        super().__init__(
            warmup=warmup, warmup_shape=warmup_shape, start_factor=start_factor, start_value=start_value, length=length
        )
        self.continuous = checks.flag("continuous", continuous)
        self.schedules = as_schedules(schedules)
        unbounded = [repr(part) for part in self.schedules if part._is_open]
        if len(unbounded) > 1:
            raise ValueError(
                f"Only one part of a Chain may leave its length open, but {unbounded[0]} and {unbounded[1]} "
                "both do. Give all but one a length=."
            )

    @property
    def _ends_by_itself(self) -> bool:
        return not any(part._is_open for part in self.schedules)

    def _body(self, span: Span, warmup: float) -> Curve:
        curves: list[Curve] = []
        lengths: list[float] = []
        used: float = 0
        for index, part in enumerate(self.schedules):
            rest = span.after(used)
            if part._is_open and (later := self.schedules[index + 1 :]):
                closing = [last._curve(replace(rest.near_end(), available=None)) for last in later]
                available = max(rest.require_available() - sum(curve.length or 0 for curve in closing), 0)
                curves += [part._curve(replace(rest, available=available)), *closing]
                lengths += [available, *(curve.length or 0 for curve in closing)]
                break
            curves.append(part._curve(rest))
            lengths.append(curves[-1].length or 0)
            used += lengths[-1]
        # Each percentage may have been rounded up by half a tick.
        span.warn_if_beyond_end("The end of the Chain", sum(lengths) - len(lengths) // 2)
        return (ContinuousSegments if self.continuous else Segments)(
            list(zip(accumulate([0, *lengths[:-1]]), curves, strict=True))
        )


class Repeat(Schedule):
    """Runs a schedule again and again. Each cycle is a whole run to it, with its own warmup and percentages.

    Formula: `peak_decay ** i * schedule(t - start)` in cycle `i`, which begins at step `start` and lasts `period *
    period_growth ** i`.

    Paper: Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", arXiv:1608.03983.

    Args:
        schedule: What to repeat.
        period: The length of the first cycle. By default the schedule's own, or else a share of the run.
        period_growth: Each cycle is this many times as long as the one before.
        peak_decay: Each cycle's peak is this share of the one before.
        cycles: How many there are before the end value is held. By default there is no limit.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Linear, Repeat
        >>> Repeat(Linear(warmup=1), period=3).values(6)
        [0.0, 1.0, 0.5, 0.0, 1.0, 0.5]
    """

    def __init__(
        self,
        schedule: Schedule,
        period: Length | None = None,
        period_growth: float = 1.0,
        peak_decay: float = 1.0,
        cycles: int | None = None,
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
        self.schedule = as_schedule(schedule)
        self.period = None if period is None else normalize("period", period, positive=True)
        self.period_growth = checks.number("period_growth", period_growth, above=0, at_most=1000)
        self.peak_decay = checks.number("peak_decay", peak_decay, above=0, at_most=1)
        self.cycles = None if cycles is None else checks.whole_number("cycles", cycles, at_least=1)
        if self._shares_the_run and self.cycles is None:
            raise ValueError("A cycle needs a length: give period=, or cycles= to divide the run.")
        if self.period is None and self.schedule.length == 0:
            raise ValueError(f"{self.schedule!r} is empty, so it cannot be repeated: give it a length above 0.")

    @property
    def _shares_the_run(self) -> bool:
        return self.period is None and self.schedule._is_open

    @property
    def _ends_by_itself(self) -> bool:
        return self.cycles is not None and not self._shares_the_run

    def _body(self, span: Span, warmup: float) -> Curve:
        span = replace(span, warmup=None, step_warmups=None)
        inner = self.schedule
        fixed = None
        if self.period is not None:
            period = period_of(span, self.period)
        elif self._shares_the_run:
            growth = self.period_growth
            cycles = self.cycles or 1
            share = 1 / cycles if growth == 1 else (growth - 1) / math.expm1(min(cycles * math.log(growth), 700))
            period = Period(max(span.require_available() * share, 1))
        elif inner.length is not None:
            period = period_of(span, inner.length)
            inner = _without_length(inner)
        else:
            fixed = inner._curve(replace(span, available=None))
            period = Period(max(fixed.length or 0, 1))
            if len(span.run.epoch_sizes) > 1 and needs(inner, replace(span.run, epoch_sizes=())):
                period = UnevenPeriod(UnevenPeriod(Fraction(1), span).amount(float(period.size)), span)
                fixed = None
        return Cycles(partial(self._cycle, inner, fixed, span), period, self.period_growth, self.cycles)

    def _cycle(self, inner: Schedule, fixed: Curve | None, span: Span, index: int, start: float, ticks: float) -> Curve:
        findings = Findings() if index else span.findings  # Later cycles would only repeat those of the first.
        own = replace(span, start=span.start + start, percent_base=ticks, available=ticks, findings=findings)
        curve = fixed or inner._curve(own)
        return curve if self.peak_decay == 1 else LowerPeak(curve, self.peak_decay**index)


def _without_length(schedule: Schedule) -> Schedule:
    """The schedule without its `length`, so that it grows with a growing cycle."""
    if "length" not in schedule._arguments:
        return schedule
    arguments: dict[str, Any] = schedule._arguments | {"length": "100%"}
    return type(schedule)(**arguments)


class Noisy(Schedule):
    """Multiplies a schedule by random noise.

    Formula: `schedule(t) * (1 + z)`, where `z` is bounded normal noise that depends only on the seed and the step.

    Args:
        schedule: What to add noise to. Once that has ended, so has the noise.
        std: The standard deviation of `z` before it is bounded.
        bound: `z` stays within plus and minus this, which is at most 1.
        seed: Different seeds give unrelated noise.
        since: Where the noise starts.
        until: Where the noise stops.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Constant, Noisy
        >>> all(0.9 <= value <= 1.1 for value in Noisy(Constant(), bound=0.1).values(100))
        True
    """

    def __init__(
        self,
        schedule: Schedule,
        std: float = 0.1,
        bound: float = 0.5,
        seed: int = 0,
        since: Length = 0,
        until: Length | None = None,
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
        self.schedule = as_schedule(schedule)
        self.std = checks.number("std", std)
        self.bound = checks.number("bound", bound, above=0, at_most=1)
        self.seed = checks.whole_number("seed", seed)
        self.since = normalize("since", since)
        self.until = None if until is None else normalize("until", until)
        if self.until is not None and exceeds(self.since, self.until):
            raise ValueError(f"since={self.since!r} lies after until={self.until!r}: swap them.")

    @property
    def _ends_by_itself(self) -> bool:
        return not self.schedule._is_open

    def _body(self, span: Span, warmup: float) -> Curve:
        curve = self.schedule._curve(span)
        ends = [curve.length, None if self.until is None else span.ticks(self.until)]
        until = min((end for end in ends if end is not None), default=math.inf)
        return Scaled(curve, [Factor(partial(self._noise, span.ticks(self.since), until))])

    def _noise(self, since: float, until: float, tick: float) -> float:
        if self.std == 0 or not since <= tick < until:
            return 1.0
        digest = hashlib.blake2b(f"{self.seed}/{int(tick)}".encode(), digest_size=6).digest()
        uniform = (int.from_bytes(digest, "big") + 0.5) / 2**48
        # Inverting the distribution between the bounds takes one draw, however narrow they are.
        tail = _NORMAL.cdf(-self.bound / self.std)
        return max(1 + self.std * _NORMAL.inv_cdf(tail + uniform * (1 - 2 * tail)), 1 - self.bound)
