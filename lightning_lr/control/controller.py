"""The controller: a plan and the progress through it give every group's value."""

import copy
import math
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_lr.control.adjustments import A, Adjustments
from lightning_lr.control.adjustments.base import Adjustment, Carry, Turn
from lightning_lr.control.adjustments.cooling import Cooling
from lightning_lr.control.adjustments.group_warmups import GroupWarmups
from lightning_lr.control.adjustments.manual_scale import ManualScale
from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.adjustments.smoothing import Smoothing
from lightning_lr.control.baseline import Baseline
from lightning_lr.control.direction import Direction, doubt_of_a_stall, infer_direction
from lightning_lr.control.history import Event, first_value
from lightning_lr.control.plan import Group, Place, Plan
from lightning_lr.control.plateau import Plateau, Readings
from lightning_lr.control.progress import Progress
from lightning_lr.control.state import SavedRule, State
from lightning_lr.schedules.lengths import Length


class Decision(NamedTuple):
    """What a reading of the plateau rule's metric led to."""

    is_best: bool = False  # No earlier reading was as good, whatever the threshold.
    stalled: bool = False  # The patience ran out. Unless the rate is at its floor, a cut, a stop or a cooldown follows.
    event: Event | None = None
    cooldown_reason: str | None = None  # Set if the caller must start its cooldown.
    doubt: str | None = None  # Set if the first stall may come from a wrong mode.


