"""Continues a rule from its saved state, under the same plan or another."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_lr.control.adjustments.base import Turn
from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.adjustments.restart import Restart
from lightning_lr.control.adjustments.smoothing import Smoothing
from lightning_lr.control.controller import Controller
from lightning_lr.control.plan import Group, Place, Plan
from lightning_lr.control.plateau import Plateau, Readings
from lightning_lr.control.progress import Progress
from lightning_lr.control.resize import kept_in_epochs
from lightning_lr.control.state import SavedRule, State
from lightning_lr.schedules.base import Schedule, resolve
from lightning_lr.schedules.checks import options_of
from lightning_lr.schedules.choices import OnChange
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.span import Span
from lightning_lr.schedules.value import describe_form

_GROUPS_NAMED = 3


def resume(
    plan: Plan, groups: list[Group], saved: SavedRule, on_change: str, ownership_changes: Sequence[str] = ()
) -> tuple[Controller, str | None]:
    """Return the controller that continues `saved`, and a warning if the launched `plan` or `groups` differ."""
    before = {group.place: group for group in saved.state.groups}
    new_peaks = {g.place: g for g in groups if g.place in before and not _same_peak(g, before[g.place])}
    curve_changes = _curve_changes(plan, saved) + _peak_changes(new_peaks, before)
    changes = [*curve_changes, *_plateau_changes(plan, saved), *ownership_changes]

    launched_run = plan.run
    state = replace(
        saved.state, groups=[replace(before.get(g.place, g), settings=g.settings, is_late=g.is_late) for g in groups]
    )
    if changes and on_change == "keep":
        plan = _saved_plan(plan, saved)
    else:
        state = replace(state, groups=[new_peaks.get(group.place, group) for group in state.groups])
        state = _with_plateau_followed(state, plan, saved)
        if curve_changes and on_change == "restart" and (saved.cooling is None or saved.cooling.finished):
            state = restarted(state, plan, saved.start_values(Turn.RESTART))
        elif curve_changes:
            left = state.adjustments.without(Smoothing)
            left = left if plan.run.interval == saved.run.interval else left.without(Restart)
            state = replace(state, adjustments=left, kept_warmup=_warmup_to_keep(plan, saved))
    controller = Controller(plan, state)
    if not changes or not groups:
        return controller, None

    if on_change == "smooth" and controller.cooling is None and (smoothing := _smoothing(controller, saved)):
        controller.smooth(Turn.SMOOTHING, smoothing)
    shown = next(
        (index for index, group in enumerate(state.groups) if group.place in new_peaks or group.place not in before), 0
    )
    new = controller.values()[shown]
    old = saved.values.get(state.groups[shown].place, new)
    controller.record("plan_change", changes=changes, on_change=on_change, before=old, after=new)
    return controller, (
        f"The plan differs from the one saved at step {state.progress.step:.0f}: {'; '.join(changes)}. With "
        f"on_change={on_change!r}, {state.groups[shown].name} was {old:.4g} and is now {new:.4g}."
        f"{_outlook(controller, launched_run, on_change)}"
    )


def restarted(state: State, plan: Plan, start_values: dict[Place, float]) -> State:
    """Return the state with the schedule started again, over what is left of the run."""
    if plan.run.total is not None and state.progress.tick(plan.run.interval) >= plan.run.total:
        raise ValueError(
            'on_change="restart" runs the schedule over the rest of the run, and none is left: raise its limit.'
        )
    adjustments = state.adjustments.after(Turn.RESTART).including(Restart(replace(state.progress), start_values))
    return replace(state, warmed_up=False, kept_warmup=None, readings=Readings(), adjustments=adjustments)


def _warmup_to_keep(plan: Plan, saved: SavedRule) -> float | None:
    if not saved.state.warmed_up:
        return None
    old = saved.run
    new = plan.run
    ticks = saved.warmup
    if saved.state.origin.step and old.interval == new.interval:
        return ticks - saved.state.origin.tick(old.interval)
    if old.interval != new.interval:
        if old.budget is not None or new.budget is not None:
            return None
        if not old.epoch_sizes:
            return min(ticks, saved.state.progress.tick(new.interval))
        ticks = int(old.step_at(int(ticks)) if new.interval == "step" else old.epoch_at(int(ticks)))
    return None if resolve(plan.schedule, Span.of(new)).warmup in (0, ticks) else ticks


def _same_peak(group: Group, old: Group) -> bool:
    """Say whether a group keeps its saved peak. A peak from the LR finder stays while the code has not changed."""
    # A float32 tensor and a float hold one rate to seven digits.
    unchanged_code = group.peak == group.launched and math.isclose(group.launched, old.launched, rel_tol=1e-7)
    return unchanged_code or math.isclose(group.peak, old.peak, rel_tol=1e-7)


def _curve_changes(plan: Plan, saved: SavedRule) -> list[str]:
    changes = []
    form = plan.schedule.to_dict()
    if form != saved.schedule:
        changes.append(f"the schedule was {describe_form(saved.schedule)} and is {describe_form(form)}")
    if plan.run.interval != saved.run.interval:
        return [*changes, f"the interval was {saved.run.interval!r} and is {plan.run.interval!r}"]
    return changes + run_changes(plan, saved.run, saved.tick, bool(changes or saved.state.adjustments.get(Smoothing)))


def run_changes(plan: Plan, old: Run, tick: float, total_matters: bool) -> list[str]:
    """List in words how the plan's run differs from `old`, as far as that moves the curve."""
    changes, new = [], plan.run
    if new.planned.total != old.planned.total and (total_matters or plan.needs_total or _moves(plan, old, tick)):
        was, now = ("unknown" if run.total is None else f"{run.total:.15g} {run.interval}s" for run in (old, new))
        changes.append(f"the length was {was} and is {now}")
    if new.planned.epoch_sizes != old.planned.epoch_sizes and plan.needs_epoch_sizes:
        changes.append(describe_sizes(old, new))
    return changes


