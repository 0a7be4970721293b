"""Where a rule's state lies in a checkpoint, and the part of it that is about the training loop."""

from dataclasses import dataclass, field
from typing import Any

from lightning_lr.control.state import State, load

KEY_PREFIX = "ScheduleCallback"
# `with_schedule` adds its callback after Lightning has looked for the owners of the saved callback states.
# Its state lies beside them, or every resume would warn of a missing callback.
HELPER_KEY = "lightning_lr"


@dataclass
class LateGroup:
    """A group added during the run, with the names of its parameters."""

    optimizer: int
    index: int
    parameters: list[str]
    trainable: list[bool]


@dataclass
class LoopState:
    batches: int = 0
    epoch_batches: int = 0
    validated_at: int | None = None  # The count of batches at the latest validation.
    due: str | None = None  # A reading that was still to come: from the "validation", or at the "epoch" end.
    due_epoch: int = 0
    metric_seen: bool = False
    metric_comes_late: bool = False  # It is logged at the end of the epoch, after the validation.
    cooldown_requested: bool = False
    handed_to_swa: bool = False
    late_groups: list[LateGroup] = field(default_factory=list)

    @property
    def metric_may_come_late(self) -> bool:
        return self.metric_comes_late or not self.metric_seen


def states_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for place in (checkpoint.get("callbacks"), checkpoint.get(HELPER_KEY)):
        if isinstance(place, dict):
            found |= {key: state for key, state in place.items() if str(key).startswith(KEY_PREFIX)}
    return found


def read(saved: Any) -> tuple[State, LoopState]:
    return State.from_dict(saved), load(LoopState, saved.get("loop"), "state.loop")


def choose(
    states: dict[str, Any], key: str, hyperparameter: str, places: set[tuple[int, int]]
) -> tuple[State, LoopState] | None:
    """The state under a rule's key, or else one that covered its groups, as when the way in has changed."""
    if key in states:
        return read(states[key])
    for state, loop in map(read, states.values()):
        if state.hyperparameter == hyperparameter and any(group.place in places for group in state.groups):
            return state, loop
    return None
