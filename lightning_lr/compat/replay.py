"""Any other library's scheduler as a schedule: it is stepped on a stand-in, so its values depend on the step alone."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from lightning_lr.schedules import checks, functions
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.curves import Curve, InPeak, Phase
from lightning_lr.schedules.span import GroupSettings, Span

Factory = Callable[[Optimizer], Any]
Snapshot = list[dict[str, Any]]

_TICKS_KEPT = 8
_LEFT_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}
USUAL_SETTINGS = {"momentum": 0.9}  # Where no optimizer is known, so that one-cycle can be built.


class StandIn(Optimizer):
    """It has the groups' settings, and updates nothing."""

    def __init__(self, groups: Sequence[Mapping[str, Any]]) -> None:
        super().__init__([{**group, "params": [torch.zeros(1, device="cpu")]} for group in groups], dict(groups[0]))

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


def refusal(factory: object, reason: str) -> TypeError:
    return TypeError(
        f"{checks.brief(factory)} cannot serve as a schedule: {reason}. Give a schedule such as Cosine(), a function "
        "from an optimizer to a scheduler such as partial(StepLR, step_size=3), or a function of the step in "
        "Function(...)."
    )


def own_interval(scheduler: object) -> str | None:
    """timm's schedulers know what they count."""
    if not hasattr(scheduler, "step_update") or not hasattr(scheduler, "t_in_epochs"):
        return None
    return "epoch" if scheduler.t_in_epochs else "step"


def declared_tops(scheduler: object) -> list[float] | None:
    """Return the highest rates of a scheduler that is built from them. Its steps may pass just beside those."""
    if isinstance(scheduler, OneCycleLR):
        return [float(group["max_lr"]) for group in scheduler.optimizer.param_groups]
    return [float(rate) for rate in scheduler.max_lrs] if isinstance(scheduler, CyclicLR) else None


def check_scheduler(factory: object, scheduler: Any, optimizer: Optimizer) -> None:
    if not callable(getattr(scheduler, "step", None)) or isinstance(scheduler, Optimizer):
        raise refusal(factory, f"it returns {checks.brief(scheduler)}, which is not a scheduler")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise refusal(factory, "its scheduler is not on the optimizer that it was given")
    if own_interval(scheduler) is None and not functions.accepts(scheduler.step, 0):
        raise refusal(factory, f"its step{inspect.signature(scheduler.step)} needs more than the count of steps")
    if own_interval(scheduler) is not None and "Plateau" in type(scheduler).__name__:
        raise refusal(factory, "it needs a metric, so use plateau=Plateau(...) in its place")


class _Replay:
    """One scheduler on one stand-in. It moves forward, and starts again to go back."""

    def __init__(self, factory: Factory, groups: Snapshot, interval: str) -> None:
        self._factory = factory
        self.groups = groups
        self._interval = interval
        self._kept: dict[int, Snapshot] = {}
        self._tick = math.inf
        self._advance: Callable[[int], object] = int
        self._optimizer = StandIn(groups)
        self.tops: list[float] | None = None
        self.length: int | None = None  # Set where the scheduler refuses to step on. Its last value then holds.
        self._start()

    def _start(self) -> None:
        self._optimizer = optimizer = StandIn(self.groups)
        try:
            scheduler = self._factory(optimizer)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise refusal(self._factory, f"on {len(self.groups)} group(s) it failed with {error!r}") from error
        check_scheduler(self._factory, scheduler, optimizer)
        if (interval := own_interval(scheduler)) not in (None, self._interval):
            raise ValueError(f"This scheduler counts {interval}s, as its t_in_epochs says: pass interval={interval!r}.")
        self.tops = declared_tops(scheduler)
        self.length = scheduler.total_steps if isinstance(scheduler, OneCycleLR) else None
        optimizer.step()  # Or torch would warn of the order of the calls.
        if interval is None:
            self._advance = lambda tick: scheduler.step()
        else:
            self._advance = scheduler.step if interval == "epoch" else scheduler.step_update
            self._advance(0)
        self._tick = 0

    def at(self, tick: int) -> Snapshot:
        tick = tick if self.length is None else min(tick, self.length - 1)
        if tick not in self._kept:
            if tick < self._tick:
                self._start()
            reached = int(self._tick)
            self._tick = math.inf  # After an error it must start again.
            for next_tick in range(reached + 1, tick + 1):
                if next_tick == tick:  # A resume asks for the one before, too.
                    self._keep(tick - 1, [dict(group) for group in self._optimizer.param_groups])
                self._advance(next_tick)
            self._tick = tick
        return self._keep(tick, self._kept.get(tick) or [dict(group) for group in self._optimizer.param_groups])

    def _keep(self, tick: int, snapshot: Snapshot) -> Snapshot:
        self._kept.pop(tick, None)
        self._kept[tick] = snapshot
        if len(self._kept) > _TICKS_KEPT:
            del self._kept[next(iter(self._kept))]
        return snapshot

    def check_repeatable(self) -> None:
        twin = _Replay(self._factory, self.groups, self._interval)
        for tick in (0, 1):
            if [group["lr"] for group in self.at(tick)] != [group["lr"] for group in twin.at(tick)]:
                raise refusal(self._factory, "it gives other rates each time, so a resume and the ranks would differ")


