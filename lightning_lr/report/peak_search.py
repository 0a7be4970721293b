"""`PeakSearch`: the result of a peak search, as a table and as a plot."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from lightning_lr.control.saved_search import SavedSearch, Trial
from lightning_lr.extras import MissingExtraError
from lightning_lr.report import drawing, text

_MEANINGS = {
    "clear": "One peak did best, with worse ones or a bound on both sides.",
    "flat": "The model learns, but the score cannot tell the peaks apart.",
    "edge": "The best peak was the highest or the lowest that was tried.",
    "unstable": "The trials leave doubts, which the warnings name.",
    "no learning": "No trial did better than the untrained model.",
}


@dataclass
class PeakSearch(SavedSearch):
    """The result of a peak search. It prints as a table, and draws itself in a notebook.

    Attributes:
        peak: The chosen peak of the highest parameter group.
        verdict: How far to trust it: "clear", "flat", "edge", "unstable" or "no learning".
        good_range: The lowest and the highest peak that are likely to be as good. `peak` lies between them.
        applied: Whether the fit uses `peak` in place of the optimizer's own rate. That stays if it is as good.
        peaks: The peak of each optimizer or part, by its highest group's name, if they got factors of their own.
        start: The peak that the optimizer was built with. Every group's is multiplied by `peak / start`.
        trials: Each trial's `peak`, `steps` and `score`, in the order in which they ran.
        cost: All the work in steps, with a validation batch counted as a training batch.
        run_steps: The length of the whole run, if that is known.
        monitor: What the trials were scored by.
        mode: "min" or "max".
        warnings: The reasons not to trust the result.
    """

    _several_rules: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        return "\n".join([self._summary(), *(text.paragraph(f"Warning: {warning}") for warning in self.warnings)])

    def _summary(self) -> str:
        """Return the table and the verdict, without the warnings."""
        rows = [
            [f"{peak:.3g}", f"{steps:,}", "blew up" if score is None else f"{score:.5g}"]
            for peak, steps, score in sorted(self.trials, key=lambda t: (self._length_of(t), t.peak))
        ]
        share = f", or {self.cost / self.run_steps:.0%} of the run" if self.run_steps else ""
        low, high = self.good_range
        lines = [
            self._headline(),
            f"Verdict: {self.verdict}. {_MEANINGS[self.verdict]}"
            + f" Peaks from {low:.2g} to {high:.2g} are likely to be as good." * (low < high),
            f"The trials were scored by {self.monitor} ({'lower' if self.mode == 'min' else 'higher'} is better), "
            f"and cost {self.cost:,} steps{share}.",
            self._how_to_skip(),
        ]
        table = text.table([["peak", "steps", self.monitor], *rows])
        return "\n\n".join([table, "\n".join(map(text.paragraph, lines))])

    def _headline(self) -> str:
        if self.peak == self.start and not self.peaks:
            return f"Peak: {self.peak:g}. Your own rate stays."
        if self.peaks:
            peaks = ", ".join(f"{peak:g} for {name}" for name, peak in self.peaks.items())
            used = "They are" if self.applied else "They are not"
            return f"Peaks: {peaks}. {used} applied. Further trials, which are not shown, found their ratio."
        return f"Peak: {self.peak:g}, from {self.start:g}. {'It is' if self.applied else 'It is not'} applied."

    def _how_to_skip(self) -> str:
        if self.peaks:
            each = ", ".join(f"peak={peak:.3g} for {name}" for name, peak in self.peaks.items())
            return f"To skip the search next time, give each its own rule or rate: {each}."
        highest = " for the highest rule, and scale the others alike" if self._several_rules else ""
        return f"To skip the search next time, pass peak={self.peak:g}{highest}"

    def _length_of(self, trial: Trial) -> int:
        """Return the length that a trial was to have. One that blew up ended early, among trials of that length."""
        return max(each.steps for each in self.trials[: self.trials.index(trial) + 1] + self._first_finished())

    def _first_finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.score is not None][:1]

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
        if self.peaks:
            return self._how_to_skip()
        if self._several_rules:  # The flag would give them all one peak.
            return f"To use it, multiply the rate of every scheduled group by {self.peak / self.start:.4g}."
        peak = f"{Decimal(repr(self.peak)):f}"  # YAML reads 1e-05 as text.
        flag = f"--schedule_options.peak={peak}"
        config = f"schedule_options:\n  peak: {peak}"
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
        title = f"Peak search: {self.peak:g} ({self.verdict}, {'applied' if self.applied else 'not applied'})"
        return [drawing.Chart(title, "peak", lines, marks, of_trials=True, band=self.good_range)]

    def _rows(self) -> Iterator[list[object]]:
        yield ["peak", "steps", self.monitor]
        yield from map(list, self.trials)

    def _repr_png_(self) -> bytes | None:
        try:
            return drawing.picture(self._charts(), "png")
        except MissingExtraError:
            return None
