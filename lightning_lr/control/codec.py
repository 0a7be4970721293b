"""The saved format, written out. Nothing else knows its keys, so the objects are free to change.

Version 2 is version 1 with further entries, each of which is left out where it is not in use. A new one
needs no new version if a release that ignores it still uses the right rates.
"""

import copy
import math
from dataclasses import replace
from typing import Any

from lightning_lr.control.adjustments.cooling import Cooling
from lightning_lr.control.adjustments.group_warmups import GroupWarmups
from lightning_lr.control.adjustments.manual_scale import ManualScale
from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.adjustments.restart import Restart
from lightning_lr.control.adjustments.smoothing import Smoothing
from lightning_lr.control.controller import Controller
from lightning_lr.control.fields import Fields, damaged
from lightning_lr.control.history import History, sentence
from lightning_lr.control.plan import Group, Place
from lightning_lr.control.plateau import Readings
from lightning_lr.control.progress import Progress
from lightning_lr.control.state import SavedRule, State
from lightning_lr.schedules.checks import brief, options_of
from lightning_lr.schedules.choices import DecayShape
from lightning_lr.schedules.lengths import BUDGET_UNITS
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.value import check_form, describe_form, is_form

VERSION = 2


def encode(controller: Controller, progress: Progress) -> dict[str, Any]:
    """The rule at that progress, which may be a batch ahead of the controller's own. It changes nothing."""
    state, plan, curve = controller.state, controller.plan, controller.baseline.curve
    run, readings, history, cuts = plan.run, state.readings, state.history, state.cuts or PlateauCuts()
    return {
        "version": VERSION,
        "hyperparameter": state.hyperparameter,
        "schedule": plan.schedule.to_dict(),
        "plateau": None if plan.plateau is None else plan.plateau.to_dict(),
        "run": {
            "total_steps": run.total_steps,
            "total_epochs": run.total_epochs,
            "epoch_sizes": run.epoch_sizes,
            "interval": run.interval,
        },
        "groups": _encode_groups(controller, progress),
        "step": progress.step,
        "epoch": progress.epoch,
        "epoch_start": progress.epoch_start,
        "warmup": curve.warmup,
        "length": None if curve.length == math.inf else curve.length,
        "warmed_up": state.warmed_up,
        "kept_warmup": state.kept_warmup,
        "smooth_since": None if state.smoothing is None else state.smoothing.since,
        "plateau_progress": {
            "best": readings.best,
            "waited": readings.num_bad_readings,
            "resting": readings.cooldown_counter,
            "readings": readings.count,
            "scale": cuts.scale,
            "scale_in_use": cuts.scale_at(progress),
        },
        "cooling": encode_cooling(state.cooling),
        "history": {
            "events": copy.deepcopy(history.events),
            "dropped": history.dropped,
            "samples": list(history.samples),
            "stride": history.stride,
            "next_sample": history.next_sample,
        },
    } | _encode_version_2(state, run, progress)


def _encode_version_2(state: State, run: Run, progress: Progress) -> dict[str, Any]:
    restart, scale, cooling, recovery = state.restart, state.scale, state.cooling, state.recovery
    entries = {
        "plateau_window": list(state.readings.recent) or None,
        "plateau_cuts": state.readings.num_cuts or None,
        "plateau_exhausted": state.readings.exhausted or None,
        "recovery": recovery and {"scale": recovery.scale, "rewinds": recovery.rewinds, "skipped": recovery.skipped},
        "smooth_until": state.smoothing and state.smoothing.until,
        "budget": run.budget,
        "consumed": None if run.budget is None else progress.consumed,
        "cooling_from_consumed": cooling and cooling.consumed,
        "cooling_unit": None if cooling is None or cooling.consumed is None else cooling.unit,
        "scale": scale
        and {"factor": scale.factor, "from": scale.start_factor, "since": scale.since, "over": scale.over},
        "restart": restart
        and {
            "step": restart.origin.step,
            "epoch": restart.origin.epoch,
            "consumed": restart.origin.consumed,
            "from": [[*place, value] for place, value in restart.start_values.items()],
        },
    }
    return {key: value for key, value in entries.items() if value is not None}


