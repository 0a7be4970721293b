"""What is known of a run's length, and how lengths become ticks within it."""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from lightning_lr.schedules.lengths import BUDGET_UNITS, WHOLE_RUN, Length, parse


class UnknownLengthError(ValueError):
    """A schedule asked for a figure that this run cannot give."""


@contextlib.contextmanager
def converting_to_steps(subject: object) -> Iterator[None]:
    """Adds who asked to the error of a figure that is not known."""
    try:
        yield
    except UnknownLengthError as error:
        raise UnknownLengthError(f"{subject} cannot be converted to steps: {error}") from error.__cause__


def missing_total() -> UnknownLengthError:
    return UnknownLengthError(
        "it needs the run's length, and this run has none that is known in advance. Set the Trainer's "
        "max_steps (or max_epochs, with a loader that has a length), pass total_steps=, or give the "
        "schedule's length and warmup as counts."
    )


@dataclass(frozen=True)
class Run:
    """`epoch_sizes` holds pairs of a first epoch and the steps per epoch from then on."""

    total_steps: int | None = None
    total_epochs: int | None = None
    epoch_sizes: tuple[tuple[int, int], ...] = ()
    interval: str = "step"
    budget: float | None = None  # Where it is set, `interval` is its unit.

    @classmethod
    def limited(
        cls,
        max_steps: int | None,
        max_epochs: int | None = None,
        epoch_sizes: tuple[tuple[int, int], ...] = (),
        interval: str = "step",
    ) -> "Run":
        """The run that ends at the first of its limits."""
        if not epoch_sizes:
            return cls(max_steps, max_epochs, (), interval)
        endless = cls(None, None, epoch_sizes, interval)
        limits = [max_steps, None if max_epochs is None else int(endless.step_at(max_epochs))]
        steps = min((limit for limit in limits if limit is not None), default=None)
        return cls(steps, None if steps is None else math.ceil(endless.epoch_at(steps)), epoch_sizes, interval)

    @property
    def total(self) -> float | None:
        """The run's length in ticks."""
        if self.budget is not None:
            return self.budget
        return self.total_steps if self.interval == "step" else self.total_epochs

    @property
    def unit(self) -> str:
        """What positions are shown in: steps, unless the ticks are epochs of unknown size."""
        return "step" if self.epoch_sizes and self.budget is None else self.interval

    @property
    def end(self) -> int | None:
        """The run's length in that unit."""
        if self.budget is not None:
            return math.ceil(self.budget)
        return self.total_steps if self.unit == "step" else self.total_epochs

    def position(self, tick: float) -> int:
        """A tick in that unit."""
        return int(self.step_at(math.ceil(tick))) if self.interval != self.unit else math.ceil(tick)

    def step_at(self, epoch: Fraction | int) -> Fraction:
        firsts, steps = self._size_changes
        index = bisect.bisect_right(firsts, epoch) - 1
        return Fraction(steps[index] + (epoch - firsts[index]) * self.epoch_sizes[index][1])

    def epoch_at(self, step: Fraction | int) -> Fraction:
        firsts, steps = self._size_changes
        index = bisect.bisect_right(steps, step) - 1
        return firsts[index] + Fraction(step - steps[index]) / self.epoch_sizes[index][1]

    @functools.cached_property
    def _size_changes(self) -> tuple[list[int], list[int]]:
        """The epochs, and the steps, from which each size holds."""
        if not self.epoch_sizes:
            raise UnknownLengthError(
                "it needs the number of steps in an epoch, which is not known here. Give its lengths in "
                f"{self.interval}s, use a loader that has a length or, outside a Trainer, pass steps_per_epoch=."
            )
        lengths = ((end - first) * size for (first, size), (end, _) in pairwise(self.epoch_sizes))
        return [first for first, _ in self.epoch_sizes], [0, *accumulate(lengths)]


def _wrong_unit(length: Length, unit: str, run: Run) -> ValueError:
    if run.budget is None:
        return ValueError(
            f"The length {length!r} is in {BUDGET_UNITS[unit]}s, and this run counts {run.interval}s. Give the "
            f"callback a budget= in {BUDGET_UNITS[unit]}s, or give the length in steps, epochs or percent."
        )
    return ValueError(
        f"The length {length!r} is not in {run.interval}s, which this run counts, and how many a step or an epoch "
        f"takes is not known in advance. Give it in {run.interval}s or percent: only the first warmup may be in steps."
    )


