"""Records what happened to the rate: the events, and a sample of the values. Both have a bounded size."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Event = dict[str, Any]

MAX_EVENTS = 200
_FIRST_EVENTS_KEPT = 20
_MAX_SAMPLES = 256


@dataclass
class History:
    events: list[Event] = field(default_factory=list)
    dropped: int = 0
    samples: list[tuple[float, float]] = field(default_factory=list)  # Steps or amounts, and the first group's values.
    stride: int = 1
    next_sample: float = 0

    def add(self, event: Event) -> None:
        self.events.append(event)
        if len(self.events) > MAX_EVENTS:
            # Skips go first, so that they cannot crowd out what moved the rate.
            middle = range(_FIRST_EVENTS_KEPT, MAX_EVENTS - _FIRST_EVENTS_KEPT)
            del self.events[next((i for i in middle if self.events[i]["kind"] == "skip"), _FIRST_EVENTS_KEPT)]
            self.dropped += 1

    def sample(self, step: float, position: float, value: float) -> None:
        self.samples.append((position, value))
        if len(self.samples) > _MAX_SAMPLES:
            self.samples = self.samples[::2]
            self.stride *= 2
        self.next_sample = step + self.stride


_SENTENCES = {
    "warmup_end": "the warmup ended at {value:.4g}",
    "plateau_cut": (
        "plateau cut from {before:.4g} to {after:.4g}: {monitor} was {metric:.6g}, "
        "and had not improved on {best} for {waited} reading{s}"
    ),
    "plateau_taken_over": (
        "the plateau rule took over from the checkpoint's ReduceLROnPlateau: a rate of {value:.4g}, a best of {best} "
        "and {waited} reading{s} without improvement"
    ),
    "plateau_stop": "{monitor} stalled at {metric:.6g} after {cuts} cut{s}, which is max_cuts, so the run ends",
    "best_restored": "the weights and optimizer state went back to those of the best {monitor}, {best:.6g}",
    "skip": "an update was skipped, since {reason} ({count} so far)",
    "rewind": (
        "{reason}: the weights and optimizer state went back to step {to_step:.0f}, and the rate from {before:.4g} "
        "to {after:.4g}"
    ),
    "cuts_undone": (
        "the loss had risen alike after each of {rewinds} rewinds, so the rate went back from {before:.4g} to "
        "{after:.4g}, and the run is no longer judged by its loss"
    ),
    "group_joined": "group {group} joined with a peak of {peak:.4g}",
    "plan_change": "the plan changed ({changes}); on_change={on_change!r} took the value from {before:.4g} "
    "to {after:.4g}",
    "run_changed": "the run differed from its plan ({changes}), which took the value from {before:.4g} to {after:.4g}",
    "epochs_resized": "{changes}, and the curve keeps its place in epochs",
    "scale_set": "the scale was set from {before:.4g} to {after:.4g}{ramp}",
    "peak_found": "the learning-rate finder set the peak to {peak:.4g}",
    "peak_searched": "the highest peak was set to {peak:.4g}, as the peak search had chosen",
    "cooldown_start": "a cooldown over {length:.6g} {unit} began from {value:.4g} ({reason})",
    "cooldown_end": "the cooldown ended at {value:.4g}",
    "schedule_end": "the schedule has reached 0 for good, so the run ends",
    "swa": "StochasticWeightAveraging took the rate over from {value:.4g}",
}


def first_value(values: Iterable[float]) -> float:
    """Return the first group's value, which events quote. It is 0 while a rule waits for its groups."""
    return next(iter(values), 0.0)


def where(event: Event) -> str:
    """Return a sentence on where the fault behind a skip or a rewind was seen, with a space before it."""
    if "batch_idx" not in event:
        return ""
    module = f", first in the module {event['module']!r}: {event['symptom']}" if event["module"] else ""
    return f" The fault showed in batch {event['batch_idx']} of epoch {event['epoch']} on rank {event['rank']}{module}."


def sentence(event: Event) -> str:
    words = dict(event)
    if event["kind"] in ("plateau_cut", "plateau_taken_over"):
        unknown = "any earlier value" if event["kind"] == "plateau_cut" else "nothing"
        words["best"] = unknown if event["best"] is None else f"{event['best']:.6g}"
        words["s"] = "" if event["waited"] == 1 else "s"
    if event["kind"] == "plateau_stop":
        words["s"] = "" if event["cuts"] == 1 else "s"
    if "changes" in event:
        words["changes"] = "; ".join(event["changes"])
    if event["kind"] == "scale_set":
        words["ramp"] = f", over {event['over']:.0f} steps" if event["over"] else ""
    what = _SENTENCES.get(event["kind"], "there was an event of kind {kind!r}")  # From a later release.
    return f"At step {event['step']:.0f} (epoch {event['epoch']}), {what.format(**words)}.{where(event)}"
