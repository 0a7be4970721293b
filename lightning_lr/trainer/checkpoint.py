"""Finds a rule's state in a checkpoint, and converts the part about the training loop to its saved format and back."""

from collections.abc import Container
from dataclasses import dataclass, field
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


class LateGroup(NamedTuple):
    """A group added during the run, with the names of its parameters."""

    place: Place
    parameters: list[str]
    trainable: list[bool]


@dataclass(frozen=True)
class SavedMonitor:
    seen: bool = False
    comes_late: bool = False  # The metric is logged at the end of the epoch, after any validation.
    # A reading that was still to come: from the "validation", at this "epoch" end, or "later" at the next.
    due: str | None = None
    due_epoch: int = 0
    reading: float | None = None  # One that was logged, but had not been counted yet.
    streak: int | None = None  # The readings so far, if no validation has ever gone without one.


@dataclass(frozen=True)
class Experience:
    """Holds what is known of the size of an epoch."""

    declared: int | None  # The batches that the loader's length and the Trainer's limit promise.
    batches: int | None  # The batches that are really expected.
    updates_per_batch: float | None = None  # It is measured only under manual optimization.
    cut_short_at: int | None = None  # The batches of the last epoch, if a hook ended it.


class Tally(NamedTuple):
    """Holds what a meter has counted."""

    settled: float = 0
    unsettled_batches: int = 0
    mean: float = 0  # The count of one batch, over all ranks.
    carried: float = 0  # The real count of the unsettled batches of an earlier run.
    even: bool = True  # Whether every estimate so far was exact.
    ranks: int = 0

    @property
    def total(self) -> float:
        return self.settled + self.unsettled_batches * self.mean


@dataclass(frozen=True)
class SavedLoop:
    batches: int = 0
    epoch_batches: int = 0
    validated_at: int | None = None
    late_groups: list[LateGroup] = field(default_factory=list)
    monitor: SavedMonitor = field(default_factory=SavedMonitor)
    cooldown_requested: bool = False
    handed_to_swa: bool = False
    experience: Experience | None = None
    # Set if it was saved between an update and our hook: how many batches that epoch had had.
    ahead_at: int | None = None
    tally: Tally | None = None
    scale_requested: tuple[float, int] | None = None
    scale_file_seen: str | None = None  # The version of the scale file that has been dealt with.
    trigger_file_seen: tuple[str, str] | None = None  # The trigger file's name, and its stamp when the run began.
    found_factor: float = 1.0  # The factor that a search has put on the launched peaks.
    search: SavedSearch | None = None
    given_peak: float | None = None  # The rule's `peak=`, in a run that had a search.


class Saved(NamedTuple):
    rule: SavedRule
    loop: SavedLoop


def encode_loop(loop: SavedLoop) -> dict[str, Any]:
    late_groups = [
        {"optimizer": place[0], "index": place[1], "parameters": parameters, "trainable": trainable}
        for place, parameters, trainable in loop.late_groups
    ]
    known, tally = loop.experience, loop.tally
    since_version_2 = {
        "reading": loop.monitor.reading,
        "metric_streak": loop.monitor.streak or None,
        "ahead_at": loop.ahead_at,
        "scale_requested": loop.scale_requested,
        "scale_file_seen": loop.scale_file_seen,
        "trigger_file_seen": loop.trigger_file_seen,
        "found_factor": None if loop.found_factor == 1 else loop.found_factor,
        "search": loop.search and saved_search.encode(loop.search),
        "given_peak": loop.given_peak,
        "tally": tally
        and {
            "settled": tally.settled,
            "unsettled_batches": tally.unsettled_batches,
            "mean": tally.mean,
            "carried": tally.carried,
            "even": tally.even,
            "ranks": tally.ranks,
        },
        "epochs": known
        and {
            "declared": known.declared,
            "batches": known.batches,
            "updates_per_batch": known.updates_per_batch,
            "cut_short_at": known.cut_short_at,
        },
    }
    return {
        "batches": loop.batches,
        "epoch_batches": loop.epoch_batches,
        "validated_at": loop.validated_at,
        "due": loop.monitor.due,
        "due_epoch": loop.monitor.due_epoch,
        "metric_seen": loop.monitor.seen,
        "metric_comes_late": loop.monitor.comes_late,
        "cooldown_requested": loop.cooldown_requested,
        "handed_to_swa": loop.handed_to_swa,
        "late_groups": late_groups,
    } | {key: value for key, value in since_version_2.items() if value is not None}


def decode(state: Any) -> Saved:
    rule, loop = codec.decode(state), Fields(state, "state").section("loop")
    late_groups = [
        LateGroup((group.count("optimizer"), group.count("index")), group.items("parameters"), group.items("trainable"))
        for group in loop.sections("late_groups")
    ]
    monitor = SavedMonitor(
        seen=loop.of_type("metric_seen", bool),
        comes_late=loop.of_type("metric_comes_late", bool),
        due=loop.one_of("due", (None, "validation", "epoch", "later")),
        due_epoch=loop.count("due_epoch"),
        reading=loop.of_type("reading", float) if "reading" in loop else None,
        streak=loop.count("metric_streak") if "metric_streak" in loop else None,
    )
    return Saved(
        rule,
        SavedLoop(
            batches=loop.count("batches"),
            epoch_batches=loop.count("epoch_batches"),
            validated_at=loop.count("validated_at") if loop.is_set("validated_at") else None,
            late_groups=late_groups,
            monitor=monitor,
            cooldown_requested=loop.of_type("cooldown_requested", bool),
            handed_to_swa=loop.of_type("handed_to_swa", bool),
            experience=_read_experience(loop.section("epochs")) if "epochs" in loop else None,
            ahead_at=loop.count("ahead_at") if "ahead_at" in loop else None,
            tally=_read_tally(loop.section("tally")) if "tally" in loop else None,
            scale_requested=_read_request(loop.section("scale_requested")) if "scale_requested" in loop else None,
            scale_file_seen=loop.of_type("scale_file_seen", str) if "scale_file_seen" in loop else None,
            trigger_file_seen=_read_stamp(loop.section("trigger_file_seen")) if "trigger_file_seen" in loop else None,
            search=saved_search.decode(loop.section("search")) if "search" in loop else None,
            given_peak=loop.number("given_peak") if "given_peak" in loop else None,
            found_factor=loop.number("found_factor", lowest=1e-308) if "found_factor" in loop else 1.0,
        ),
    )


def _read_tally(tally: Fields) -> Tally:
    counts = tally.ticks("settled"), tally.count("unsettled_batches"), tally.ticks("mean"), tally.ticks("carried")
    return Tally(*counts, tally.of_type("even", bool), tally.count("ranks"))


def _read_request(request: Fields) -> tuple[float, int]:
    return request.number(0, lowest=1e-308), request.count(1)


def _read_stamp(seen: Fields) -> tuple[str, str]:
    return seen.of_type(0, str), seen.of_type(1, str)


def _read_experience(epochs: Fields) -> Experience:
    declared, batches = (epochs.count(key, 1) if epochs.is_set(key) else None for key in ("declared", "batches"))
    updates = epochs.ticks("updates_per_batch") if epochs.is_set("updates_per_batch") else None
    return Experience(
        declared, batches, updates, epochs.count("cut_short_at") if epochs.is_set("cut_short_at") else None
    )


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
