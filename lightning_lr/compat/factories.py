"""A function from an optimizer to a scheduler, as a plan for the callback."""

import functools
import math
from dataclasses import replace
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_lr.compat import replay
from lightning_lr.compat.base import DropIn, Probe, Translation
from lightning_lr.control.plateau import Plateau
from lightning_lr.schedules import checks, functions
from lightning_lr.schedules.decays import Constant


class _TorchPlateau(Plateau):
    """torch's rule skips a cut that is too small to matter, group by group."""

    _has_floor = True

    def __init__(self, eps: float = 1e-8, **settings: Any) -> None:
        super().__init__(**settings)
        self.eps = checks.number("eps", eps)

    def _reduced(self, values: list[float], scale: float, peaks: list[float]) -> list[float]:
        cut = super()._reduced(values, scale, peaks)
        return [max(reduced, self._floor(value)) for reduced, value in zip(cut, values, strict=True)]

    def _floor(self, value: float) -> float:
        first_cut = value * (1 - self.factor)
        if first_cut <= self.eps or not self.eps:
            return value if self.eps else 0.0
        return value * self.factor ** math.ceil(math.log(self.eps / first_cut, self.factor))


def translate(factory: replay.Factory) -> Translation:
    """It is tried on one group, since the optimizer does not exist yet. What only that can decide comes later."""
    is_partial = isinstance(factory, functools.partial)
    target = factory.func if isinstance(factory, functools.partial) else factory
    described: Any = functools.partial(factory) if isinstance(factory, type) else factory
    described = replay.Described(described) if is_partial or isinstance(factory, type) else factory
    is_drop_in = isinstance(target, type) and issubclass(target, DropIn)
    if not is_drop_in and not functions.accepts(factory, 1):
        raise replay.refusal(
            described, "it cannot be called with just an optimizer, so some argument is missing or unknown"
        )
    keywords = getattr(factory, "keywords", ())
    probe = Probe()
    try:
        scheduler = factory(probe)
    except Exception as error:
        if is_drop_in:
            raise
        if isinstance(error, TypeError):
            raise replay.refusal(described, f"given an optimizer, it failed with {error!r}") from error
        return Translation(replay._Scheduler(described))  # It may need the real groups, or the Trainer.
    if isinstance(scheduler, DropIn) and type(scheduler).step.__module__.startswith("lightning_lr."):
        translation = scheduler._translation
        if translation.epoch_argument and "warmup_epochs" in keywords:
            return replace(translation, epoch_argument="given")
        return translation
    if isinstance(scheduler, ReduceLROnPlateau):
        return Translation(Constant(), plateau_of(scheduler, names_mode="mode" in keywords))
    if not isinstance(scheduler, DropIn):
        replay.check_scheduler(described, scheduler, probe)
    return Translation(replay._Scheduler(described), interval=replay.own_interval(scheduler))


def plateau_of(scheduler: ReduceLROnPlateau, *, names_mode: bool) -> Plateau:
    if any(getattr(type(scheduler), name) is not getattr(ReduceLROnPlateau, name) for name in ("step", "_reduce_lr")):
        raise replay.refusal(type(scheduler), "it reads a metric in its own way, so use plateau=Plateau(...) instead")
    names = ("factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
    mode = scheduler.mode if names_mode or scheduler.mode == "max" else None  # torch's default tells nothing.
    return _TorchPlateau(mode=mode, min_lr=scheduler.min_lrs[0], **{name: getattr(scheduler, name) for name in names})
