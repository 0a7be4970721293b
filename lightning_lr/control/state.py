"""The saved state, format version 1. A change of these fields needs a new version and a migration."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lightning_lr.control.cooldown import Cooldown, Cooling
from lightning_lr.control.history import Event, History, first_value, sentence
from lightning_lr.control.plateau import PlateauProgress
from lightning_lr.schedules.checks import brief
from lightning_lr.schedules.curves import FALLING_SHAPES
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.value import check_form, describe_form

VERSION = 1

T = TypeVar("T")


@dataclass
class Group:
    optimizer: int
    index: int
    name: str
    launched: float  # Its value in the code that was launched; the LR finder may give it another peak.
    peak: float
    joined: float = 0  # The tick at which it joined, and the length of its own warmup from there.
    join_warmup: float = 0
    smooth_from: float | None = None
    cool_from: float | None = None
    value: float = 0.0  # What the next update would use. Set on saving.
    curve_value: float = 0.0  # The same before plateau cuts and any cooldown.

    @property
    def place(self) -> tuple[int, int]:
        return self.optimizer, self.index


@dataclass
class State:
    hyperparameter: str
    schedule: dict[str, Any]
    plateau: dict[str, Any] | None
    run: Run
    groups: list[Group]
    step: float = 0
    epoch: int = 0
    epoch_start: float = 0  # The step at which this epoch began.
    warmup: float = 0  # The curve's warmup and length, in ticks.
    length: float | None = None
    warmed_up: bool = False
    kept_warmup: float | None = None  # The length of a warmup that had ended when the plan changed.
    smooth_since: float | None = None
    plateau_progress: PlateauProgress = field(default_factory=PlateauProgress)
    cooling: Cooling | None = None
    history: History = field(default_factory=History)

    @property
    def tick(self) -> float:
        return self.step if self.run.interval == "step" else self.epoch

    def record(self, kind: str, **details: Any) -> Event:
        event = {"kind": kind, "step": self.step, "epoch": self.epoch, **details}
        self.history.add(event)
        return event

    def begin_cooldown(
        self, cooldown: Cooldown, length: float, values: list[float], reason: str, second: float | None = None
    ) -> Event:
        """Fall from `values` over `length` steps, or over that many seconds from `second` on."""
        for group, value in zip(self.groups, values, strict=True):
            group.cool_from = value
        self.cooling = Cooling(int(self.step), length, cooldown.shape, cooldown.end_factor, cooldown.stop, second)
        unit = "steps" if second is None else "seconds"
        return self.record("cooldown_start", length=length, unit=unit, value=first_value(values), reason=reason)

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, saved: Any) -> "State":
        version = saved.get("version") if isinstance(saved, dict) else None
        if type(version) is int and version > VERSION:
            raise ValueError(
                f"The saved schedule state has format version {version}, and this release of lightning_lr "
                f"reads up to {VERSION}. Upgrade lightning_lr."
            )
        if type(version) is not int or version != VERSION:
            raise damaged(f"its format version is {brief(version)}")
        state = load(cls, saved)
        state._check()
        return state

    def _check(self) -> None:
        sizes = self.run.epoch_sizes
        valid = {
            "run": self.run.interval in ("step", "epoch")
            and all(size for _, size in sizes)
            and (not sizes or sizes[0][0] == 0),
            "cooling": self.cooling is None or self.cooling.shape in FALLING_SHAPES,
            "plateau_progress": max(self.plateau_progress.scale, self.plateau_progress.scale_in_use) <= 1,
            "schedule": "class_path" in self.schedule,
            "plateau": self.plateau is None or "class_path" in self.plateau,
        }
        for name in (name for name, good in valid.items() if not good):
            raise damaged(f"{name} is {brief(getattr(self, name))}")
        try:
            for form in (self.schedule, self.plateau):
                check_form(form)
                describe_form(form)
            for event in self.history.events:
                sentence(event)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged(f"its plan or events cannot be read ({error!r})") from None


def damaged(reason: str) -> ValueError:
    return ValueError(
        f"The saved lightning_lr state is damaged: {reason}. Resume from another checkpoint, or delete this "
        "state from it to continue at its global_step without the plateau's history."
    )


def load(cls: type[T], saved: Any, path: str = "state") -> T:
    """A dataclass from plain values, checked against its annotations."""
    if not isinstance(saved, dict):
        raise damaged(f"{path} is {brief(saved)}")
    fields = {}
    for name, hint in _hints(cls).items():
        if name not in saved:
            raise damaged(f"{path} lacks {name!r}")
        fields[name] = _checked(hint, saved[name], f"{path}.{name}")
    return cls(**fields)


_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _checked(hint: Any, value: Any, path: str) -> Any:
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is types.UnionType:
        return None if value is None else _checked(inner[0], value, path)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return load(hint, value, path)
    if origin in (list, tuple) and isinstance(value, list | tuple):
        hints = inner if origin is tuple and inner[-1] is not ... else inner[:1] * len(value)
        if len(hints) == len(value):
            return origin(_checked(each, item, path) for each, item in zip(hints, value, strict=True))
    elif origin in (int, float):
        lowest = -math.inf if path.endswith(".best") else 0
        if type(value) in (int, origin) and lowest <= value < math.inf:
            return value
    elif isinstance(value, origin):
        return value
    raise damaged(f"{path} is {brief(value)}")
