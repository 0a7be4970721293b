"""A length that repeats. Where epochs differ in size, one given in epochs is not always as many steps."""

from collections.abc import Callable
from fractions import Fraction

from lightning_lr.schedules.lengths import Length, parse
from lightning_lr.schedules.span import Span


class Period:
    """Always the same number of ticks. `size` is in the period's own unit."""

    def __init__(self, size: float | Fraction) -> None:
        self.size = size

    def count(self, tick: float) -> float:
        """How many periods have gone by."""
        return tick / self.size

    def ticks(self, amount: float | Fraction) -> float:
        """The tick at which that much of its own unit has gone by."""
        return float(amount)


class UnevenPeriod(Period):
    """One whose unit is not always the same number of ticks, such as epochs where the ticks are steps."""

    def __init__(self, size: Fraction, span: Span, *, in_real_steps: bool = False) -> None:
        super().__init__(size)
        run = span.run
        step_map = span.step_map
        self._to_own: Callable[[Fraction], Fraction]
        self._to_ticks: Callable[[Fraction], Fraction]
        if in_real_steps and step_map is not None:
            self._to_own = lambda tick: Fraction(step_map.step_at(float(tick)))
            self._to_ticks = lambda step: Fraction(step_map.tick_at(float(step)))
        elif run.interval == "step":
            self._to_own = run.epoch_at
            self._to_ticks = run.step_at
        else:
            self._to_own = run.step_at
            self._to_ticks = run.epoch_at
        self._start = Fraction(span.start)
        self._own_start = self._to_own(self._start)

    def amount(self, tick: float) -> Fraction:
        return self._to_own(self._start + Fraction(tick)) - self._own_start

    def count(self, tick: float) -> float:
        return float(self.amount(tick) / self.size)

    def ticks(self, amount: float | Fraction) -> float:
        return float(self._to_ticks(self._own_start + Fraction(amount)) - self._start)


def period_of(span: Span, *lengths: Length) -> Period:
    """The period that those lengths make up together."""
    other_unit = "ep" if span.run.interval == "step" else " steps"
    amounts = [amount for amount in map(parse, lengths) if amount.size]
    converted = [amount.unit == other_unit for amount in amounts]
    uneven = len(span.run.epoch_sizes) > 1 and span.run.budget is None
    size = sum((Fraction(amount.size) for amount in amounts), Fraction(0))
    if all(map(span.is_stretched, lengths)):
        return UnevenPeriod(size, span, in_real_steps=True)
    if uneven and all(converted):
        return UnevenPeriod(size, span)
    if uneven and any(converted):
        span.findings.warnings.append(
            f"The lengths {' and '.join(map(repr, lengths))} are in different units, so they repeat as they fall at "
            "first, though later epochs have another size. Give both in epochs."
        )
    return Period(max(span.ticks(lengths[0]), 1) + sum(map(span.ticks, lengths[1:])))
