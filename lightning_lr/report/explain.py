"""`lightning-lr explain`: where a checkpoint's rules stand, and how they got there."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning_lr.compat  # noqa: F401 (checkpoints name its classes)
from lightning_lr.control import codec, describe, saved_search
from lightning_lr.control.adjustments.manual_scale import ManualScale
from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.controller import Controller
from lightning_lr.control.history import sentence
from lightning_lr.control.plateau import Plateau
from lightning_lr.report import drawing, text
from lightning_lr.report.checkpoints import read_states
from lightning_lr.report.drawing import Chart, Line
from lightning_lr.report.peak_search import PeakSearch
from lightning_lr.report.preview import planned_lines
from lightning_lr.report.track import Track
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.value import describe_form
from lightning_lr.trainer import checkpoint


class _ExplainedRule:
    def __init__(self, whole: checkpoint.Saved) -> None:
        self.saved = saved = whole.rule
        self.state = saved.state
        self.search = whole.search
        self.handed_to_swa = whole.handed_to_swa
        get = saved.state.adjustments.get
        self.cuts = get(PlateauCuts)
        self.scale = get(ManualScale)
        self.recovery = get(Recovery)
        self.plateau = None if saved.plateau is None else Plateau.from_dict(saved.plateau)
        self.track: Track | None = None
        self.no_future = "StochasticWeightAveraging sets the rate from here on." if self.handed_to_swa else ""
        try:
            plan = saved.plan_with(Schedule.from_dict(saved.schedule), self.plateau)
            self.track = Track(Controller(plan, saved.state), saved.run.end)
            self.track.at(self.track.start)
        except (TypeError, ValueError, NotImplementedError):
            self.track = None
            self.no_future = "The schedule is the user's own code, which is not run here, so its rest is not known."

    @property
    def readings_to_a_cut(self) -> int | None:
        readings = self.state.readings
        if self.plateau is None:
            return None
        return (
            readings.cooldown_counter
            + max(self.plateau.patience + 1 - readings.num_bad_readings, 1)
            + (readings.best is None)
        )

    def as_json(self) -> dict[str, Any]:
        state = self.state
        readings = self.state.readings
        plateau = self.plateau and {
            "rule": self.saved.plateau,
            "monitor": self.plateau.monitor,
            "best": readings.best,
            "waited": readings.num_bad_readings,
            "cuts": readings.num_cuts,
            "readings_to_a_cut": self.readings_to_a_cut,
            "scale": self.cuts.scale if self.cuts else 1.0,
        }
        events = [
            {**{key: _finite(value) for key, value in event.items()}, "sentence": sentence(event)}
            for event in state.history.events
        ]
        return {
            "hyperparameter": state.hyperparameter,
            "schedule": self.saved.schedule,
            "interval": self.saved.run.interval,
            "total_steps": self.saved.run.total_steps,
            "step": state.progress.step,
            "epoch": state.progress.epoch,
            "budget": self.saved.run.budget,
            "consumed": None if self.saved.run.budget is None else state.progress.consumed,
            "scale": self.scale.factor_at(state.progress) if self.scale else 1.0,
            "recovery": self.recovery and asdict(self.recovery),
            "peak_search": self.search and saved_search.encode(self.search),
            "values": {}
            if self.handed_to_swa
            else {group.name: self.saved.values[group.place] for group in state.groups},
            "peaks": {group.name: group.peak for group in state.groups},
            "plateau": plateau,
            "cooldown": codec.encode_cooling(self.saved.cooling),
            "events": events,
            "events_dropped": state.history.dropped,
        }

    def __str__(self) -> str:
        state = self.state
        total = self.saved.run.total_steps
        step = state.progress.step
        epoch = state.progress.epoch
        lines = [f"{state.hyperparameter}: {describe_form(self.saved.schedule)}"]
        if self.track is not None:
            lines.append(f"Plan: {describe.summary(self.track.controller.baseline)}.")
        lines.append(f"Reached step {step:,.0f}{f' of {total:,}' if total else ''}, in epoch {epoch}.")
        if (budget := self.saved.run.budget) is not None:
            lines.append(f"Consumed {state.progress.consumed:,.0f} of {budget:,.0f} {self.saved.run.interval}s.")
        if self.scale is not None:
            lines.append(f"The scale that was set during the run is {self.scale.factor_at(state.progress):.4g}.")
        if self.recovery is not None:
            lines.append(self.recovery.summary())
        lines += [line for line in (self._plateau_line(), self._cooldown_line(), self.no_future) if line]
        rows = [
            ["group", "peak", "value now"],
            *([g.name, f"{g.peak:.4g}", f"{self.saved.values[g.place]:.4g}"] for g in state.groups),
        ]
        events = [sentence(event) for event in state.history.events] or ["No events so far."]
        if state.history.dropped:
            events.append(f"{state.history.dropped} events from the middle of the run were not kept.")
        blocks = ["\n".join(map(text.paragraph, part)) for part in (lines, events)]
        groups = [] if self.handed_to_swa else [text.table(rows)]
        search = [] if self.search is None else [f"The peak search:\n{PeakSearch(**vars(self.search))}"]
        return "\n\n".join([blocks[0], *groups, *search, blocks[1]])

    def _plateau_line(self) -> str:
        readings = self.state.readings
        left = self.readings_to_a_cut
        if self.plateau is None or self.saved.cooling is not None:
            return ""
        if readings.exhausted:
            return f"Plateau: {self.plateau.monitor} has stalled after the last cut, which ended the run."
        if readings.best is None:
            return f"Plateau: no reading of {self.plateau.monitor} has counted yet."
        return (
            f"Plateau: the best {self.plateau.monitor} is {readings.best:.6g}, and {readings.num_bad_readings} of its "
            f"patience of {self.plateau.patience} is used. {left} more reading{'s' * (left != 1)} without "
            f"improvement will bring {'the end' if readings.num_cuts == self.plateau.max_cuts else 'a cut'}."
        )

    def _cooldown_line(self) -> str:
        cooling = self.saved.cooling
        if cooling is None:
            return ""
        share = min(cooling.done_at(self.state.progress) / (cooling.length or 1), 1)
        return f"Cooldown: begun at step {cooling.step:,}, {share:.0%} done."

    def chart(self) -> Chart:
        """The first group's recorded past, made sharp at each jump, and its planned rest."""
        state = self.state
        events = self.state.history.events
        name = state.groups[0].name if state.groups else state.hyperparameter
        points = dict(state.history.samples)
        for event in (
            event
            for event in events
            if event["kind"] in ("plateau_cut", "rewind") and self.saved.run.interval == "step"
        ):
            points.setdefault(max(event["step"] - 1, 0), event["before"])
            points[event["step"]] = event["after"]
        steps = sorted(points)
        lines = [Line(f"{name}, past", steps, [points[step] for step in steps])]
        if self.track is not None and not self.no_future and self.track.unit != "epoch":
            lines += [Line(f"{name}, planned", rest.steps, rest.values, True) for rest in planned_lines(self.track, 1)]
        unit = "step" if self.saved.run.budget is None else self.saved.run.interval
        marks = [
            (event["step"] if unit == "step" else event.get("consumed", 0), event["kind"].replace("_", " "))
            for event in events
        ]
        return Chart(describe_form(self.saved.schedule), unit, lines, marks)


def _finite(value: object) -> object:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass
class Explanation:
    rules: list[_ExplainedRule]

    @classmethod
    def of(cls, path: str | Path) -> "Explanation":
        return cls([_ExplainedRule(checkpoint.decode(state)) for state in read_states(path).values()])

    def as_json(self) -> dict[str, Any]:
        return {"rules": [rule.as_json() for rule in self.rules]}

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.rules))

    def save(self, path: str | Path) -> None:
        drawing.save(path, self._charts, self._rows)

    def _charts(self) -> list[Chart]:
        return [rule.chart() for rule in self.rules]

    def _rows(self) -> Iterator[list[object]]:
        yield ["line", self._charts()[0].unit, "value"]
        for line in (line for chart in self._charts() for line in chart.lines):
            yield from ([line.name, step, value] for step, value in zip(line.steps, line.values, strict=True))
