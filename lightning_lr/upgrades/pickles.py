"""Opens pickles of whole schedulers and callbacks from releases 0.1.0 and 0.2.0, which hold inner objects.

Such a pickle names inner classes. Where a class still exists, pickle only fills an empty instance with the old
attributes. Where it is gone, `Relic` takes its place. The functions here read those attributes, and call no method.
"""

import functools
import importlib
import pkgutil
import sys
import types
from typing import Any

from lightning_lr.schedules import endless, functions, periodic
from lightning_lr.schedules.curves import Curve
from lightning_lr.schedules.value import PICKLED, Value


class Relic:
    """Stands in for a class that is gone. It keeps the attributes, or the items of a named tuple."""

    items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> "Relic":
        relic = super().__new__(cls)
        vars(relic).update({"items": items} if items else {})
        return relic


_GONE: dict[str, dict[str, Any]] = {
    "schedules.decays": {
        name: getattr(endless, name) for name in ("Exponential", "InversePower", "InverseSqrt", "geometric")
    },
    "schedules.run": {"GroupSettings": Relic, "Span": Relic},
    "control.plan": {"Baseline": Relic},
    "control.plateau": {"PlateauProgress": Relic},
    "control.cooldown": {"Cooling": Relic},
    "control.controller": {"Plan": Relic},
    "control.state": {"Group": Relic},
    "control.divergence": {"Watch": Relic, "Level": Relic},
    "trainer.options": {"Request": Relic},
    "trainer.guard": {"Options": Relic},
    "trainer.coordinator": {"Coordinator": lambda trainer, states: states},
}
# Names in modules that are gone, and where each is now. They are imported only when a pickle asks for them.
_MOVED = {
    "trainer.from_flags": {"FromFlags": "trainer.callback:FromFlags"},
    "trainer.binding.stock_schedulers": {
        "_do_nothing": "trainer.adapters.patch:do_nothing",
        "_rates_of": "trainer.binding.other_schedulers:_rates_of",
    },
    "tuning.result": {"PeakSearch": "report.peak_search:PeakSearch", "Trial": "control.saved_search:Trial"},
}
_MODULES_GONE = ("trainer.guard", "trainer.coordinator", *_MOVED)
_CALLBACK_PARTS = """_options _rule _made_by _dormant _given_optimizer _stage _fit _states _load_hooks _reloaded _given
    _request _coordinator state_key on_before_zero_grad on_before_backward on_after_backward"""
_SCHEDULER_PARTS = """_plan _on_change _cooldown _engine _group_count _counter _translation _settings _binding
    _controller _factor _weights _quick_from _quick_until _quick_groups last_epoch"""


def register() -> None:
    """Make the names that are gone loadable."""
    moved = {path: {"__getattr__": functools.partial(_moved, names)} for path, names in _MOVED.items()}
    for path, names in (_GONE | moved).items():
        name = f"lightning_lr.{path}"
        module = types.ModuleType(name) if path in _MODULES_GONE else importlib.import_module(name)
        vars(sys.modules.setdefault(name, module)).update(names | vars(module))
    periodic.Cyclic._lowered = Relic  # type: ignore[attr-defined]  # A curve of 0.1.0 names this method.


def _moved(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"lightning_lr.{names[name]}")


def _upgraded(old: dict[str, Any], parts: str, pickled: dict[str, Any]) -> dict[str, Any]:
    """Replace our own attributes, and keep those of the user's subclass."""
    return {name: value for name, value in old.items() if name not in parts.split()} | {PICKLED: pickled}


def upgrade_recovery(old: dict[str, Any]) -> dict[str, Any]:
    options = dict(
        zip(("factor", "max_rewinds", "skip_outliers", "snapshot_every"), old["_options"].items, strict=True)
    )
    return _upgraded(old, "_options _watch _guard", {"options": options})


def upgrade_callback(old: dict[str, Any]) -> dict[str, Any]:
    if "_request" in old:
        pickled = {key: vars(old["_request"])[key] for key in ("options", "origin", "optimizer")}
    else:
        origin = "flags" if "_given" in old else old["_made_by"] or "callback"
        pickled = {"options": old["_options"], "origin": origin, "optimizer": old["_given_optimizer"]}
    return _upgraded(old, _CALLBACK_PARTS, pickled)