class GroupSettings(NamedTuple):
    """A parameter group, for a schedule that needs more of it than the peak."""

    optimizer: int
    peak: float
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Span:
    """The part of a run that one schedule fills.

    `percent_base` is what percentages refer to, and `available` what a schedule of open length takes. `warmup`,
    where set, is the length that an ended warmup keeps. `warnings` collects what the user should be told.
    """

    run: Run
    percent_base: float | None
    available: float | None
    start: float = 0
    warmup: float | None = None
    first_peak: float = 1.0
    warnings: list[str] = field(default_factory=list)
    groups: tuple[GroupSettings, ...] = ()
    # Under a budget, collects a warmup that is given in steps. None where there can be no such warmup.
    step_warmups: list[int] | None = field(default_factory=list)

    @classmethod
    def of(cls, run: Run, first_peak: float = 1.0, warmup: float | None = None) -> "Span":
        return cls(run, run.total, run.total, warmup=warmup, first_peak=first_peak)

    def after(self, ticks: float) -> "Span":
        if ticks == 0:
            return self
        available = None if self.available is None else max(self.available - ticks, 0)
        return replace(self, start=self.start + ticks, available=available, warmup=None, step_warmups=None)

    def near_end(self) -> "Span":
        """Where to measure a closing phase: epochs may be shorter there than at the start."""
        return self.after(max(self.require_available() - 1, 0))

    def require_available(self) -> float:
        return self._known(self.available)

    def _known(self, ticks: float | None) -> float:
        if ticks is None and self.run.total is None and self.run.total_steps is not None:
            raise UnknownLengthError(
                "it needs the number of epochs, which max_steps or total_steps does not give while the steps in an "
                'epoch are unknown. Set max_epochs, or use interval="step".'
            )
        if ticks is None:
            raise missing_total()
        return ticks

    def fitted(self, length: Length | None) -> "Span":
        """The span of a schedule with that `length`."""
        return self if length is None or length == WHOLE_RUN else replace(self, available=self.ticks(length))

    def warmup_ticks(self, length: Length) -> float:
        """Under a budget, one in steps stands for as many ticks until it has ended and its real length is known."""
        size, unit = parse(length)
        if self.run.budget is None or not size or unit not in ("", " steps") or self.step_warmups is None:
            return self.ticks(length)
        self.step_warmups.append(int(size))
        return int(size)

    def ticks(self, length: Length) -> float:
        exact = self.exact_ticks(length)
        if self.run.interval == "second":
            return float(exact)
        if 0 < exact < Fraction(1, 2):
            unit = self.run.interval
            self.warnings.append(
                f"The length {length!r} is {float(exact):.2g} {unit}s here, which rounds to nothing. Give at least "
                f"one {unit}{', or use interval=' + repr('step') if unit == 'epoch' else ''}."
            )
        return math.floor(exact + Fraction(1, 2))

    def exact_ticks(self, length: Length) -> Fraction:
        amount, unit = parse(length)
        size, run, start = Fraction(amount), self.run, Fraction(self.start)
        if unit == "%":
            return size * Fraction(self._known(self.percent_base)) / 100
        if size and BUDGET_UNITS.get(unit) != (None if run.budget is None else run.interval):
            raise _wrong_unit(length, unit, run)
        if unit == "ep" and run.interval == "step":
            return run.step_at(run.epoch_at(start) + size) - start
        if unit == " steps" and run.interval == "epoch":
            return run.epoch_at(run.step_at(start) + size) - start
        return size

    def warn_if_beyond_end(self, what: str, ticks: float) -> None:
        if self.available is not None and ticks > self.available:
            unit = self.run.interval
            self.warnings.append(
                f"{what} lies beyond the end, after {self.available:g} {unit}s, and is never reached. "
                f"Shorten it{f'; plain numbers count {unit}s here' if self.run.budget is None else ''}."
            )
