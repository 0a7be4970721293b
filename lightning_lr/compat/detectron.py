"""The Detectron-style warmup schedulers. `warmup_epochs` counts calls of `step()`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_lr.compat.base import DropIn, Translation
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule, as_schedule
from lightning_lr.schedules.choices import WarmupMethod
from lightning_lr.schedules.curves import Curve
from lightning_lr.schedules.decays import WSD, Constant, Cosine
from lightning_lr.schedules.endless import Exponential
from lightning_lr.schedules.span import Span
from lightning_lr.schedules.stepwise import MultiStep

__all__ = ["WarmupCosineAnnealingLR", "WarmupExponentialLR", "WarmupMultiStepLR"]

_WARMUP_EPOCHS = 2


class _FractionalWarmup(Schedule):
    """A schedule whose warmup ends between two ticks, which a native length cannot."""

    def __init__(self, schedule: Schedule, ticks: float) -> None:
        self.schedule = as_schedule(schedule)
        self.ticks = checks.number("ticks", ticks)

    def _body(self, span: Span, warmup: float) -> Curve:
        return self.schedule._curve(replace(span, warmup=self.ticks))


def _warmed_up(build: Callable[..., Schedule], epochs: float, factor: float, method: str = "linear") -> Translation:
    length = checks.number("warmup_epochs", epochs)
    start = checks.number("warmup_factor", factor)
    shape = checks.choice("warmup_method", method, WarmupMethod)
    schedule = build(warmup=math.ceil(length), start_factor=start, warmup_shape=shape) if length else build()
    schedule = schedule if length.is_integer() else _FractionalWarmup(schedule, length)
    if not length:
        return Translation(schedule)
    return Translation(schedule, epoch_argument="default" if length == _WARMUP_EPOCHS else "given")


def _report(scheduler: DropIn, unknown: dict[str, Any]) -> None:
    if unknown:
        checks.warn(f"{type(scheduler).__name__} ignores the unknown arguments {', '.join(unknown)}.")


class WarmupMultiStepLR(DropIn):
    """The warmup factor times `gamma` for each milestone passed.

    Args:
        optimizer: Each group's rate is its base rate.
        milestones: The steps at which the rate drops.
        gamma: The factor of each drop.
        warmup_factor: Where the warmup starts, as a share of the base rate.
        warmup_epochs: The length of the warmup, in calls of `step()`.
        warmup_method: "linear" or "constant".
        last_epoch: The step to go on from. -1 starts afresh.
        unknown: Ignored, with a warning.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat.detectron import WarmupMultiStepLR
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = WarmupMultiStepLR(optimizer, milestones=[1], warmup_epochs=0)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.1]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Sequence[float],
        gamma: float = 0.1,
        warmup_factor: float = 0.001,
        warmup_epochs: float = _WARMUP_EPOCHS,
        warmup_method: WarmupMethod = "linear",
        last_epoch: int = -1,
        **unknown: Any,
    ) -> None:
        _report(self, unknown)
        warmup = {"warmup_factor": warmup_factor, "warmup_epochs": warmup_epochs, "warmup_method": warmup_method}
        super().__init__(optimizer, {"milestones": list(milestones), "gamma": gamma, **warmup}, last_epoch)

    def _translate(
        self, milestones: Sequence[float], gamma: float, warmup_factor: float, warmup_epochs: float, warmup_method: str
    ) -> Translation:
        counts = [math.ceil(checks.number("milestones", milestone)) for milestone in milestones]
        build = partial(MultiStep, counts, gamma) if counts else Constant
        return _warmed_up(build, warmup_epochs, warmup_factor, warmup_method)


class WarmupExponentialLR(DropIn):
    """A warmup, then `gamma` at every step.

    Args:
        optimizer: Each group's rate is its base rate.
        gamma: The factor of each drop.
        last_epoch: The step to go on from. -1 starts afresh.
        warmup_epochs: The length of the warmup, in calls of `step()`.
        warmup_factor: Where the warmup starts, as a share of the base rate.
        verbose: Accepted, and prints nothing.
        unknown: Ignored, with a warning.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat.detectron import WarmupExponentialLR
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = WarmupExponentialLR(optimizer, gamma=0.5, warmup_epochs=0)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.5]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        gamma: float,
        last_epoch: int = -1,
        warmup_epochs: float = _WARMUP_EPOCHS,
        warmup_factor: float = 1 / 3,
        verbose: bool = False,
        **unknown: Any,
    ) -> None:
        _report(self, unknown)
        settings = {"gamma": gamma, "warmup_epochs": warmup_epochs, "warmup_factor": warmup_factor, "verbose": verbose}
        super().__init__(optimizer, settings, last_epoch)

    def _translate(self, gamma: float, warmup_epochs: float, warmup_factor: float, verbose: bool) -> Translation:
        return _warmed_up(partial(Exponential, gamma), warmup_epochs, warmup_factor)


class WarmupCosineAnnealingLR(DropIn):
    """A warmup, the base rate up to `delay_iters`, then half a cosine to `eta_min_lr` at `max_iters`.

    Args:
        optimizer: Each group's rate is its base rate.
        max_iters: The step at which the cosine ends.
        delay_iters: The step at which the cosine starts.
        eta_min_lr: The rate at the end.
        warmup_factor: Where the warmup starts, as a share of the base rate.
        warmup_epochs: The length of the warmup, in calls of `step()`.
        warmup_method: "linear" or "constant".
        last_epoch: The step to go on from. -1 starts afresh.
        unknown: Ignored, with a warning.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat.detectron import WarmupCosineAnnealingLR
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = WarmupCosineAnnealingLR(optimizer, max_iters=2, warmup_epochs=0)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.5]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_iters: int,
        delay_iters: int = 0,
        eta_min_lr: float = 0.0,
        warmup_factor: float = 0.001,
        warmup_epochs: float = _WARMUP_EPOCHS,
        warmup_method: WarmupMethod = "linear",
        last_epoch: int = -1,
        **unknown: Any,
    ) -> None:
        _report(self, unknown)
        warmup = {"warmup_factor": warmup_factor, "warmup_epochs": warmup_epochs, "warmup_method": warmup_method}
        cosine = {"max_iters": max_iters, "delay_iters": delay_iters, "eta_min_lr": eta_min_lr}
        super().__init__(optimizer, cosine | warmup, last_epoch)

    def _translate(
        self,
        max_iters: int,
        delay_iters: int,
        eta_min_lr: float,
        warmup_factor: float,
        warmup_epochs: float,
        warmup_method: str,
    ) -> Translation:
        delay = max(checks.whole_number("delay_iters", delay_iters), checks.number("warmup_epochs", warmup_epochs))
        length = checks.whole_number("max_iters", max_iters)
        end = checks.number("eta_min_lr", eta_min_lr)
        if length < delay:  # There is no time left for the cosine.
            length = math.floor(delay) + 1
        build: Callable[..., Schedule] = partial(Cosine, length=length, end_value=end)
        if delay % 1 == 0:
            build = partial(WSD, length - int(delay), "cosine", length=length, end_value=end)
        return _warmed_up(build, warmup_epochs, warmup_factor, warmup_method)
