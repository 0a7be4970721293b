"""Brings the saved states of rules, of recovery and of `restore_best` up to the present format."""

import hashlib
import math
from typing import Any

from lightning_lr.control.fields import Fields


def rule(state: dict[str, Any]) -> dict[str, Any]:
    """Add the entries that a rule's state once left to be worked out from others."""
    saved = Fields(state, "state")
    added: dict[str, Any] = {}
    if state["version"] == 1:
        events = saved.section("history").sections("events")
        added["plateau_cuts"] = sum(event.raw("kind") == "plateau_cut" for event in events)
    if saved.is_set("plateau"):  # Up to 0.3.0, only the plateau rule's own argument told its direction.
        arguments = saved.section("plateau").optional("init_args", saved.section("plateau").of_type, dict)
        added["plateau_mode"] = "max" if arguments and arguments.get("mode") == "max" else "min"
    return added | state


def given_peak(loop: Fields, peak: float, own_peaks: list[float]) -> float | None:
    """Return the `peak=` of a saved run that had a search. `peak` is the one that is given now.

    Release 0.2.0 saved neither that nor the search. Any new peak but the optimizer's own shows as a change of the
    launched ones, so only that one must be taken for new here.
    """
    if "search" in loop:
        return loop.optional("given_peak", loop.number)
    return None if peak in own_peaks else peak


def scale_file_version(loop: Fields) -> str | None:
    """Return the version of the scale file that the saved run had dealt with. Up to 0.3.0 it was saved unhashed."""
    if (text := loop.optional("scale_file_seen", loop.of_type, str)) is not None:
        return hashlib.sha256(text.encode()).hexdigest()
    return loop.optional("scale_file_version", loop.of_type, str)


def detector(state: Any) -> Any:
    """Convert the recent losses and gradient norms of release 0.2.0."""
    saved = Fields(state, "recovery")
    if "levels" not in saved:
        return state
    return state | {
        "norms": [[each.count(0), each.numbers(1), [], 0.0] for each in saved.sections("norms")],
        "best": min((each.number("loss", -math.inf) for each in saved.sections("levels")), default=None),
        "cleared": 0,
        "highest_cleared": None,
        "steps_since_check": 0,
        "rises": [],
        "trusts_loss": True,
    }


def best(key: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Convert a best state of release 0.2.0, which held the model's tensors alone, under the monitor's name."""
    if "shards" not in entry:
        return entry
    others: dict[str, Any] = {"optimizers": [], "callbacks": {}, "scaler": None}
    models = [{"tensors": tensors, "frozen": {}, "layout": {}} for tensors in entry["shards"]]
    states = [{"modules": {"model": model}, **others} for model in models]
    return {"monitor": key, "reading": entry["reading"], "states": states, "is_due": False}
