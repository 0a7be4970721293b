"""`Preview`: what a run's rules will do, as text, pictures and numbers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_lr.control import describe, foresight
from lightning_lr.control.controller import Controller
from lightning_lr.control.plan import Group, Plan
from lightning_lr.control.state import State
from lightning_lr.extras import MissingExtraError
from lightning_lr.report import drawing, text
from lightning_lr.report.drawing import Chart, Line
from lightning_lr.report.track import Track
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule, needs, plain_run
from lightning_lr.schedules.lengths import MAX_LENGTH
from lightning_lr.schedules.secrets import hide_in_path
from lightning_lr.trainer.rule import Rule

MOST_CSV_ROWS = 200_000
_MOST_VALUES = 10**7
_MOST_PHASES = 24


@dataclass(repr=False)
class Preview:
    """The result of `preview`. It prints as a plot and a table.

    Attributes:
        warnings: Those that the fit would give at its start.
        unknowns: What only the run itself can decide, such as plateau cuts.
    """

    _tracks: list[Track]
    warnings: list[str]
    unknowns: list[str]

    @property
    def total_steps(self) -> int | None:
        """The run's length, if it is known in steps."""
        return next((track.known_end for track in self._tracks if track.unit == "step"), None)

    def values(self) -> dict[str, list[float]]:
        """List the value of every update to come.

        Returns:
            A list under each key that would be logged, such as "lr".

        Raises:
            ValueError: If there are more than 10 million. Use `at` then.
        """
        values: dict[str, list[float]] = {}
        for track in self._tracks:
            if track.end - track.start > _MOST_VALUES:
                raise ValueError(f"values() lists at most {_MOST_VALUES:,} {track.unit}s: use at() or save().")
            rows = [track.at(step) for step in range(track.start, track.end)]
            values |= {name: [row[index] for row in rows] for index, name in enumerate(track.names)}
        return values

    def at(self, step: int) -> dict[str, float]:
        """Look one update up.

        Args:
            step: Its step, or under a budget the amount consumed before it.

        Returns:
            The value under each key that would be logged.
        """
        return {name: value for t in self._tracks for name, value in zip(t.names, t.at(step), strict=True)}

    def save(self, path: str | Path) -> None:
        """Write a picture or a table.

        Args:
            path: A .png, .svg or .csv file.

        Raises:
            ValueError: If it has another ending.
            OSError: If it cannot be written.
        """
        drawing.save(path, self._charts, self._rows)

    def show(self, output: str | Path | None = None) -> None:
        """Print it.

        Args:
            output: A file to `save` too.
        """
        if output is not None:
            self.save(output)
        text.emit(f"{self}\n\nWrote {text.plain(output)}" if output is not None else str(self))

    def _charts(self) -> list[Chart]:
        return [Chart(repr(t.controller.plan.schedule), t.unit, planned_lines(t)) for t in self._tracks]

    def _rows(self) -> Iterator[list[object]]:
        tracks = self._tracks
        start = min(track.start for track in tracks)
        end = max(track.end for track in tracks)
        sampled = end - start > MOST_CSV_ROWS
        yield [tracks[0].unit, *(name for track in tracks for name in track.names)]
        for step in sorted({step for t in tracks for step in t.samples()}) if sampled else range(start, end):
            yield [step, *self.at(step).values()]

    def __repr__(self) -> str:
        blocks = [block for track in self._tracks for block in _describe(track)]
        notes = [f"Not known in advance: {unknown}" for unknown in self.unknowns]
        notes += [f"Warning: {warning}" for warning in self.warnings]
        return "\n\n".join(block for block in [*blocks, "\n".join(map(text.paragraph, notes))] if block)


def planned_lines(track: Track, most: int | None = None) -> list[Line]:
    steps = track.samples()
    rows = [track.at(step) for step in steps]
    shown = drawing.spread(len(track.names))[:most]
    return [Line(track.names[index], steps, [row[index] for row in rows]) for index in shown]


def _describe(track: Track) -> list[str]:
    controller = track.controller
    names = track.names
    length = "with no known end" if track.known_end is None else f"over {track.known_end:,} {track.unit}s"
    heading = text.paragraph(f"{controller.hyperparameter}: {controller.plan.schedule!r} {length}")
    if not names:
        return [heading, "Its groups have yet to be added."]
    try:
        plot = drawing.in_terminal(Chart("", track.unit, planned_lines(track)))
    except MissingExtraError as error:
        plot = text.paragraph(f"No plot. {error}")
    shown = "" if len(names) == 1 else f" of {names[0]}"
    rows = [["phase", f"first {track.unit}", f"last {track.unit}", f"first value{shown}", "last value"]]
    for name, first, last in _phases(track):
        rows.append([name, f"{first:,}", f"{last:,}", f"{track.at(first)[0]:.4g}", f"{track.at(last)[0]:.4g}"])
    columns = zip(names, controller.baseline.peaks, track.at(max(track.end - 1, track.start)), strict=True)
    groups = [["group", "peak", "last value"], *([name, f"{peak:.4g}", f"{last:.4g}"] for name, peak, last in columns)]
    return [heading, plot, text.table(rows), text.table(groups) if len(names) > 1 else ""]


