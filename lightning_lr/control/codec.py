"""Converts a rule to its saved format and back. Nothing else knows the keys, so the classes are free to change.

Version 2 is version 1 with further entries, each of which is left out where it is not in use. A new entry
needs no new version. One whose meaning changes does.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from lightning_lr.control.adjustments import Adjustments
from lightning_lr.control.adjustments.base import Adjustment
from lightning_lr.control.adjustments.cooling import Cooling
from lightning_lr.control.adjustments.group_warmups import GroupWarmups
from lightning_lr.control.adjustments.manual_scale import ManualScale
from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.adjustments.restart import Restart
from lightning_lr.control.adjustments.smoothing import Smoothing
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
from lightning_lr.schedules.stretch import Stretch
from lightning_lr.schedules.value import check_form, describe_form, is_form
from lightning_lr.upgrades import states

VERSION = 2


def encode(saved: SavedRule) -> dict[str, Any]:
    state = saved.state
    run = saved.run
    progress = saved.state.progress
    readings = state.readings
    history = state.history
    smoothing = state.adjustments.get(Smoothing)
    cuts = state.adjustments.get(PlateauCuts) or PlateauCuts()
    return {
        "version": VERSION,
        "hyperparameter": state.hyperparameter,
        "schedule": saved.schedule,
        "plateau": saved.plateau,
        "run": {
            "total_steps": run.total_steps,
            "total_epochs": run.total_epochs,
            "epoch_sizes": run.epoch_sizes,
            "interval": run.interval,
        },
        "groups": _encode_groups(saved),
        "step": progress.step,
        "epoch": progress.epoch,
        "epoch_start": progress.epoch_start,
        "warmup": saved.warmup,
        "length": saved.length,
        "warmed_up": state.warmed_up,
        "kept_warmup": state.kept_warmup,
        "smooth_since": smoothing and smoothing.since,
        "plateau_progress": {
            "best": readings.best,
            "waited": readings.num_bad_readings,
            "resting": readings.cooldown_counter,
            "readings": readings.count,
            "scale": cuts.scale,
            "scale_in_use": cuts.scale_at(progress),
        },
        "cooling": encode_cooling(saved.cooling),
        "history": {
            "events": copy.deepcopy(history.events),
            "dropped": history.dropped,
            "samples": list(history.samples),
            "stride": history.stride,
            "next_sample": history.next_sample,
        },
    } | _encode_version_2(saved)


def _encode_version_2(saved: SavedRule) -> dict[str, Any]:
    state = saved.state
    run = saved.run
    progress = saved.state.progress
    get = state.adjustments.get
    restart = get(Restart)
    smoothing = get(Smoothing)
    cooling = get(Cooling)
    scale = get(ManualScale)
    recovery = get(Recovery)
    entries = {
        "plateau_window": list(state.readings.recent) or None,
        "plateau_cuts": state.readings.num_cuts or None,
        "plateau_exhausted": state.readings.exhausted or None,
        "plateau_mode": None if state.readings.mode == "min" else state.readings.mode,
        "plateau_record": state.readings.record,
        "recovery": recovery and {"scale": recovery.scale, "rewinds": recovery.rewinds, "skipped": recovery.skipped},
        "smooth_until": smoothing and smoothing.until,
        "foreign": saved.is_foreign or None,
        "peak": saved.peak,
        "stretch": run.stretch and {"planned_sizes": run.stretch.planned_sizes, "past": run.stretch.past},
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


def _encode_groups(saved: SavedRule) -> list[dict[str, Any]]:
    smoothing = saved.state.adjustments.get(Smoothing)
    cooling = saved.cooling
    warmups = saved.state.adjustments.get(GroupWarmups) or GroupWarmups({})
    shares = warmups.shares(saved.tick)
    return [
        {
            "optimizer": group.place[0],
            "index": group.place[1],
            "name": group.name,
            "launched": group.launched,
            "peak": group.peak,
            "joined": warmups.spans.get(group.place, (0, 0))[0],
            "join_warmup": warmups.spans.get(group.place, (0, 0))[1],
            "smooth_from": smoothing.start_values.get(group.place) if smoothing else None,
            "cool_from": cooling.start_values.get(group.place) if cooling else None,
            "value": saved.values[group.place],
            "curve_value": saved.curve_values[group.place] * shares.get(group.place, 1.0),
        }
        for group in saved.state.groups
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
    intervals = ("step", "epoch", *(BUDGET_UNITS.values() if version > 1 else ()))
    return _read_rule(Fields(states.rule(saved), "state"), intervals)


def _read_rule(saved: Fields, intervals: tuple[str, ...]) -> SavedRule:
    groups = {(group.count("optimizer"), group.count("index")): group for group in saved.sections("groups")}
    run = _read_run(saved.section("run"), intervals)
    progress = Progress(saved.ticks("step"), saved.count("epoch"), saved.ticks("epoch_start"))
    if run.interval in BUDGET_UNITS.values():
        run = replace(run, budget=saved.ticks("budget"))
        progress.consumed = saved.ticks("consumed")
    if "stretch" in saved:
        run = replace(run, stretch=_read_stretch(saved.section("stretch"), run))
    plateau = saved.section("plateau_progress")
    history = _read_history(saved.section("history"))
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
            recent=saved.numbers("plateau_window") if "plateau_window" in saved else [],
            num_cuts=saved.count("plateau_cuts") if "plateau_cuts" in saved else 0,
            exhausted="plateau_exhausted" in saved and saved.of_type("plateau_exhausted", bool),
            mode=saved.optional("plateau_mode", saved.one_of, ("min", "max")) or "min",
            record=saved.number("plateau_record", lowest=-1e308) if "plateau_record" in saved else None,
        ),
        history=history,
        adjustments=Adjustments().including(*_read_adjustments(saved, groups, progress)),
    )
    # A saved curve value includes the warmup of a late group, and says nothing where that stands at 0.
    shares = (state.adjustments.get(GroupWarmups) or GroupWarmups({})).shares(progress.tick(run.interval))
    curve_values = {place: group.number("curve_value") for place, group in groups.items()}
    return SavedRule(
        schedule=_read_form(saved, "schedule"),
        plateau=_read_form(saved, "plateau") if saved.is_set("plateau") else None,
        run=run,
        state=state,
        warmup=saved.number("warmup"),
        length=saved.number("length") if saved.is_set("length") else None,
        values={place: group.number("value") for place, group in groups.items()},
        curve_values={
            place: value / shares.get(place, 1) for place, value in curve_values.items() if shares.get(place, 1)
        },
        is_foreign="foreign" in saved and saved.of_type("foreign", bool),
        peak=saved.positive("peak") if "peak" in saved else None,
    )


def _read_adjustments(saved: Fields, groups: dict[Place, Fields], progress: Progress) -> Iterator[Adjustment]:
    smooth_from = _column(groups, "smooth_from")
    cool_from = _column(groups, "cool_from")
    if "restart" in saved:
        restart = saved.section("restart")
        origin = Progress(restart.ticks("step"), restart.count("epoch"), consumed=restart.ticks("consumed"))
        yield Restart(origin, {(row.count(0), row.count(1)): row.number(2) for row in restart.sections("from")})
    if saved.is_set("smooth_since"):
        until = saved.ticks("smooth_until") if "smooth_until" in saved else None
        yield Smoothing(saved.ticks("smooth_since"), smooth_from, until)
    spans = {place: (group.ticks("joined"), group.ticks("join_warmup")) for place, group in groups.items()}
    if spans := {place: span for place, span in spans.items() if span[1]}:
        yield GroupWarmups(spans)
    scale, in_use = (saved.section("plateau_progress").number(key) for key in ("scale", "scale_in_use"))
    if not scale == in_use == 1:
        yield PlateauCuts(scale, None if scale == in_use else progress.epoch, in_use)
    if saved.is_set("cooling"):
        yield _read_cooling(saved, dict.fromkeys(groups, 0.0) | cool_from)
    if "scale" in saved:
        manual = saved.section("scale")
        factors = manual.positive("factor"), manual.positive("from")
        yield ManualScale(*factors, manual.ticks("since"), manual.ticks("over"))
    if "recovery" in saved:
        recovery = saved.section("recovery")
        yield Recovery(recovery.positive("scale"), recovery.count("rewinds"), recovery.count("skipped"))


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


def _read_sizes(holder: Fields, key: str) -> tuple[tuple[int, int], ...]:
    sizes = tuple((pair.count(0), pair.count(1)) for pair in holder.sections(key))
    firsts = [first for first, _ in sizes]
    holder.checked(key, not sizes or (firsts == sorted({0, *firsts}) and sizes[-1][1] > 0))
    return sizes


def _read_stretch(stretch: Fields, run: Run) -> Stretch:
    sizes = _read_sizes(stretch, "planned_sizes")
    stretch.checked("planned_sizes", bool(sizes and run.epoch_sizes))
    past = tuple((pair.ticks(0), pair.ticks(1)) for pair in stretch.sections("past"))
    stretch.checked("past", bool(past) and all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(past)))
    return Stretch(sizes, past)


def _read_run(run: Fields, intervals: tuple[str, ...]) -> Run:
    sizes = _read_sizes(run, "epoch_sizes")
    steps, epochs = (run.count(key) if run.is_set(key) else None for key in ("total_steps", "total_epochs"))
    return Run(steps, epochs, sizes, run.one_of("interval", intervals))


def _read_cooling(saved: Fields, start_values: dict[Place, float]) -> Cooling:
    cooling = saved.section("cooling")
    on_budget = "cooling_from_consumed" in saved
    return Cooling(
        step=cooling.count("step"),
        length=cooling.ticks("length"),
        shape=cooling.one_of("shape", options_of(DecayShape)),
        end_factor=cooling.number("end_factor"),
        stop=cooling.of_type("stop", bool),
        start_values=start_values,
        second=cooling.ticks("second") if cooling.is_set("second") else None,
        done=cooling.ticks("done"),
        consumed=saved.ticks("cooling_from_consumed") if on_budget else None,
        unit=saved.of_type("cooling_unit", str) if on_budget else "steps",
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
