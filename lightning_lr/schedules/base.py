"""`Schedule`: the warmup, the length and the end level that all schedules share."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from lightning_lr.schedules import checks
from lightning_lr.schedules.bounds import ByPeak
from lightning_lr.schedules.choices import WarmupShape
from lightning_lr.schedules.curves import (
    PEAK,
    Curve,
    Ended,
    Formula,
    InPeak,
    Level,
    Scaled,
    WarmedUp,
    ramp,
)
from lightning_lr.schedules.lengths import WHOLE_RUN, Length, exceeds, normalize
from lightning_lr.schedules.run import Run, UnknownLengthError, converting_to_steps, missing_total
from lightning_lr.schedules.span import Span
from lightning_lr.schedules.value import Value

_MOST_VALUES = 10**7


class Schedule(Value):
    """The base class of all schedules. For one of your own, subclass it and write `factor`.

    A schedule is a curve over the run, as a share of each parameter group's peak. It cannot be changed once built.

    Args:
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or a percentage of the run.
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        TypeError: If the subclass has no `factor`.
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Schedule
        >>> class Halving(Schedule):
        ...     def factor(self, step, total):
        ...         return 0.5**step
        >>> Halving(warmup=1).values(4)
        [0.0, 1.0, 0.5, 0.25]
    """

    _counts_from_zero: ClassVar[bool] = False  # Whether the clock runs during the warmup, as for milestones.

    _may_use_total: ClassVar[bool] = True
    _is_replayed: ClassVar[bool] = False  # Whether a value is found only by stepping through all before it.

    # For subclasses whose constructor does not call this one.
    warmup: Length = 0
    warmup_shape = "linear"
    start_factor = 0.0
    start_value: float | None = None
    length: Length | None = None

    def __init__(
        self,
        *,
        warmup: Length = 0,
        warmup_shape: WarmupShape = "linear",
        start_factor: float = 0.0,
        start_value: float | None = None,
        length: Length | None = None,
    ) -> None:
        if type(self).factor is Schedule.factor and type(self)._body is Schedule._body:
            raise TypeError(
                f"{type(self).__name__} has no curve. Name a class such as Cosine (in a config, as class_path), "
                "or define factor(self, step, total) in your own."
            )
        self.warmup = normalize("warmup", warmup)
        self.warmup_shape = checks.choice("warmup_shape", warmup_shape, WarmupShape)
        self.start_factor, self.start_value = factor_or_value("start", start_factor, start_value)
        self.length = None if length is None else normalize("length", length)
        if self.warmup:
            check_geometric("warmup_shape", self.warmup_shape, "start", self._start)
        if self.length is not None and exceeds(self.warmup, self.length):
            raise ValueError(
                f"warmup={self.warmup!r} is longer than length={self.length!r}. The length includes the "
                "warmup: raise length, or lower warmup."
            )

    def factor(self, step: int, total: int) -> float:
        """The curve of your own subclass.

        Args:
            step: The step, counted from the end of the warmup.
            total: The number of steps after the warmup. It is None where the run has no known length; using it
                then gives an error that says so.

        Returns:
            The share of the peak to use.
        """
        raise NotImplementedError(f"{type(self).__name__} must define factor(self, step, total).")

    def values(self, total_steps: int, peak: float = 1.0, steps_per_epoch: int | None = None) -> list[float]:
        """List the value of each update in a run.

        Args:
            total_steps: The length of the run.
            peak: The optimizer's own rate.
            steps_per_epoch: For lengths that are given in epochs.

        Returns:
            One value for each step.

        Raises:
            ValueError: If a length cannot be converted to steps, or there are more than 10 million.
        """
        run = plain_run(checks.whole_number("total_steps", total_steps), steps_per_epoch)
        if (run.total or 0) > _MOST_VALUES:
            raise ValueError(f"values() lists at most {_MOST_VALUES:,} steps: for a longer run, use a preview.")
        peak = checks.number("peak", peak)
        curve = resolve_as_rate(self, Span.of(run, peak), [peak])
        return [curve.values(step, [peak])[0] for step in range(run.total_steps or 0)]

    def __mul__(self, other: "Schedule") -> "Schedule":
        if not isinstance(other, Schedule):
            return NotImplemented
        flat = type(self) is Product and self._arguments.keys() == {"schedules"}
        return Product([*(self._arguments["schedules"] if flat else [self]), other])

    @property
    def _start(self) -> Level:
        return level(self.start_factor, self.start_value)

    @property
    def _is_open(self) -> bool:
        """Whether it takes whatever part of the run it is given."""
        return self.length == WHOLE_RUN or (self.length is None and not self._ends_by_itself)

    @property
    def _ends_by_itself(self) -> bool:
        return False

    def _body(self, span: Span, warmup: float) -> Curve:
        """The curve without its warmup, filling `span`."""
        return users_curve(self.factor, span, type(self).__name__)

    def _curve(self, span: Span) -> Curve:
        warmup = span.warmup_ticks(self.warmup, from_zero=self._start == Level(0.0))
        if self.warmup and span.warmup is not None:
            warmup = span.warmup
            span = replace(span, warmup=None)
        span = span.fitted(self.length)
        span.warn_if_beyond_end(f"The end of the warmup ({warmup:g} {span.run.interval}s)", warmup)
        if not self.warmup and self._start != Level(0.0):
            span.findings.errors.append(
                f"{self!r} has no warmup, so its start_factor or start_value has no effect. Give it warmup=, or leave "
                "the start out."
            )
        waits = not self._counts_from_zero
        curve = self._body(span.after(warmup) if waits else span, warmup)
        if warmup:
            curve = WarmedUp(ramp(span.level(self._start), PEAK, warmup, self.warmup_shape), curve, waits=waits)
        if self.length is None or isinstance(self, Decay) or curve.length == span.require_available():
            return curve
        return Ended(curve, span.require_available())


class Decay(Schedule):
    """A schedule that ends at a level of its own.

    Args:
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.
        end_factor: Where it ends, as a share of the peak.
        end_value: Where it ends, as an absolute value.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
    """

    def __init__(
        self,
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
            length=normalize("length", length),
            warmup=warmup,
            warmup_shape=warmup_shape,
            start_factor=start_factor,
            start_value=start_value,
        )
        self.end_factor, self.end_value = factor_or_value("end", end_factor, end_value)

    @abstractmethod
    def _body(self, span: Span, warmup: float) -> Curve: ...

    @property
    def _end(self) -> Level:
        return level(self.end_factor, self.end_value)


class Product(Schedule):
    """Multiplies schedules together. `a * b` builds one.

    Formula: `a(t) * b(t)`, and so on for more factors.

    Args:
        schedules: The factors. At most one may have an absolute start or end value.
        warmup: How long the rise to the peak takes: 500, "500 steps", "2ep" or "5%".
        warmup_shape: "linear", "constant", "cosine", "exponential" or "log".
        start_factor: Where the warmup starts, as a share of the peak.
        start_value: Where the warmup starts, as an absolute value.
        length: When the schedule ends and holds its value, warmup included. By default it fills the run.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning_lr import Linear, MultiStep, Product
        >>> Linear() * MultiStep([2], gamma=0.5) == Product([Linear(), MultiStep([2], gamma=0.5)])
        True
        >>> (Linear() * MultiStep([2], gamma=0.5)).values(4)
        [1.0, 0.75, 0.25, 0.125]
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
    ) -> None:
        super().__init__(
            warmup=warmup, warmup_shape=warmup_shape, start_factor=start_factor, start_value=start_value, length=length
        )
        self.schedules = as_schedules(schedules)

    @property
    def _ends_by_itself(self) -> bool:
        return not any(part._is_open for part in self.schedules)

    def _body(self, span: Span, warmup: float) -> Curve:
        first, *others = sorted((part._curve(span) for part in self.schedules), key=lambda c: -c.in_peak)
        if others and others[0].in_peak is not InPeak.PROPORTIONAL:
            raise ValueError(
                f"Two factors of {self!r} have absolute values, whose product is not a rate. "
                "Use start_factor and end_factor in all but one."
            )
        return Scaled(first, others)