class _Replayed(Curve):
    in_peak = InPeak.OTHER
    sets_other_keys = True

    def __init__(self, replays: Callable[[], list[_Replay]], name: str) -> None:
        self._replays = functools.cache(replays)
        self._name = name

    @property
    def length(self) -> float | None:  # type: ignore[override]
        return self._replays()[0].length

    @property
    def tops(self) -> list[float] | None:  # type: ignore[override]
        return [top for replay in self._replays() for top in replay.tops or ()] or None

    def at(self, tick: float, peak: float) -> float:
        return self.values(tick, [peak])[0]

    def values(self, tick: float, peaks: Sequence[float], scale: float = 1.0) -> list[float]:
        rates = [float(group["lr"]) for replay in self._replays() for group in replay.at(int(tick))] if peaks else []
        if not all(-1e-12 < rate < math.inf for rate in rates):
            raise ValueError(
                f"The scheduler {self._name} gave {rates} at step {tick:g}. A rate must be finite and not negative."
            )
        return [max(rate, 0.0) * scale for rate in rates]

    def other_keys(self, tick: float) -> list[dict[str, Any]]:
        return [
            {key: now[key] for key in first if key != "lr" and now.get(key, first[key]) is not first[key]}
            for replay in self._replays()
            for first, now in zip(replay.groups, replay.at(int(tick)), strict=True)
        ]

    def phases(self, since: float = 0) -> Iterator[Phase]:
        return iter([Phase(0, self._name.partition("(")[0].rpartition(".")[2].partition("#")[0])] if since <= 0 else [])


class Described:
    """A `partial` that prints as the call which it stands for. Checkpoints compare plans by that."""

    def __init__(self, factory: "functools.partial[Any]") -> None:
        self._factory = factory

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the `partial`, which `_Scheduler` wraps again."""
        return copy.copy, (self._factory,)

    def __call__(self, optimizer: Optimizer) -> Any:
        return self._factory(optimizer)

    def __repr__(self) -> str:
        factory = self._factory
        named = (f"{name}={_describe(value)}" for name, value in sorted(factory.keywords.items()))
        name = getattr(factory.func, "__name__", None) or _describe(factory.func)
        return f"{name}({', '.join([*map(_describe, factory.args), *named])})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Described) and repr(other) == repr(self)


def _describe(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    return functions.name_of(value) if callable(value) else repr(value)


class _Scheduler(Schedule):
    _may_use_total = False
    _is_replayed = True

    def __init__(self, factory: Callable[..., Any]) -> None:
        self.factory = functions.remember(Described(factory) if isinstance(factory, functools.partial) else factory)
        self._latest: list[_Replay] = []  # A new plan for the same groups need not step from 0 again.

    def __repr__(self) -> str:
        return functions.name_of(self.factory)

    def _body(self, span: Span, warmup: float) -> Curve:
        span.findings.runs_users_code = True
        groups = span.groups or (GroupSettings(0, span.first_peak, {}),)
        return _Replayed(functools.partial(self._replays, groups, span.run.interval), repr(self))

    def _replays(self, groups: Sequence[GroupSettings], interval: str) -> list[_Replay]:
        if isinstance(self.factory, functions.Absent):
            raise ValueError(f"The scheduler {self!r} was saved by name only: give the callback its factory.")
        wanted = [list(map(_stand_in_group, own)) for _, own in groupby(groups, key=lambda group: group.optimizer)]
        if [(replay.groups, replay._interval) for replay in self._latest] != [(own, interval) for own in wanted]:
            replays = [_Replay(self.factory, own, interval) for own in wanted]
            for replay in replays:
                replay.check_repeatable()
            self._latest[:] = replays
        return list(self._latest)


def _stand_in_group(group: GroupSettings) -> dict[str, Any]:
    settings = {
        key: value for key, value in (group.settings or USUAL_SETTINGS).items() if key not in _LEFT_BY_SCHEDULERS
    }
    return settings | {"lr": group.peak / (settings.get("lr_scale") or 1)}
