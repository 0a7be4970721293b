"""What is known of a run's length."""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise

from lightning_lr.schedules.stretch import StepMap, Stretch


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
        "schedule's length and warmup as counts. The 1,000 epochs that Lightning assumes by itself are no length."
    )


@dataclass(frozen=True)
class Run:
    """`epoch_sizes` holds pairs of a first epoch and the steps per epoch from then on."""

    total_steps: int | None = None
    total_epochs: int | None = None
    epoch_sizes: tuple[tuple[int, int], ...] = ()
    interval: str = "step"
    budget: float | None = None  # Where it is set, `interval` is its unit.
    stretch: Stretch | None = None  # Set once a resume has changed the size of the epochs that the curve follows.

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
    def step_map(self) -> StepMap | None:
        """Where each step lies on a stretched curve. Every epoch to come ends where it was planned to."""
        if self.stretch is None:
            return None
        planned = Run(epoch_sizes=self.stretch.planned_sizes)
        pairs = list(self.stretch.past)
        next_epoch = math.floor(planned.epoch_at(Fraction(pairs[-1][1]))) + 1
        epochs = {next_epoch, *(first for first, _ in self.epoch_sizes + planned.epoch_sizes if first > next_epoch)}
        last = max(*epochs, math.ceil(self.epoch_at(Fraction(pairs[-1][0]))))
        for epoch in sorted(epochs | {last + 1, last + 2}):
            if self.step_at(epoch) > pairs[-1][0]:  # The resumed epoch may be past its new size already.
                pairs.append((int(self.step_at(epoch)), int(planned.step_at(epoch))))
        return StepMap(pairs)

    @property
    def planned(self) -> "Run":
        """The run that the curve is laid out in."""
        if self.stretch is None or self.step_map is None:
            return self
        total = None if self.total_steps is None else round(self.step_map.tick_at(self.total_steps))
        return Run(total, self.total_epochs, self.stretch.planned_sizes)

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