def describe_sizes(old: Run, new: Run) -> str:
    was, now = (" then ".join(str(size) for _, size in run.epoch_sizes[-4:]) or "unknown" for run in (old, new))
    return f"the steps per epoch were {was} and are {now}"


def _moves(plan: Plan, old: Run, tick: float) -> bool:
    """Say whether another total moves the curve. A user's function may use the total without needing it."""
    if not plan.schedule._may_use_total:
        return False
    if plan.needs_epoch_sizes:
        old = replace(old, epoch_sizes=plan.run.epoch_sizes)
    before, after = (plan.schedule._curve(Span.of(run)) for run in (old, plan.run))
    try:
        return before.at(tick, 1.0) != after.at(tick, 1.0)
    except Exception:  # It need not work beyond the last step. If it is needed, it fails again.
        return False


def _peak_changes(new_peaks: dict[Place, Group], before: dict[Place, Group]) -> list[str]:
    return a_few(
        [f"the peak of {g.name} was {before[g.place].peak:.7g} and is {g.peak:.7g}" for g in new_peaks.values()]
    )


def a_few(changes: list[str]) -> list[str]:
    """Shorten a list of changes, so that one line is enough for hundreds of groups."""
    more = len(changes) - _GROUPS_NAMED
    return changes[:_GROUPS_NAMED] + ([f"and the same for {more} more groups"] if more > 0 else [])


def _plateau_changes(plan: Plan, saved: SavedRule) -> list[str]:
    form = None if plan.plateau is None else plan.plateau.to_dict()
    if form in (saved.plateau, _with_mode(saved.plateau, saved.state.readings.mode)):
        return []
    return [f"the plateau rule was {describe_form(saved.plateau)} and is {describe_form(form)}"]


def _with_mode(plateau: dict[str, Any] | None, mode: str) -> dict[str, Any] | None:
    """Spell out the mode that a rule's dict form leaves open."""
    return plateau and plateau | {"init_args": {"mode": mode} | plateau.get("init_args", {})}