def factor_or_value(name: str, factor: float, value: float | None, default: float = 0.0) -> tuple[float, float | None]:
    factor = checks.number(f"{name}_factor", factor)
    if value is not None and factor != default:
        raise ValueError(
            f"Both {name}_factor and {name}_value were given. Keep {name}_factor for a share of each "
            f"group's peak, or {name}_value for an absolute value."
        )
    return factor, None if value is None else checks.number(f"{name}_value", value)


def level(factor: float, value: float | None) -> Level:
    return Level(factor) if value is None else Level(0.0, value)


def check_geometric(argument: str, shape: str, side: str, bound: Level) -> None:
    if shape == "exponential" and bound == Level(0.0):
        raise ValueError(
            f'{argument}="exponential" moves by equal ratios, so it cannot {side} at 0. '
            f"Give {side}_factor, such as 0.01."
        )


def users_curve(function: Callable[[int, Any], float], span: Span, name: str) -> Curve:
    span.findings.runs_users_code = True
    total = None if span.available is None else max(round(span.available), 1)
    curve = Formula(partial(_call_users, function, total), name, total)
    curve.at(0, 1.0)  # Fail at the start rather than after the warmup.
    return curve


def _call_users(function: Callable[[int, Any], float], total: int | None, tick: float) -> float:
    try:
        factor = function(int(tick), total)
    except TypeError as error:
        if total is None and "NoneType" in str(error):
            raise missing_total() from error
        raise
    try:
        return float(factor)
    except (TypeError, ValueError):
        raise ValueError(f"The schedule gave {checks.brief(factor)} at step {tick:g}: return a number.") from None


