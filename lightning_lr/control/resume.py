"""Continuing from saved state, under the same plan or another."""

import math
from copy import deepcopy
from dataclasses import replace
from typing import Any

from lightning_lr.control.controller import Controller, Plan
from lightning_lr.control.plateau import Plateau, PlateauProgress
from lightning_lr.control.state import Group, State
from lightning_lr.schedules.base import Schedule, resolve
from lightning_lr.schedules.run import Run, Span, UnknownLengthError
from lightning_lr.schedules.value import describe_form

ON_CHANGE = ("follow", "smooth", "keep")
_PEAKS_NAMED = 3


def needs(schedule: Schedule, run: Run) -> bool:
    """Whether the schedule asks for something that `run` does not know."""
    try:
        schedule._curve(Span.of(run))
    except UnknownLengthError:
        return True
    return False


def needs_total(plan: Plan) -> bool:
    return needs(plan.schedule, replace(plan.run, total_steps=None, total_epochs=None))


def resume(plan: Plan, groups: list[Group], saved: State, on_change: str) -> tuple[Controller, str | None]:
    """The controller that continues `saved`, and a warning where the launched `plan` or `groups` differ."""
    before = {group.place: group for group in saved.groups}
    new_peaks = {
        group.place: group for group in groups if group.place in before and not _same_peak(group, before[group.place])
    }
    launched = plan.new_state(saved.hyperparameter, groups)
    curve_changes = _curve_changes(plan, launched, saved) + _peak_changes(new_peaks, before)
    changes = curve_changes + _plateau_changes(launched, saved)

    state = deepcopy(replace(saved, groups=[before.get(group.place, group) for group in groups]))
    if changes and on_change == "keep":
        plan = _saved_plan(plan, launched, saved)
    else:
        _follow(state, launched, saved, new_peaks)
        if curve_changes:
            state.smooth_since = None
            state.kept_warmup = _warmup_to_keep(plan, saved)
    controller = Controller(plan, state)
    if not changes or not state.groups:
        return controller, None

    if on_change == "smooth" and state.cooling is None:
        _smooth(controller, saved)
    shown = next((i for i, group in enumerate(state.groups) if group.place in new_peaks), 0)
    old, new = before.get(state.groups[shown].place), controller.values()[shown]
    was = new if old is None else old.value
    state.record("plan_change", changes=changes, on_change=on_change, before=was, after=new)
    return controller, (
        f"The plan differs from the one saved at step {saved.step:.0f}: {'; '.join(changes)}. With "
        f"on_change={on_change!r}, {state.groups[shown].name} was {was:.4g} and is now {new:.4g}."
        f"{_outlook(controller, launched.run, on_change)}"
    )


def _warmup_to_keep(plan: Plan, saved: State) -> float | None:
    if not saved.warmed_up:
        return None
    old, new, ticks = saved.run, plan.run, saved.warmup
    if old.interval != new.interval:
        if not old.epoch_sizes:
            return min(ticks, saved.step if new.interval == "step" else saved.epoch)
        ticks = int(old.step_at(int(ticks)) if new.interval == "step" else old.epoch_at(int(ticks)))
    return None if resolve(plan.schedule, Span.of(new)).warmup in (0, ticks) else ticks


def _same_peak(group: Group, old: Group) -> bool:
    # A float32 tensor and a float hold one rate to seven digits.
    return math.isclose(group.launched, old.launched, rel_tol=1e-7) or math.isclose(group.peak, old.peak, rel_tol=1e-7)


def _curve_changes(plan: Plan, new: State, old: State) -> list[str]:
    changes = []
    if new.schedule != old.schedule:
        changes.append(f"the schedule was {describe_form(old.schedule)} and is {describe_form(new.schedule)}")
    if new.run.interval != old.run.interval:
        changes.append(f"the interval was {old.run.interval!r} and is {new.run.interval!r}")
    elif new.run.total != old.run.total and (changes or _moves_with_total(plan, old)):
        was, now = ("unknown" if run.total is None else f"{run.total} {run.interval}s" for run in (old.run, new.run))
        changes.append(f"the length was {was} and is {now}")
    if new.run.epoch_sizes != old.run.epoch_sizes and needs(plan.schedule, replace(plan.run, epoch_sizes=())):
        was, now = (" then ".join(str(size) for _, size in run.epoch_sizes) or "unknown" for run in (old.run, new.run))
        changes.append(f"the steps per epoch were {was} and are {now}")
    return changes