class Controller:
    """Owns the state of one rule, and computes each group's value from it.

    Other code asks it questions and tells it events. It needs no optimizer, so the reports use it too.
    """

    def __init__(self, plan: Plan, state: State) -> None:
        self._state = state
        self.hyperparameter = state.hyperparameter
        self.set_plan(plan)

    # Questions.

    @property
    def progress(self) -> Progress:
        return self._state.progress

    @property
    def tick(self) -> float:
        return self._state.progress.tick(self.baseline.interval)

    @property
    def groups(self) -> list[Group]:
        return list(self._state.groups)

    @property
    def readings(self) -> Readings:
        return replace(self._state.readings)

    @property
    def events(self) -> list[Event]:
        return list(self._state.history.events)

    @property
    def event_count(self) -> int:
        """The number of events so far, with those that the history has dropped."""
        return len(self._state.history.events) + self._state.history.dropped

    @property
    def kept_warmup(self) -> float | None:
        return self._state.kept_warmup

    def adjustment(self, cls: type[A]) -> A | None:
        return self._state.adjustments.get(cls)

    def values(self, progress: Progress | None = None) -> list[float]:
        """Return the values at a progress, if nothing further happens. By default, those of the next update."""
        return self._values(progress or self._state.progress, 1.0)

    def start_values(self, turn: Turn, progress: Progress | None = None) -> dict[Place, float]:
        """Return the values that a turn starts from. They include only the adjustments that it absorbs."""
        values = self._state.adjustments.carried(turn, Carry.ABSORBED).applied_to(self.baseline)
        return dict(zip(self.baseline.places, values(progress or self.progress, 1.0), strict=True))

    def baseline_with(self, groups: list[Group]) -> Baseline:
        """Return the baseline that the rule would have with other groups."""
        return replace(self._state, groups=groups).baseline(self.plan)

    @property
    def ending(self) -> str | None:
        """Why the rule ends the run, if a cooldown or the plateau rule does."""
        if self.cooling is not None:
            return "cooldown" if self.cooling.ends_the_run else None
        return "plateau" if self._state.readings.exhausted else None

    def ignores_readings(self, progress: Progress | None = None) -> bool:
        """Say whether a reading would not count: in a cooldown, after the last stall, or until the warmup has ended."""
        return self.cooling is not None or self._state.readings.exhausted or self.is_warming_up(progress)

    def is_warming_up(self, progress: Progress | None = None) -> bool:
        """Say whether no update has followed the warmup yet."""
        progress = progress or self.progress
        tick = progress.tick(self.baseline.interval)
        warmup = self.baseline.curve.warmup
        return tick < warmup or (0 < warmup == tick and (self.baseline.interval != "epoch" or progress.between_epochs))

    def saved(self, progress: Progress) -> SavedRule:
        """Return a copy of the rule at a progress, which may be one batch ahead of the controller's own."""
        plan = self.plan
        curve = self.baseline.curve
        places = self.baseline.places
        values = curve_values = dict.fromkeys(places, 0.0)
        try:
            values = dict(zip(places, self.values(progress), strict=True))
            curve_values = self.start_values(Turn.SMOOTHING, progress)
        except Exception:  # A user's function that fails here must not cost them the checkpoint.
            pass
        state = replace(self._state, progress=progress, readings=self.readings, history=copy.copy(self._state.history))
        plateau = None if plan.plateau is None else plan.plateau.to_dict()
        length = None if curve.length == math.inf else curve.length
        form = plan.schedule.to_dict()
        return SavedRule(
            form, plateau, plan.run, state, curve.warmup, length, values, curve_values, plan.is_foreign, plan.peak
        )

    # Events.

    def record(self, kind: str, **details: Any) -> Event:
        return self._state.record(kind, **details)

    def withdraw(self, kind: str) -> None:
        """Drop the events of a kind, since no update has followed from them."""
        self._state.history.events = [event for event in self.events if event["kind"] != kind]

    def record_use(self, value: float) -> None:
        """Note the value that the first group uses now, for the picture of the run's past."""
        history = self._state.history
        progress = self._state.progress
        if progress.step >= history.next_sample:
            history.sample(progress.step, progress.step if self.plan.run.budget is None else progress.consumed, value)

    def set_plan(self, plan: Plan, *, keep_warmup: bool = False) -> None:
        """Take up a plan. With `keep_warmup`, a warmup that has ended keeps its length."""
        baseline = self._state.baseline(plan)
        if keep_warmup and self._state.warmed_up and baseline.curve.warmup not in (0, self.baseline.curve.warmup):
            self._state.kept_warmup = self.baseline.own_warmup
            baseline = self._state.baseline(plan)
        self.plan: Plan = plan
        self.baseline: Baseline = baseline
        self._set_adjustments(self._state.adjustments)

    def set_groups(self, groups: list[Group]) -> None:
        """Take up groups that were added, renamed or given another peak."""
        self._state.groups = groups
        self.set_plan(self.plan)

    def adjust(self, adjustment: Adjustment) -> None:
        """Add an adjustment, or replace the one of its class."""
        self._set_adjustments(self._state.adjustments.including(adjustment))

    def _set_adjustments(self, adjustments: Adjustments) -> None:
        self._state.adjustments = adjustments
        self._values = adjustments.applied_to(self.baseline)
        self.cooling: Cooling | None = adjustments.get(Cooling)

    def smooth(self, turn: Turn, smoothing: Smoothing | None) -> None:
        """Start a smoothing from the start values of a turn. With None, end the present smoothing."""
        adjustments = self._state.adjustments
        self._set_adjustments(
            adjustments.after(turn).including(smoothing) if smoothing else adjustments.without(Smoothing)
        )

    def advance(self, progress: Progress) -> None:
        """Move to a progress, and record the end of a warmup or a cooldown that lies on the way."""
        state = self._state
        state.progress = progress
        if self.cooling is not None:
            self.cool_to(self.cooling.done_at(progress))
        elif not state.warmed_up and 0 < (warmup := self.baseline.curve.warmup) <= self.tick:
            state.warmed_up = True
            event = state.record("warmup_end", value=first_value(self.baseline.at(warmup)))
            if self.baseline.interval == "step":  # The progress may have moved by many steps at once.
                event["step"] = math.ceil(warmup)
            if self.baseline.interval != self.plan.run.interval:  # The rest of a budget's curve starts here.
                state.kept_warmup = progress.consumed - state.origin.consumed
                self.set_plan(self.plan)

    def begin_cooldown(self, cooling: Cooling, reason: str) -> Event:
        self.adjust(cooling)
        return self._state.begin_cooldown(cooling, reason)

    def cool_to(self, done: float) -> None:
        """Move the cooldown on, so that `done` of its length has passed."""
        if self.cooling is not None and not self.cooling.finished:
            self.adjust(cooling := replace(self.cooling, done=max(done, self.cooling.done)))
            if cooling.finished:
                self.record("cooldown_end", value=first_value(self.values()))

    def observe(self, metric: float, *, cools: bool, direction: Direction | None = None) -> Decision:
        """Count a reading.

        Args:
            metric: The reading.
            cools: Whether the caller has a cooldown for when no cut is left to make.
            direction: What the caller knows of the metric. By default only its name can tell.
        """
        plateau = self.plan.plateau
        if plateau is None or self.ignores_readings():
            return Decision()
        direction = direction or infer_direction(plateau.monitor)
        mode = plateau.mode or (direction.mode if direction else None)
        self._state.readings = readings = self._state.readings.judged_by(mode or self._state.readings.mode)
        metric = plateau._averaged(metric, readings)
        best_before = readings.very_best
        num_bad_readings = plateau._count(metric, readings)
        decision = Decision(is_best=readings.very_best != best_before, stalled=num_bad_readings > 0)
        if not decision.stalled:
            return decision
        never_improved = readings.count == num_bad_readings + 1
        if plateau.mode is None and never_improved and readings.best is not None:
            decision = decision._replace(doubt=doubt_of_a_stall(plateau.monitor, direction, readings.best, metric))
        max_cuts = plateau.max_cuts if plateau.max_cuts is not None else 0 if cools else math.inf
        if readings.num_cuts < max_cuts:
            readings.num_cuts += 1
            return decision._replace(event=self._cut(plateau, metric, num_bad_readings))
        if cools:
            return decision._replace(cooldown_reason=f"the metric, at {metric:.6g}, has stopped improving")
        readings.exhausted = True
        details = {"monitor": plateau.monitor, "metric": metric, "cuts": readings.num_cuts}
        return decision._replace(event=self.record("plateau_stop", **details))

    def _cut(self, plateau: Plateau, metric: float, num_bad_readings: int) -> Event | None:
        """Reduce the rate. Return None if every group is already at its floor."""
        progress = self.progress
        peaks = self.baseline.peaks
        cuts = self.adjustment(PlateauCuts) or PlateauCuts()
        scales = cuts.scale, cuts.scale * plateau.factor
        if all(map(math.isclose, *(plateau._reduced(peaks, scale, peaks) for scale in scales))) and peaks:
            return None
        tried = (self._state.adjustments.including(PlateauCuts(scale)).applied_to(self.baseline) for scale in scales)
        before, after = (first_value(values(progress, 1.0)) for values in tried)
        is_held = self.baseline.interval == "epoch" and not progress.between_epochs
        self.adjust(PlateauCuts(scales[1], progress.epoch if is_held else None, cuts.scale_at(progress)))
        details = {"monitor": plateau.monitor, "metric": metric, "best": self._state.readings.best}
        return self.record("plateau_cut", **details, waited=num_bad_readings, before=before, after=after)

    def set_readings(self, readings: Readings) -> None:
        """Replace what the plateau rule remembers of its metric."""
        self._state.readings = readings

    def set_scale(self, factor: float, over: float) -> Event | None:
        """Set the user's scale. Return None if that scale is already in use, or already being approached."""
        scale = self.adjustment(ManualScale) or ManualScale()
        before = scale.factor_at(self.progress)
        if factor == scale.factor and (over or before == factor):
            return None
        self.adjust(ManualScale(factor, before, self.progress.step, over))
        return self.record("scale_set", before=before, after=factor, over=over)

    def count_skip(self, count: int) -> None:
        self.adjust(replace(self.adjustment(Recovery) or Recovery(), skipped=count))

    def rewind(self, factor: float, before: float, **details: Any) -> Event:
        """Lower the values for a rewind. `before` is the first group's value. The progress does not go back."""
        earlier = self.adjustment(Recovery) or Recovery()
        self.adjust(replace(earlier, scale=earlier.scale * factor, rewinds=earlier.rewinds + 1))
        return self.record("rewind", **details, before=before, after=before * factor)

    def undo_cuts(self, factor: float, **details: Any) -> Event:
        """Raise the values again by a factor that rewinds had lowered them by. The rewinds still count."""
        earlier = self.adjustment(Recovery) or Recovery()
        before = first_value(self.values())
        self.adjust(replace(earlier, scale=min(earlier.scale / factor, 1.0)))
        return self.record("cuts_undone", **details, before=before, after=first_value(self.values()))

    def start_group(self, group: Group, warmup: Length) -> Event:
        """Let a group that was added during the run join the curve, or the cooldown, where that stands."""
        if self.cooling is not None:
            start = {group.place: self.start_values(Turn.COOLDOWN)[group.place]}
            self.adjust(replace(self.cooling, start_values=self.cooling.start_values | start))
        if length := self.baseline.span.after(self.tick - self.baseline.origin).ticks(warmup):
            earlier = self.adjustment(GroupWarmups) or GroupWarmups({})
            self.adjust(GroupWarmups(earlier.spans | {group.place: (self.baseline.exact_tick(self.progress), length)}))
        return self.record("group_joined", group=group.name, peak=group.peak)
