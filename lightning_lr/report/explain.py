"""`lightning-lr explain`: where a checkpoint's rules stand, and how they got there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lr.control.controller import Controller, Plan
from lightning_lr.control.history import sentence
from lightning_lr.control.plateau import Plateau
from lightning_lr.control.state import State
from lightning_lr.report import drawing, text
from lightning_lr.report.checkpoints import read_states
from lightning_lr.report.drawing import Chart, Line
from lightning_lr.report.preview import planned_lines
from lightning_lr.report.track import Track
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.value import describe_form
from lightning_lr.trainer import saved


class _SavedRule:
    def __init__(self, state: State, loop: saved.LoopState) -> None:
        self.state, self.loop = state, loop
        self.plateau = None if state.plateau is None else Plateau.from_dict(state.plateau)
        self.track: Track | None = None
        self.no_future = "StochasticWeightAveraging sets the rate from here on." if loop.handed_to_swa else ""
        try:
            plan = Plan(Schedule.from_dict(state.schedule), self.plateau, state.run)
            self.track = Track(Controller(plan, state), state.run.end)
            self.track.at(self.track.start)
        except (TypeError, ValueError, NotImplementedError):
            self.track = None
            self.no_future = "The schedule is the user's own code, which is not run here, so its rest is not known."

    @property
    def readings_to_a_cut(self) -> int | None:
        progress = self.state.plateau_progress
        if self.plateau is None:
            return None
        return progress.resting + max(self.plateau.patience + 1 - progress.waited, 1) + (progress.best is None)

    def as_json(self) -> dict[str, Any]:
        state, progress = self.state, self.state.plateau_progress
        plateau = self.plateau and {
            "rule": state.plateau,
            "monitor": self.plateau.monitor,
            "best": progress.best,
            "waited": progress.waited,
            "readings_to_a_cut": self.readings_to_a_cut,
            "scale": progress.scale,
        }
        events = [
            {**{key: _finite(value) for key, value in event.items()}, "sentence": sentence(event)}
            for event in state.history.events
        ]
        return {
            "hyperparameter": state.hyperparameter,
            "schedule": state.schedule,
            "interval": state.run.interval,
            "total_steps": state.run.total_steps,
            "step": state.step,
            "epoch": state.epoch,
            "values": {} if self.loop.handed_to_swa else {group.name: group.value for group in state.groups},
            "peaks": {group.name: group.peak for group in state.groups},
            "plateau": plateau,
            "cooldown": state.cooling and vars(state.cooling),
            "events": events,
            "events_dropped": state.history.dropped,
        }

    def __str__(self) -> str:
        state, total = self.state, self.state.run.total_steps
        lines = [f"{state.hyperparameter}: {describe_form(state.schedule)}"]
        if self.track is not None:
            lines.append(f"Plan: {self.track.controller.summary()}.")
        lines.append(f"Reached step {state.step:,.0f}{f' of {total:,}' if total else ''}, in epoch {state.epoch}.")
        lines += [line for line in (self._plateau_line(), self._cooldown_line(), self.no_future) if line]
        rows = [["group", "peak", "value now"], *([g.name, f"{g.peak:.4g}", f"{g.value:.4g}"] for g in state.groups)]
        events = [sentence(event) for event in state.history.events] or ["No events so far."]
        if state.history.dropped:
            events.append(f"{state.history.dropped} events from the middle of the run were not kept.")
        blocks = ["\n".join(map(text.paragraph, part)) for part in (lines, events)]
        return "\n\n".join([blocks[0], *([] if self.loop.handed_to_swa else [text.table(rows)]), blocks[1]])

    def _plateau_line(self) -> str:
        progress, left = self.state.plateau_progress, self.readings_to_a_cut
        if self.plateau is None or self.state.cooling is not None:
            return ""
        if progress.best is None:
            return f"Plateau: no reading of {self.plateau.monitor} has counted yet."
        return (
            f"Plateau: the best {self.plateau.monitor} is {progress.best:.6g}, and {progress.waited} of its patience "
            f"of {self.plateau.patience} is used. {left} more reading{'s' * (left != 1)} without improvement "
            "will bring a cut."
        )

    def _cooldown_line(self) -> str:
        cooling = self.state.cooling
        if cooling is None:
            return ""
        return f"Cooldown: begun at step {cooling.step:,}, {min(cooling.done / (cooling.length or 1), 1):.0%} done."

    def chart(self) -> Chart:
        """The first group's recorded past, made sharp at each jump, and its planned rest."""
        state, events = self.state, self.state.history.events
        name = state.groups[0].name if state.groups else state.hyperparameter
        points = dict(state.history.samples)
        for event in (event for event in events if event["kind"] == "plateau_cut" and state.run.interval == "step"):
            points.setdefault(max(event["step"] - 1, 0), event["before"])
            points[event["step"]] = event["after"]
        steps = sorted(points)
        lines = [Line(f"{name}, past", steps, [points[step] for step in steps])]
        if self.track is not None and not self.no_future and self.track.unit == "step":
            lines += [Line(f"{name}, planned", rest.steps, rest.values, True) for rest in planned_lines(self.track, 1)]
        marks = [(event["step"], event["kind"].replace("_", " ")) for event in events]
        return Chart(describe_form(state.schedule), "step", lines, marks)


def _finite(value: object) -> object:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass
class Explanation:
    rules: list[_SavedRule]

    @classmethod
    def of(cls, checkpoint: str | Path) -> "Explanation":
        return cls([_SavedRule(*saved.read(state)) for state in read_states(checkpoint).values()])

    def as_json(self) -> dict[str, Any]:
        return {"rules": [rule.as_json() for rule in self.rules]}

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.rules))

    def save(self, path: str | Path) -> None:
        drawing.save(path, self._charts, self._rows)

    def _charts(self) -> list[Chart]:
        return [rule.chart() for rule in self.rules]

    def _rows(self) -> Iterator[list[object]]:
        yield ["line", "step", "value"]
        for line in (line for chart in self._charts() for line in chart.lines):
            yield from ([line.name, step, value] for step, value in zip(line.steps, line.values, strict=True))