def _phases(track: Track) -> list[tuple[str, int, int]]:
    controller = track.controller
    if controller.cooling is not None:
        return [("cooldown", track.start, track.end - 1)]
    phases = describe.phases(controller.baseline, _MOST_PHASES, track.end)
    clipped = [(name, max(start, track.start), (end or 0) - 1) for name, start, end in phases]
    return [(name, first, last) for name, first, last in clipped if first <= last]


def unknowns_of(rule: Rule, controller: Controller) -> list[str]:
    unknowns = [f"the scale that {hide_in_path(rule.scale_file)} sets."] if rule.scale_file else []
    if rule.auto_peak is not None and not controller.progress.step:
        unknowns.append("the peak that the search will choose. This preview uses the optimizer's own rate.")
    if controller.baseline.interval != controller.plan.run.interval:
        unknowns.append(f"how many {controller.plan.run.interval}s the warmup's steps take.")
    if controller.cooling is None:
        if controller.plan.plateau is not None:
            unknowns.append(f"plateau cuts, which depend on {controller.plan.plateau.monitor}.")
        if rule.cooldown is not None:
            unknowns.append(f"when {rule.cooldown!r} starts.")
    return unknowns


def preview_rule(rule: Rule, total_steps: float | None, steps_per_epoch: float | None, peak: float) -> Preview:
    """A rule outside any Trainer, on one group."""
    total = (
        rule.total_steps if total_steps in (None, -1) else checks.whole_number("total_steps", total_steps, at_least=1)
    )
    if total is not None and total > MAX_LENGTH:
        raise ValueError(f"total_steps is beyond the limit of {MAX_LENGTH:.0e}: give a shorter run.")
    if rule.interval == "epoch" and steps_per_epoch is None:
        raise ValueError("This schedule counts epochs: give --steps_per_epoch.")
    run = plain_run(total, steps_per_epoch, rule.interval)
    if rule.budget is not None:
        run = replace(run, interval=rule.budget._unit, budget=rule.budget._total)
    controller = _on_one_group(rule.plan(run), rule.hyperparameter, checks.number("peak", rule.peak or peak))
    rule.check_numbers(controller, run)
    warnings = describe.plan_warnings(controller)
    if rule.sets_rate and run.end is not None and rule.on_change != "keep":
        idle = foresight.judge_idle(controller, run.end, foresight.idle_samples(controller, run.end))
        warnings = warnings or ([idle] if idle else [])
    return Preview(
        [Track(controller, total if rule.budget is None else run.end)], warnings, unknowns_of(rule, controller)
    )


def sketch(schedule: Schedule) -> bytes | None:
    """A schedule alone, for a notebook. Without matplotlib, the notebook falls back on its repr."""
    controller = _in_made_up_run(schedule)
    run = controller.plan.run
    assumed = [f"{run.total:,} steps"] if run.total else []
    assumed += [f"{size} steps an epoch" for _, size in run.epoch_sizes]
    unit = f"step (assuming {', '.join(assumed)})" if assumed else "step"
    try:
        return drawing.picture([Chart(repr(schedule), unit, planned_lines(Track(controller, run.end)))], "png")
    except MissingExtraError:
        return None


def _in_made_up_run(schedule: Schedule) -> Controller:
    """The run that assumes least, and is long enough for the schedule's warmup and milestones."""
    totals = [10**power for power in range(3, 10)]
    per_epoch = 100 if needs(schedule, plain_run(totals[-1], None)) else None
    for total in totals if needs(schedule, plain_run(None, per_epoch)) else [None]:
        controller = _on_one_group(Plan(schedule, None, plain_run(total, per_epoch)), "share of the peak", 1.0)
        if not describe.plan_warnings(controller) and 2 * controller.baseline.curve.warmup <= (total or 0):
            break
    return controller


def _on_one_group(plan: Plan, name: str, peak: float) -> Controller:
    return Controller(plan, State(name, [Group((0, 0), name, peak, peak)]))