def encode_cooling(cooling: Cooling | None) -> dict[str, Any] | None:
    keys = ("step", "length", "shape", "end_factor", "stop", "second", "done")
    return None if cooling is None else {key: getattr(cooling, key) for key in keys}


def _encode_groups(controller: Controller, progress: Progress) -> list[dict[str, Any]]:
    state = controller.state
    values = uncut = [0.0] * len(state.groups)
    try:
        values = controller.values(progress)
        uncut = controller.uncut_values(progress)
    except Exception:  # A user's function that fails here must not cost them the checkpoint.
        pass
    warmups = state.group_warmups.spans if state.group_warmups else {}
    return [
        {
            "optimizer": group.place[0],
            "index": group.place[1],
            "name": group.name,
            "launched": group.launched,
            "peak": group.peak,
            "joined": warmups.get(group.place, (0, 0))[0],
            "join_warmup": warmups.get(group.place, (0, 0))[1],
            "smooth_from": state.smoothing.start_values.get(group.place) if state.smoothing else None,
            "cool_from": state.cooling.start_values.get(group.place) if state.cooling else None,
            "value": value,
            "curve_value": uncut_value,
        }
        for group, value, uncut_value in zip(state.groups, values, uncut, strict=True)
    ]


def decode(saved: Any) -> SavedRule:
    version = saved.get("version") if isinstance(saved, dict) else None
    if type(version) is not int or version < 1:
        raise damaged(f"its format version is {brief(version)}")
    if version > VERSION:
        raise ValueError(
            f"The saved schedule state has format version {brief(version)}, and this release of lightning_lr "
            f"reads up to {VERSION}. Upgrade lightning_lr."
        )
    fields = Fields(saved, "state")
    return _read_version_1(fields) if version == 1 else _read_version_2(fields)


def _read_version_2(saved: Fields) -> SavedRule:
    rule = _read_version_1(saved, ("step", "epoch", *BUDGET_UNITS.values()))
    state = rule.state
    if state.smoothing is not None and "smooth_until" in saved:
        state.smoothing.until = saved.ticks("smooth_until")
    if rule.run.interval not in ("step", "epoch"):
        rule.run, state.progress.consumed = replace(rule.run, budget=saved.ticks("budget")), saved.ticks("consumed")
    if state.cooling is not None and "cooling_from_consumed" in saved:
        state.cooling.consumed, state.cooling.unit = (
            saved.ticks("cooling_from_consumed"),
            saved.of_type("cooling_unit", str),
        )
    state.readings.recent = saved.numbers("plateau_window") if "plateau_window" in saved else []
    state.readings.num_cuts = saved.count("plateau_cuts") if "plateau_cuts" in saved else 0
    state.readings.exhausted = "plateau_exhausted" in saved and saved.of_type("plateau_exhausted", bool)
    if "recovery" in saved:
        recovery = saved.section("recovery")
        state.recovery = Recovery(
            recovery.number("scale", lowest=1e-308), recovery.count("rewinds"), recovery.count("skipped")
        )
    if "scale" in saved:
        scale = saved.section("scale")
        factors = scale.number("factor", lowest=1e-308), scale.number("from", lowest=1e-308)
        state.scale = ManualScale(*factors, scale.ticks("since"), scale.ticks("over"))
    if "restart" in saved:
        restart = saved.section("restart")
        origin = Progress(restart.ticks("step"), restart.count("epoch"), consumed=restart.ticks("consumed"))
        state.restart = Restart(
            origin, {(row.count(0), row.count(1)): row.number(2) for row in restart.sections("from")}
        )
    return rule