def upgrade_scheduler(old: dict[str, Any]) -> dict[str, Any]:
    if "_engine" in old:
        binding = old["_engine"].binding
        controller = old["_engine"].controller
        baseline = vars(controller)["baseline"]
        plan = baseline.plan
        curve = baseline.curve
        state = _version_2(vars(controller)["state"], baseline)
    else:
        binding = old["_binding"]
        (plan, curve, state) = (vars(old["_controller"])[key] for key in ("plan", "curve", "state"))
        state = {"version": 1, **_plain(state), "step": old["last_epoch"], "length": None}
    _remember_functions(curve)
    old = dict(old)
    settings = old.get("_settings", {})
    if "_epoch" in old and "cfg" in old:  # fairseq's class of 0.1.0.
        settings = {"cfg": old.pop("cfg")}
    pickled = {
        "schedule": _with_functions(old["_plan"].schedule),
        "plateau": old["_plan"].plateau,
        "run": _plain(old["_plan"].run),
        "groups": binding.selection,
        "on_change": old["_on_change"],
        "cooldown": old.get("_cooldown"),
        "in_use": [_with_functions(plan.schedule), plan.plateau],
        "state": state | {"step": max(state["step"], 0)},
        "watching": "_counter" in old and old["_counter"].watching,
        "arguments": settings,
        "interval": getattr(old.get("_translation"), "interval", None),
    }
    return _upgraded(old, _SCHEDULER_PARTS, pickled)


def _remember_functions(item: Any) -> None:
    """`torch.save` wrote only the name of a user's function into the schedule. The function itself is in the curve."""
    if isinstance(item, functools.partial):
        _remember_functions([item.func, *item.args])
    elif isinstance(item, list | tuple):
        for inner in item:
            _remember_functions(inner)
    elif isinstance(item, Curve):
        _remember_functions(list(vars(item).values()))
    is_ours = isinstance(item, functools.partial) and str(item.func.__module__).startswith("lightning_lr")
    if callable(item) and not is_ours:
        functions.remember(item)


def _with_functions(schedule: Value) -> Value:
    """Build a schedule again, so that it finds the functions which it knew only by name."""
    lacks_one = any(isinstance(each, functions.Absent) for each in _arguments_in(schedule))
    return Value.from_dict(schedule.to_dict()) if lacks_one else schedule


def _arguments_in(item: Any) -> list[Any]:
    inner = item._arguments.values() if isinstance(item, Value) else item if isinstance(item, list | tuple) else ()
    return [item, *(argument for each in inner for argument in _arguments_in(each))]


def _plain(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_plain, item))
    if not hasattr(item, "__dict__"):
        return item
    return {key: _plain(inner) for key, inner in vars(item).items() if not key.startswith("_")}


def _version_2(state: Any, baseline: Any) -> dict[str, Any]:
    """Write the state of 0.2.0 as its `state_dict()` did."""
    now = state.progress
    plan = baseline.plan
    old = _plain(state)
    readings = old["readings"]
    smoothing = old["smoothing"] or {}
    cooling = old["cooling"]
    scale = old["scale"]
    restart = old["restart"]
    cuts = (old["cuts"] or {"scale": 1.0})["scale"]
    groups = [
        {"optimizer": group["place"][0], "index": group["place"][1], **group, "value": 0.0, "curve_value": 0.0}
        | dict(
            zip(
                ("joined", "join_warmup"),
                (old["group_warmups"] or {}).get("spans", {}).get(group["place"], (0, 0)),
                strict=True,
            )
        )
        | {"smooth_from": smoothing.get("start_values", {}).get(group["place"])}
        | {"cool_from": cooling and cooling["start_values"][group["place"]]}
        for group in old["groups"]
    ]
    optional = {
        "recovery": old["recovery"],
        "smooth_until": smoothing.get("until"),
        "scale": scale and scale | {"from": scale["start_factor"]},
        "restart": restart
        and {key: getattr(restart["origin"], key) for key in ("step", "epoch", "consumed")}
        | {"from": [[*place, value] for place, value in restart["start_values"].items()]},
    }
    return {key: value for key, value in optional.items() if value} | {
        **{key: old[key] for key in ("hyperparameter", "warmed_up", "kept_warmup", "history", "cooling")},
        **{key: getattr(now, key) for key in ("step", "epoch", "epoch_start")},
        "version": 2,
        "schedule": plan.schedule.to_dict(),
        "plateau": plan.plateau and plan.plateau.to_dict(),
        "run": _plain(plan.run),
        "groups": groups,
        "warmup": baseline.curve.warmup,
        "length": None,
        "smooth_since": smoothing.get("since"),
        "plateau_progress": {"best": readings["best"], "readings": readings["count"], "scale": cuts}
        | {"waited": readings["num_bad_readings"], "resting": readings["cooldown_counter"], "scale_in_use": cuts},
        "plateau_window": readings["recent"],
        "plateau_cuts": readings["num_cuts"],
        "plateau_exhausted": readings["exhausted"],
    }