def _moves_with_total(plan: Plan, old: State) -> bool:
    if old.smooth_since is not None or needs_total(plan):
        return True
    # A user's function may do without the total, and still use it where it is given.
    curves = [plan.schedule._curve(Span.of(run)) for run in (old.run, plan.run)]
    return curves[0].at(old.tick, 1.0) != curves[1].at(old.tick, 1.0)


def _peak_changes(new_peaks: dict[tuple[int, int], Group], before: dict[tuple[int, int], Group]) -> list[str]:
    named = [f"the peak of {g.name} was {before[g.place].peak:.7g} and is {g.peak:.7g}" for g in new_peaks.values()]
    more = len(named) - _PEAKS_NAMED
    return named[:_PEAKS_NAMED] + ([f"{more} more peaks differ"] if more > 0 else [])


def _plateau_changes(new: State, old: State) -> list[str]:
    if new.plateau == old.plateau:
        return []
    return [f"the plateau rule was {describe_form(old.plateau)} and is {describe_form(new.plateau)}"]


def _saved_plan(plan: Plan, launched: State, saved: State) -> Plan:
    try:
        schedule = plan.schedule if launched.schedule == saved.schedule else Schedule.from_dict(saved.schedule)
        plateau = None if saved.plateau is None else Plateau.from_dict(saved.plateau)
    except (TypeError, ValueError) as error:
        raise ValueError(f'on_change="keep" cannot rebuild the saved plan, so use "follow". {error}') from error
    return Plan(schedule, plateau, saved.run)


def _follow(state: State, launched: State, saved: State, new_peaks: dict[tuple[int, int], Group]) -> None:
    state.schedule, state.plateau, state.run = launched.schedule, launched.plateau, launched.run
    for group in state.groups:
        if group.place in new_peaks:
            group.launched, group.peak = new_peaks[group.place].launched, new_peaks[group.place].peak
    if launched.plateau is None:
        state.plateau_progress = PlateauProgress()
    elif saved.plateau is not None and goal_of(launched.plateau) != goal_of(saved.plateau):
        state.plateau_progress = replace(state.plateau_progress, best=None, waited=0, readings=0)


def goal_of(plateau: dict[str, Any] | None) -> tuple[object, object]:
    """The monitor and the mode in a plateau rule's dict form."""
    arguments = (plateau or {}).get("init_args", {})
    return arguments.get("monitor"), arguments.get("mode")


def _smooth(controller: Controller, saved: State) -> None:
    state, tick = controller.state, controller.state.tick
    before = {group.place: group for group in saved.groups}
    pairs = zip(state.groups, controller.values(), strict=True)
    if all(math.isclose(before[g.place].value, value, rel_tol=1e-12) for g, value in pairs if g.place in before):
        if not _has_decayed(saved) or controller.curve.length == saved.length:
            return
    end = controller.smoothing_end(tick)
    if _has_decayed(saved) or end is None or end <= tick:
        cause = "the saved run had already decayed to its end" if _has_decayed(saved) else "no end lies ahead"
        raise ValueError(
            f'on_change="smooth" leads from the current value to the new plan\'s end, but {cause}. '
            'Use on_change="follow" to take up the new plan where the run stands.'
        )
    state.smooth_since = tick
    for group in state.groups:
        old = before.get(group.place)
        own_warmup = tick < group.joined + group.join_warmup
        if old is None or own_warmup:
            group.smooth_from = None
        else:  # Cuts that the new plan drops become part of the starting value.
            group.smooth_from = old.value if state.plateau is None else old.curve_value


def _has_decayed(saved: State) -> bool:
    ended = saved.length is not None and saved.tick >= saved.length
    return ended and any(group.curve_value != group.peak for group in saved.groups)


def _outlook(controller: Controller, launched: Run, on_change: str) -> str:
    state, end = controller.state, controller.curve.length
    unit = state.run.interval
    if state.cooling is not None:
        return " The cooldown goes on from the value in use."
    if on_change == "keep" and end is not None and (launched.total is None or end < launched.total):
        return f" The saved plan ends at {unit} {end:.0f}, and holds {controller.values_at(end)[0]:.4g} from there."
    held = f" The warmup has ended and keeps its {state.kept_warmup:.0f} {unit}s." if state.kept_warmup else ""
    others = " or ".join(repr(other) for other in ON_CHANGE if other != on_change)
    return f"{held} The other choices are {others}."
