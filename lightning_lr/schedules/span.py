"""The part of a run that one schedule fills, and how lengths become ticks within it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

from lightning_lr.schedules.curves import Level
from lightning_lr.schedules.lengths import BUDGET_UNITS, WHOLE_RUN, Length, parse
from lightning_lr.schedules.run import Run, UnknownLengthError, missing_total
from lightning_lr.schedules.stretch import StepMap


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


@dataclass
class Findings:
    """Collects what shows while a schedule is laid out."""

    warnings: list[str] = field(default_factory=list)  # The first is the cause, and the others follow from it.
    errors: list[str] = field(default_factory=list)  # Arguments with two meanings. A new run refuses them.
    counts: set[float] = field(default_factory=set)  # Lengths with no unit, other than warmups.
    warmup_counts: set[float] = field(default_factory=set)
    levels: set[float] = field(default_factory=set)  # Absolute values at which the curve starts or ends.
    runs_users_code: bool = False


@dataclass(frozen=True)
class Span:
    """The part of a run that one schedule fills.

    `percent_base` is what percentages refer to, and `available` what a schedule of open length takes. `warmup`,
    where set, is the length that an ended warmup keeps. No absolute level lies above `ceiling`.
    """

    run: Run
    percent_base: float | None
    available: float | None
    start: float = 0
    warmup: float | None = None
    first_peak: float = 1.0
    findings: Findings = field(default_factory=Findings)
    groups: tuple[GroupSettings, ...] = ()
    # Under a budget, collects a warmup that is given in steps. None where there can be no such warmup.
    step_warmups: list[int] | None = field(default_factory=list)
    ceiling: float = math.inf
    step_map: StepMap | None = None  # Set where a real step is not one tick.
    warms_by_step: bool = False  # Whether a warmup from 0 rises within an epoch, though the ticks are epochs.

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

    def level(self, level: Level) -> Level:
        """Return a level that the user gave, as it applies here."""
        self.findings.levels.add(level.value)
        return level._replace(value=min(level.value, self.ceiling))

    def warmup_ticks(self, length: Length, *, from_zero: bool = False) -> float:
        """Under a budget, one in steps stands for as many ticks until it has ended and its real length is known."""
        size, unit = parse(length)
        if size and unit == "":
            self.findings.warmup_counts.add(int(size))
        if self.run.budget is not None and size and unit in ("", " steps") and self.step_warmups is not None:
            self.step_warmups.append(int(size))
            return int(size)
        exact = self._converted(length)
        if from_zero and self.warms_by_step and exact < Fraction(1, 2):
            return float(exact)
        return self._rounded(length, exact)

    def ticks(self, length: Length) -> float:
        return self._rounded(length, self.exact_ticks(length))

    def exact_ticks(self, length: Length) -> Fraction:
        size, unit = parse(length)
        if size and unit == "":
            self.findings.counts.add(int(size))
        return self._converted(length)

    def _rounded(self, length: Length, exact: Fraction) -> float:
        if self.run.interval == "second" or self.is_stretched(length):
            return float(exact)
        if 0 < exact < Fraction(1, 2) and self.run.interval == "epoch":
            self.findings.warnings.append(
                f"The length {length!r} is {float(exact):.2g} epochs here, which rounds to nothing. Give at least "
                "one epoch, or use interval='step'."
            )
        return math.floor(exact + Fraction(1, 2))

    def is_stretched(self, length: Length) -> bool:
        """Say whether a length is in real steps, where those are not the ticks."""
        return self.step_map is not None and parse(length).unit in ("", " steps")

    def _converted(self, length: Length) -> Fraction:
        amount, unit = parse(length)
        size = Fraction(amount)
        run = self.run
        start = Fraction(self.start)
        if not size:
            return size
        if unit == "%":
            return size * Fraction(self._known(self.percent_base)) / 100
        if BUDGET_UNITS.get(unit) != (None if run.budget is None else run.interval):
            raise _wrong_unit(length, unit, run)
        if unit == "ep" and run.interval == "step":
            return run.step_at(run.epoch_at(start) + size) - start
        if unit == " steps" and run.interval == "epoch":
            return run.epoch_at(run.step_at(start) + size) - start
        if self.step_map is not None:
            return Fraction(self.step_map.tick_at(self.step_map.step_at(self.start) + float(size))) - start
        return size

    def warn_if_beyond_end(self, what: str, ticks: float) -> None:
        is_in_steps = bool(self.step_warmups) and self.warmup is None  # Its share of the budget is not known yet.
        if self.available is not None and ticks > self.available and not is_in_steps:
            unit = self.run.interval
            self.findings.warnings.append(
                f"{what} lies beyond the end, after {self.available:g} {unit}s, and is never reached. "
                f"Shorten it{f'; plain numbers count {unit}s here' if self.run.budget is None else ''}."
            )