def _saved_plan(plan: Plan, saved: SavedRule) -> Plan:
    try:
        schedule = plan.schedule if plan.schedule.to_dict() == saved.schedule else Schedule.from_dict(saved.schedule)
        plateau = None if saved.plateau is None else Plateau.from_dict(saved.plateau)
    except (TypeError, ValueError) as error:
        raise ValueError(f'on_change="keep" cannot rebuild the saved plan, so use "follow". {error}') from error
    kept = saved.plan_with(schedule, plateau)
    old = saved.run
    if plan.run.stretch is not None and old.total_epochs and old.total_steps == old.step_at(old.total_epochs):
        resized = Run.limited(None, old.total_epochs, plan.run.epoch_sizes, old.interval)
        kept = kept_in_epochs(replace(kept, run=resized), saved, ends_by_epochs=True)
    return replace(kept, is_foreign=plan.is_foreign) if schedule is plan.schedule else kept


def _with_plateau_followed(state: State, plan: Plan, saved: SavedRule) -> State:
    readings = state.readings
    if plan.plateau is None:
        return replace(state, readings=Readings(), adjustments=state.adjustments.without(PlateauCuts))
    if saved.plateau is not None and monitor_of(plan.plateau.to_dict()) != monitor_of(saved.plateau):
        readings = readings.without_history()
    elif plan.plateau.max_cuts is None or plan.plateau.max_cuts > readings.num_cuts:
        readings = replace(readings, exhausted=False)
    return replace(state, readings=readings.judged_by(plan.plateau.mode or readings.mode))


def monitor_of(plateau: dict[str, Any] | None) -> object:
    """Return the monitor from the dict form of a plateau rule. It is None for the default."""
    return (plateau or {}).get("init_args", {}).get("monitor")


def _smoothing(controller: Controller, saved: SavedRule) -> Smoothing | None:
    baseline = controller.baseline
    tick = controller.tick
    pairs = zip(baseline.places, controller.values(), strict=True)
    no_jump = all(math.isclose(saved.values.get(place, value), value, rel_tol=1e-12) for place, value in pairs)
    if no_jump and (not _has_decayed(saved) or baseline.curve.length == saved.length):
        return None
    values = saved.curve_values
    cuts = saved.state.adjustments.get(PlateauCuts)
    if cuts and saved.plateau and controller.plan.plateau is None:  # The start values take the dropped cuts over.
        peaks = {group.place: group.peak for group in saved.state.groups}
        uncut = [values.get(place, 0.0) for place in peaks]
        scale = cuts.scale_at(controller.progress)
        cut = Plateau.from_dict(saved.plateau)._reduced(uncut, scale, list(peaks.values()))
        values = values | {place: value for place, value in zip(peaks, cut, strict=True) if place in values}
    smoothing = Smoothing(tick, values)
    end = smoothing.end(baseline)
    if _has_decayed(saved) or end is None or end <= tick:
        cause = "the saved run had already decayed to its end" if _has_decayed(saved) else "no end lies ahead"
        raise ValueError(
            f'on_change="smooth" leads from the current value to the new plan\'s end, but {cause}. '
            'Use on_change="follow" to take up the new plan where the run stands.'
        )
    return smoothing


def _has_decayed(saved: SavedRule) -> bool:
    ended = saved.length is not None and saved.tick >= saved.length
    return ended and any(saved.curve_values.get(g.place, g.peak) != g.peak for g in saved.state.groups)


def _outlook(controller: Controller, launched: Run, on_change: str) -> str:
    end = controller.baseline.curve.length
    unit = controller.baseline.interval
    restart = controller.adjustment(Restart)
    warmup = controller.kept_warmup
    if controller.cooling is not None:
        return " The cooldown goes on from the value in use."
    if on_change == "keep" and end is not None and (launched.total is None or end < launched.total):
        last = controller.values(Progress.at_tick(end))[0]
        return f" The saved plan ends at {unit} {end:.0f}, and holds {last:.4g} from there."
    if on_change == "restart" and restart is not None and restart.origin == controller.progress:
        return " The schedule starts again from here."
    held = f" The warmup has ended and keeps its {warmup:.0f} {unit}s." if warmup else ""
    others = " or ".join(repr(other) for other in options_of(OnChange) if other != on_change)
    return f"{held} The other choices are {others}."
