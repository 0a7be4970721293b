"""Finds a rule's state in a checkpoint. Its "loop" holds the entries that each feature saves and loads for itself."""

from collections.abc import Container
from typing import Any, NamedTuple

from lightning_lr.control import codec, saved_search
from lightning_lr.control.fields import Fields
from lightning_lr.control.plan import Place
from lightning_lr.control.saved_search import SavedSearch
from lightning_lr.control.state import SavedRule

KEY_PREFIX = "ScheduleCallback"
# `with_schedule` adds its callback after Lightning has looked for the owners of the saved callback states.
# Its state lies beside them, or every resume would warn of a missing callback.
HELPER_KEY = "lightning_lr"

# Every loop has these entries, in use or not. Any other is left out where it is None.
EMPTY_LOOP: dict[str, Any] = {
    "batches": 0,
    "epoch_batches": 0,
    "validated_at": None,
    "due": None,
    "due_epoch": 0,
    "metric_seen": False,
    "metric_comes_late": False,
    "cooldown_requested": False,
    "handed_to_swa": False,
    "late_groups": [],
}
FRESH_LOOP = Fields(EMPTY_LOOP, "loop")


class Saved(NamedTuple):
    """The state of one rule, with the entries that the reports show too."""

    rule: SavedRule
    loop: Fields

    @property
    def handed_to_swa(self) -> bool:
        return bool(self.loop.of_type("handed_to_swa", bool))

    @property
    def search(self) -> SavedSearch | None:
        search = self.loop.optional("search", self.loop.section)
        return None if search is None else saved_search.decode(search)


def encode(rule: SavedRule, loop: dict[str, Any]) -> dict[str, Any]:
    in_use = {key: value for key, value in loop.items() if value is not None}
    return codec.encode(rule) | {"loop": EMPTY_LOOP | in_use}


def decode(state: Any) -> Saved:
    return Saved(codec.decode(state), Fields(state, "state").section("loop"))


def states_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for place in (checkpoint.get("callbacks"), checkpoint.get(HELPER_KEY)):
        if isinstance(place, dict):
            found |= {key: state for key, state in place.items() if str(key).startswith(KEY_PREFIX)}
    return found


def choose(states: dict[str, Any], key: str, hyperparameter: str, places: Container[Place]) -> Saved | None:
    """Return the state under a rule's key. If there is none, return a state that covered some of its groups."""
    if key in states:
        return decode(states[key])
    for saved in map(decode, states.values()):
        if saved.rule.state.hyperparameter == hyperparameter and any(place in places for place in saved.rule.values):
            return saved
    return None