def plain_run(total_steps: int | None, steps_per_epoch: float | None, interval: str = "step") -> Run:
    """A run outside a Trainer."""
    if steps_per_epoch is None:
        return Run.limited(total_steps, interval=interval)
    sizes = ((0, checks.whole_number("steps_per_epoch", steps_per_epoch, at_least=1)),)
    return Run.limited(total_steps, None, sizes, interval)


def resolve(schedule: Schedule, span: Span) -> Curve:
    with converting_to_steps(schedule):
        return schedule._curve(span)


def resolve_as_rate(schedule: Schedule, span: Span, peaks: Sequence[float]) -> Curve:
    """Lay a schedule out so that no absolute start or end lifts a group above its peak."""
    curve = resolve(schedule, span)
    highest_level = max(span.findings.levels, default=0.0)
    low_peaks = {peak for peak in peaks if 0 < peak < highest_level}
    if not low_peaks:
        return curve
    return ByPeak(curve, {peak: resolve(schedule, replace(span, ceiling=peak)) for peak in low_peaks})


def needs(schedule: Schedule, run: Run) -> bool:
    """Whether the schedule asks for something that `run` does not know."""
    try:
        schedule._curve(Span.of(run))
    except UnknownLengthError:
        return True
    return False


def as_schedule(given: Any, name: str = "schedule") -> Schedule:
    """A schedule from itself, its dict form, or an object that translates to one."""
    if isinstance(given, Mapping):
        return Schedule.from_dict(given)
    if isinstance(given, type) and issubclass(given, Schedule):
        raise TypeError(f"{name} is the class {given.__name__}: give an instance, {given.__name__}().")
    schedule = given._as_schedule() if hasattr(type(given), "_as_schedule") else given
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"{name}={checks.brief(given)} is not a schedule. Give one such as Cosine(warmup=100), or wrap a "
            "function of the step in Function(...). ScheduleCallback also takes a scheduler that is not built yet, as "
            "in partial(StepLR, step_size=3)."
        )
    return schedule


def as_schedules(schedules: Sequence[Schedule]) -> tuple[Schedule, ...]:
    given = checks.items("schedules", schedules, "[Constant(length=100), Cosine()]")
    return tuple(as_schedule(part, f"schedules[{index}]") for index, part in enumerate(given))