def _read_version_1(saved: Fields, intervals: tuple[str, ...] = ("step", "epoch")) -> SavedRule:
    groups = {(group.count("optimizer"), group.count("index")): group for group in saved.sections("groups")}
    progress = Progress(saved.ticks("step"), saved.count("epoch"), saved.ticks("epoch_start"))
    warmups = {place: (group.ticks("joined"), group.ticks("join_warmup")) for place, group in groups.items()}
    warmups = {place: span for place, span in warmups.items() if span[1]}
    smooth_from, cool_from = _column(groups, "smooth_from"), _column(groups, "cool_from")
    plateau, history = saved.section("plateau_progress"), _read_history(saved.section("history"))
    state = State(
        hyperparameter=saved.of_type("hyperparameter", str),
        groups=[
            Group(place, g.of_type("name", str), g.number("launched"), g.number("peak")) for place, g in groups.items()
        ],
        progress=progress,
        warmed_up=saved.of_type("warmed_up", bool),
        kept_warmup=saved.ticks("kept_warmup") if saved.is_set("kept_warmup") else None,
        readings=Readings(
            best=plateau.number("best", lowest=-1e308) if plateau.is_set("best") else None,
            num_bad_readings=plateau.count("waited"),
            cooldown_counter=plateau.count("resting"),
            count=plateau.count("readings"),
            num_cuts=sum(event["kind"] == "plateau_cut" for event in history.events),
        ),
        history=history,
        smoothing=Smoothing(saved.ticks("smooth_since"), smooth_from) if saved.is_set("smooth_since") else None,
        group_warmups=GroupWarmups(warmups) if warmups else None,
        cuts=_read_cuts(plateau, progress),
        cooling=_read_cooling(saved.section("cooling"), dict.fromkeys(groups, 0.0) | cool_from)
        if saved.is_set("cooling")
        else None,
    )
    return SavedRule(
        schedule=_read_form(saved, "schedule"),
        plateau=_read_form(saved, "plateau") if saved.is_set("plateau") else None,
        run=_read_run(saved.section("run"), intervals),
        state=state,
        warmup=saved.number("warmup"),
        length=saved.number("length") if saved.is_set("length") else None,
        values={place: group.number("value") for place, group in groups.items()},
        uncut_values={place: group.number("curve_value") for place, group in groups.items()},
    )


def _column(groups: dict[Place, Fields], key: str) -> dict[Place, float]:
    return {place: group.number(key) for place, group in groups.items() if group.is_set(key)}


def _read_form(saved: Fields, key: str) -> dict[str, Any]:
    form: dict[str, Any] = saved.checked(key, is_form(saved.raw(key)))
    try:
        check_form(form)
        describe_form(form)
    except (AttributeError, TypeError, ValueError) as error:
        raise damaged(f"its {key} cannot be read ({error!r})") from None
    return form


def _read_run(run: Fields, intervals: tuple[str, ...]) -> Run:
    sizes = tuple((pair.count(0), pair.count(1)) for pair in run.sections("epoch_sizes"))
    firsts = [first for first, _ in sizes]
    run.checked("epoch_sizes", not sizes or (firsts == sorted({0, *firsts}) and sizes[-1][1] > 0))
    steps, epochs = (run.count(key) if run.is_set(key) else None for key in ("total_steps", "total_epochs"))
    return Run(steps, epochs, sizes, run.one_of("interval", intervals))


def _read_cuts(plateau: Fields, progress: Progress) -> PlateauCuts | None:
    scale, in_use = plateau.number("scale"), plateau.number("scale_in_use")
    return None if scale == in_use == 1 else PlateauCuts(scale, None if scale == in_use else progress.epoch, in_use)


def _read_cooling(cooling: Fields, start_values: dict[Place, float]) -> Cooling:
    return Cooling(
        step=cooling.count("step"),
        length=cooling.ticks("length"),
        shape=cooling.one_of("shape", options_of(DecayShape)),
        end_factor=cooling.number("end_factor"),
        stop=cooling.of_type("stop", bool),
        start_values=start_values,
        second=cooling.ticks("second") if cooling.is_set("second") else None,
        done=cooling.ticks("done"),
    )


def _read_history(history: Fields) -> History:
    for event in history.sections("events"):
        event.ticks("step")
    events = copy.deepcopy(history.items("events"))
    try:
        for saved_event in events:
            sentence(saved_event)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise damaged(f"its events cannot be read ({error!r})") from None
    samples = [(pair.ticks(0), pair.number(1)) for pair in history.sections("samples")]
    return History(events, history.count("dropped"), samples, history.count("stride"), history.ticks("next_sample"))
