"""The controller: a plan and the progress through it give every group's value."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

from lightning_lr.control.adjustments import Adjustment
from lightning_lr.control.adjustments.group_warmups import GroupWarmups
from lightning_lr.control.adjustments.manual_scale import ManualScale
from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.history import Event, first_value
from lightning_lr.control.plan import Group, Plan
from lightning_lr.control.plateau import Plateau
from lightning_lr.control.progress import Progress
from lightning_lr.control.state import State
from lightning_lr.schedules.lengths import Length


class Decision(NamedTuple):
    """What a reading led to."""

    improved: bool = False
    stalled: bool = False  # There was a cut or a stop, which `event` tells of, or the caller must start its cooldown.
    event: Event | None = None
    cooldown_reason: str | None = None


class Controller:
    """Computes each group's value from the plan and the progress. It needs no optimizer, so reports use it too."""

    def __init__(self, plan: Plan, state: State) -> None:
        self.state = state
        self.baseline = state.baseline(plan)

    @property
    def plan(self) -> Plan:
        return self.baseline.plan

    @property
    def tick(self) -> float:
        return self.state.progress.tick(self.baseline.interval)

    def values(self, progress: Progress | None = None) -> list[float]:
        """What an update uses at that progress, if nothing further happens. By default, the next update."""
        state, baseline = self.state, self.baseline
        progress = progress or state.progress
        tick, cuts = progress.tick(baseline.interval), state.cuts
        adjustments: tuple[Adjustment | None, ...]
        if state.cooling is not None:  # The curve rests, and a user's function need not work this far.
            values, adjustments = baseline.peaks, (state.cooling, state.scale, state.recovery)
        elif state.restart or state.smoothing or state.group_warmups or (cuts and baseline.has_floor):
            values = baseline.curve.values(tick, baseline.peaks)
            adjustments = state.restart, state.smoothing, state.group_warmups, cuts, state.scale, state.recovery
        else:  # Plain factors. `make bench` misses its targets with a further pass over the groups.
            factor = cuts.scale_at(progress) if cuts else 1.0
            if state.scale:
                factor *= state.scale.factor_at(progress)
            if state.recovery:
                factor *= state.recovery.scale
            return baseline.curve.values(tick, baseline.peaks, factor)
        for adjustment in adjustments:
            if adjustment is not None:
                values = adjustment.apply(values, progress, baseline)
        return values

    def without(self, *adjustments: str) -> "Controller":
        """A view of the same rule that leaves those adjustments out."""
        view = copy.copy(self)
        view.state = replace(self.state, **dict.fromkeys(adjustments))  # type: ignore[arg-type]
        return view

    def unscaled(self) -> "Controller":
        return self.without("scale", "recovery")

    def uncut_values(self, progress: Progress) -> list[float]:
        return self.unscaled().without("cuts", "cooling").values(progress)

    def advance(self, progress: Progress) -> None:
        """Take up that progress, and record the end of a warmup or cooldown that it has passed."""
        state = self.state
        state.progress = progress
        if state.cooling is not None:
            self.cool_to(state.cooling.done_at(progress))
        elif not state.warmed_up and 0 < (warmup := self.baseline.curve.warmup) <= self.tick:
            state.warmed_up = True
            event = state.record("warmup_end", value=first_value(self.baseline.at(warmup)))
            if self.baseline.interval == "step":  # The progress may have leapt.
                event["step"] = math.ceil(warmup)
            if self.baseline.interval != self.plan.run.interval:  # The rest of a budget's curve starts here.
                state.kept_warmup = progress.consumed - (state.restart.origin.consumed if state.restart else 0)
                self.baseline = state.baseline(self.plan)

    def cool_to(self, done: float) -> None:
        cooling = self.state.cooling
        if cooling is not None and not cooling.finished:
            cooling.done = max(done, cooling.done)
            if cooling.finished:
                self.state.record("cooldown_end", value=first_value(self.values()))

    @property
    def _may_change_now(self) -> bool:
        """False while a value is held through an epoch."""
        return self.baseline.interval != "epoch" or self.state.progress.between_epochs

    def ignores_readings(self, progress: Progress) -> bool:
        """In a cooldown, after the last stall, and up to and including the end of the warmup."""
        tick, warmup = progress.tick(self.baseline.interval), self.baseline.curve.warmup
        if self.state.cooling is not None or self.state.readings.exhausted or tick < warmup:
            return True
        return 0 < warmup == tick and (self.baseline.interval != "epoch" or progress.between_epochs)

    def observe(self, metric: float, *, cools: bool) -> Decision:
        """Count a reading. `cools` says that the caller has a cooldown for when no cut is left to make."""
        plateau, readings = self.plan.plateau, self.state.readings
        if plateau is None or self.ignores_readings(self.state.progress):
            return Decision()
        metric, best = plateau._averaged(metric, readings), readings.best
        if not (num_bad_readings := plateau._count(metric, readings)):
            return Decision(improved=readings.best != best)
        max_cuts = plateau.max_cuts if plateau.max_cuts is not None else 0 if cools else math.inf
        if readings.num_cuts < max_cuts:
            readings.num_cuts += 1
            event = self._cut(plateau, metric, num_bad_readings)
            return Decision(stalled=event is not None, event=event)
        if cools:
            return Decision(stalled=True, cooldown_reason=f"the metric, at {metric:.6g}, has stopped improving")
        readings.exhausted = True
        details = {"monitor": plateau.monitor, "metric": metric, "cuts": readings.num_cuts}
        return Decision(stalled=True, event=self.state.record("plateau_stop", **details))

    def _cut(self, plateau: Plateau, metric: float, num_bad_readings: int) -> Event | None:
        """Unless every group is at its floor."""
        state, peaks = self.state, self.baseline.peaks
        cuts = state.cuts or PlateauCuts()
        scales = cuts.scale, cuts.scale * plateau.factor
        if all(map(math.isclose, *(plateau._reduced(peaks, scale, peaks) for scale in scales))) and peaks:
            return None
        held_epoch = None if self._may_change_now else state.progress.epoch
        state.cuts = PlateauCuts(scales[1], held_epoch, cuts.scale_at(state.progress))
        values = self.uncut_values(state.progress)
        before, after = (first_value(plateau._reduced(values, scale, peaks)) * state.scale_in_use for scale in scales)
        details = {"monitor": plateau.monitor, "metric": metric, "best": state.readings.best}
        return state.record("plateau_cut", **details, waited=num_bad_readings, before=before, after=after)

    def set_scale(self, factor: float, over: float) -> Event | None:
        """A state and not a command: asking for the scale in use, or the one under way, changes nothing."""
        state, before = self.state, self.state.manual_scale
        target = state.scale.factor if state.scale else 1.0
        if factor == target and (over or before == factor):
            return None
        state.scale = ManualScale(factor, before, state.progress.step, over)
        return state.record("scale_set", before=before, after=factor, over=over)

    def note_skip(self, count: int, reason: str | None) -> Event | None:
        """Without a reason it is only counted, so that skips cannot crowd the other events out."""
        self.state.recovery = replace(self.state.recovery or Recovery(), skipped=count)
        return None if reason is None else self.state.record("skip", count=count, reason=reason)

    def rewind(self, to_step: float, factor: float, reason: str) -> Event:
        """The rate's part in it. The clock goes on."""
        state, earlier, before = self.state, self.state.recovery or Recovery(), first_value(self.values())
        state.recovery = replace(earlier, scale=earlier.scale * factor, rewinds=earlier.rewinds + 1)
        return state.record("rewind", to_step=to_step, before=before, after=before * factor, reason=reason)

    def set_groups(self, groups: list[Group]) -> None:
        """For groups that were added or given another peak."""
        self.state.groups = groups
        self.baseline = self.state.baseline(self.plan)

    def start_group(self, group: Group, warmup: Length) -> Event:
        """Let a group that was added during the run take up the curve where it stands."""
        state, tick = self.state, self.tick
        if length := self.baseline.span.after(tick - self.baseline.origin).ticks(warmup):
            earlier = state.group_warmups.spans if state.group_warmups else {}
            state.group_warmups = GroupWarmups(earlier | {group.place: (tick, length)})
        if state.cooling is not None:
            uncooled = self.unscaled().without("cooling").values()
            state.cooling.start_values[group.place] = uncooled[self.baseline.places.index(group.place)]
        return state.record("group_joined", group=group.name, peak=group.peak)
