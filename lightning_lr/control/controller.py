"""The controller: a plan and the progress through it give every group's value."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lightning_lr.control.cooldown import Cooling
from lightning_lr.control.history import Event, first_value
from lightning_lr.control.plateau import Plateau
from lightning_lr.control.state import Group, State
from lightning_lr.schedules.base import Schedule, resolve
from lightning_lr.schedules.curves import Curve, InPeak
from lightning_lr.schedules.lengths import Length
from lightning_lr.schedules.run import Run, Span

_PHASES_IN_A_LINE = 8


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    plateau: Plateau | None
    run: Run

    def new_state(self, hyperparameter: str, groups: list[Group]) -> State:
        plateau = None if self.plateau is None else self.plateau.to_dict()
        return State(hyperparameter, self.schedule.to_dict(), plateau, self.run, groups)


class Controller:
    """`notes` are for the caller to warn of."""

    def __init__(self, plan: Plan, state: State) -> None:
        self.plan, self.state = plan, state
        self._span = Span.of(plan.run, state.groups[0].peak if state.groups else 1.0, state.kept_warmup)
        self.curve: Curve = resolve(plan.schedule, self._span)
        state.warmup, state.length = self.curve.warmup, self.curve.length
        self.regroup()
        self.notes = [*dict.fromkeys(self._span.notes), *self.doubts_about(state.groups)]

    def doubts_about(self, groups: list[Group]) -> list[str]:
        if groups and not any(group.peak for group in groups):
            return [f"{groups[0].name} has a peak of 0, and so stays 0. Give the optimizer its peak value."]
        end = getattr(self.plan.schedule, "end_value", None) or 0.0
        if self.curve.length is not None and self.curve.in_peak is not InPeak.PROPORTIONAL:
            end = self.curve.at(self.curve.length, 0.0)
        lowest = min((group for group in groups if group.peak), key=lambda group: group.peak, default=None)
        if self.state.hyperparameter != "lr" or lowest is None or end <= lowest.peak:
            return []
        return [
            f"end_value={end:.4g} lies above the peak of {lowest.name} ({lowest.peak:.4g}), so that rate rises "
            "instead of falling. Use end_factor, which is relative to each group's peak."
        ]

    def regroup(self) -> None:
        """Call after changing the groups."""
        groups = self.state.groups
        self.peaks = [group.peak for group in groups]
        self._joining_until = max((g.joined + g.join_warmup for g in groups if g.join_warmup), default=0)
        self._stretch_from: float = 0
        self._stretch: tuple[float, Callable[[float], float] | None] = (0, None)
        # One evaluation of the curve serves all groups if it is proportional to the peak, or there is one group.
        self._one_peak, self.weights = 1.0, self.peaks
        if self.curve.in_peak:
            self._one_peak, self.weights = self.peaks[0] if len(groups) == 1 else 0.0, [1.0]

    def shortcut(self) -> tuple[float, Callable[[float], float] | None]:
        """Where there is one, a function of the tick that gives the values when multiplied by `weights`,
        and the tick up to which it does."""
        state = self.state
        tick = state.tick
        altered = state.plateau_progress.scale_in_use != 1 or state.cooling or state.smooth_since is not None
        if altered or not self._one_peak or tick < self._joining_until:
            return tick, None
        if not self._stretch_from <= tick < self._stretch[0]:
            self._stretch_from, self._stretch = tick, self.curve.stretch(tick, self._one_peak)
        return self._stretch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stretch": (0, None)}

    def values(self) -> list[float]:
        """What the next update uses."""
        state = self.state
        if state.cooling is not None:
            return self.cooled(state.cooling)
        _, factor = self.shortcut()
        if factor is None:
            return self.values_at(state.tick)
        share = factor(state.tick)
        return [share * weight for weight in self.weights]

    def cooled(self, cooling: Cooling) -> list[float]:
        share = cooling.factor()
        return [share * (group.cool_from or 0.0) for group in self.state.groups]

    def values_at(self, tick: float) -> list[float]:
        """The values at any tick, if no further cut and no cooldown were to come."""
        values = self.curve_values(tick)
        scale = self.state.plateau_progress.scale_in_use
        if scale == 1 or self.plan.plateau is None:
            return values
        return self.plan.plateau._reduced(values, scale)

    def curve_values(self, tick: float) -> list[float]:
        values = self.curve.values(tick, self.peaks)
        if self.state.smooth_since is not None:
            values = self._smoothed(tick, self.state.smooth_since, values)
        if tick < self._joining_until:
            for index, group in enumerate(self.state.groups):
                if group.join_warmup and tick < group.joined + group.join_warmup:
                    values[index] *= max(tick - group.joined, 0) / group.join_warmup
        return values

    def smoothing_end(self, since: float) -> float | None:
        """The tick by which a smoothed change has met the new curve."""
        if since < self.curve.warmup:
            return self.curve.warmup
        return self.plan.run.total if self.curve.length is None else self.curve.length

    def _smoothed(self, tick: float, since: float, values: list[float]) -> list[float]:
        """The gap to the new curve closes as that curve nears its end, or evenly where it is flat."""
        end = self.smoothing_end(since)
        if end is None or tick >= end:
            return values
        firsts, lasts = self.curve.values(since, self.peaks), self.curve.values(end, self.peaks)
        smoothed = []
        for group, value, first, last in zip(self.state.groups, values, firsts, lasts, strict=True):
            start = first if group.smooth_from is None else group.smooth_from
            left = (end - tick) / (end - since) if first == last else (value - last) / (first - last)
            moved = value + (start - first) * min(max(left, 0.0), 1.0)
            smoothed.append(start if tick == since else min(max(moved, 0.0), max(start, value, group.peak)))
        return smoothed

    def advance(self, step: float, *, epoch_ended: bool = False) -> None:
        state = self.state
        state.step = step
        if epoch_ended:
            state.epoch, state.epoch_start = state.epoch + 1, step
            state.plateau_progress.scale_in_use = state.plateau_progress.scale
        if state.cooling is not None:
            if state.cooling.second is None:
                self.cool_to(step - state.cooling.step)
        elif not state.warmed_up and 0 < state.warmup <= state.tick:
            state.warmed_up = True
            event = state.record("warmup_end", value=first_value(self.curve.values(state.warmup, self.peaks)))
            if state.run.interval == "step":  # `ScheduledLR` may report its steps long after.
                event["step"] = math.ceil(state.warmup)

    @property
    def ignores_readings(self) -> bool:
        """In a cooldown, and up to and including the end of the warmup."""
        state = self.state
        if state.cooling is not None or state.tick < state.warmup:
            return True
        return 0 < state.warmup == state.tick and (state.run.interval == "step" or self._between_epochs)

    @property
    def _between_epochs(self) -> bool:
        return self.state.step == self.state.epoch_start

    def read(self, metric: float) -> int:
        """Count a reading. Where a cut is due, return how many were waited, and otherwise 0."""
        if self.plan.plateau is None or self.ignores_readings:
            return 0
        return self.plan.plateau._read(metric, self.state.plateau_progress)

    def cut(self, metric: float, waited: int) -> Event | None:
        """Make the cut that `read` found due, unless every group is at its floor."""
        plateau, progress = self.plan.plateau, self.state.plateau_progress
        assert plateau is not None
        old, new = progress.scale, progress.scale * plateau.factor
        if plateau._reduced(self.peaks, old) == plateau._reduced(self.peaks, new):
            return None
        progress.scale = new
        if self.state.run.interval == "step" or self._between_epochs:
            progress.scale_in_use = new
        values = self.curve_values(self.state.tick)
        before, after = (first_value(plateau._reduced(values, scale)) for scale in (old, new))
        details = {"monitor": plateau.monitor, "metric": metric, "best": progress.best, "waited": waited}
        return self.state.record("plateau_cut", **details, before=before, after=after)

    def join(self, group: Group, warmup: Length = 0) -> Event:
        """Take on a group where the run stands."""
        tick = self.state.tick
        group.joined, group.join_warmup = tick, self._span.after(tick).ticks(warmup)
        self.state.groups.append(group)
        self.regroup()
        if self.state.cooling is not None:
            group.cool_from = self.values_at(tick)[-1]
        return self.state.record("group_joined", group=group.name, peak=group.peak)

    def cool_to(self, done: float) -> None:
        cooling = self.state.cooling
        if cooling is not None and not cooling.finished:
            cooling.done = max(done, cooling.done)
            if cooling.finished:
                self.state.record("cooldown_end", value=first_value(self.values()))

    def state_dict(self) -> dict[str, Any]:
        try:
            values = zip(self.values(), self.curve_values(self.state.tick), strict=True)
        except Exception:  # A user's function that fails here must not cost them the checkpoint.
            return self.state.to_dict()
        for group, (value, curve_value) in zip(self.state.groups, values, strict=True):
            group.value, group.curve_value = value, curve_value
        return self.state.to_dict()

    def position(self, tick: float) -> int:
        """A tick as a step. Epochs of unknown size stay epochs."""
        run = self.plan.run
        return int(run.step_at(math.ceil(tick))) if run.interval != run.unit else math.ceil(tick)

    def stretches(self, most: int, end: int | None) -> list[tuple[str, int, int | None]]:
        """The name, start and end of the phases before `end`. Those after the first `most` count as one."""
        phases = [(phase.name, self.position(phase.start)) for phase in islice(self.curve.phases(), most + 1)]
        phases[most:] = [("and so on", start) for _, start in phases[most:]]
        phases = [(name, start) for name, start in phases if end is None or start < max(end, 1)]
        ends = [*(start for _, start in phases[1:]), end]
        return [(name, start, stop) for (name, start), stop in zip(phases, ends, strict=False)]

    def summary(self) -> str:
        run = self.plan.run
        phases = ", ".join(
            f"{name} from {start}" if end is None else f"{name} {start}-{end}"
            for name, start, end in self.stretches(_PHASES_IN_A_LINE, run.end)
        )
        length = f"{run.unit}s with no known end" if run.end is None else f"{run.end} {run.unit}s"
        return f"{length}{', held through each epoch' if run.interval == 'epoch' else ''}: {phases}"
