"""What `find_peak` returns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from lightning_lr.extras import MissingExtraError
from lightning_lr.report import drawing, text


class Trial(NamedTuple):
    """One short run. `score` is None if it blew up, and `steps` then says how far it came."""

    peak: float
    steps: int
    score: float | None


@dataclass
class PeakSearch:
    """The result of `find_peak`. It prints as a table, and draws itself in a notebook.

    Attributes:
        peak: The chosen peak of the highest parameter group.
        start: The peak that the optimizer was built with. Every group's is multiplied by `peak / start`.
        trials: Each trial's `peak`, `steps` and `score`, in the order in which they ran.
        cost: All the work in steps, with a validation batch counted as a training batch.
        run_steps: The length of the whole run, if that is known.
        monitor: What the trials were scored by.
        mode: "min" or "max".
        warnings: The reasons not to trust the result.
    """

    peak: float
    start: float
    trials: list[Trial]
    cost: int
    run_steps: int | None
    monitor: str
    mode: str
    warnings: list[str]
    _several_rules: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        rows = [
            [f"{peak:.3g}", f"{steps:,}", "blew up" if score is None else f"{score:.5g}"]
            for peak, steps, score in sorted(self.trials, key=lambda trial: (trial.peak, trial.steps))
        ]
        share = f", or {self.cost / self.run_steps:.0%} of the run" if self.run_steps else ""
        lines = [
            f"Peak: {self.peak:g}, from {self.start:g}. The trials were scored by {self.monitor} "
            f"({'lower' if self.mode == 'min' else 'higher'} is better), and cost {self.cost:,} steps{share}.",
            *(f"Warning: {warning}" for warning in self.warnings),
        ]
        table = text.table([["peak", "steps", self.monitor], *rows])
        return "\n\n".join([table, "\n".join(map(text.paragraph, lines))])

    def save(self, path: str | Path) -> None:
        """Write a plot of score against peak, or the trials as a table.

        Args:
            path: A .png, .svg or .csv file.

        Raises:
            ValueError: If it has another ending.
            OSError: If it cannot be written.
        """
        drawing.save(path, self._charts, self._rows)

    def _how_to_set(self) -> str:
        if self._several_rules:  # The flag would give them all one peak.
            return f"To use it, multiply the rate of every scheduled group by {self.peak / self.start:.4g}."
        peak = f"{Decimal(repr(self.peak)):f}"  # YAML reads 1e-05 as text.
        flag, config = f"--schedule_options.peak={peak}", f"schedule_options:\n  peak: {peak}"
        return f"To use it, pass this flag:\n\n{flag}\n\nor add this to the config:\n\n{config}"

    def _charts(self) -> list[drawing.Chart]:
        finished = sorted(trial for trial in self.trials if trial.score is not None)
        lines = [
            drawing.Line(
                f"{self.monitor} after {steps:,} steps",
                [trial.peak for trial in finished if trial.steps == steps],
                [math.nan if trial.score is None else trial.score for trial in finished if trial.steps == steps],
            )
            for steps in sorted({trial.steps for trial in finished})
        ]
        marks = [(self.peak, "chosen"), *((trial.peak, "blew up") for trial in self.trials if trial.score is None)]
        return [drawing.Chart(f"Peak search: {self.peak:g}", "peak", lines, marks, of_trials=True)]

    def _rows(self) -> Iterator[list[object]]:
        yield ["peak", "steps", self.monitor]
        yield from map(list, self.trials)

    def _repr_png_(self) -> bytes | None:
        try:
            return drawing.picture(self._charts(), "png")
        except MissingExtraError:
            return None
