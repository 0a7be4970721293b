"""The Detectron-style warmup schedulers. `warmup_epochs` counts calls of `step()`."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_lr.compat.base import DropIn, Translation
from lightning_lr.schedules import checks
from lightning_lr.schedules.choices import WarmupMethod
from lightning_lr.schedules.decays import WSD, Constant, Exponential
from lightning_lr.schedules.stepwise import MultiStep

__all__ = ["WarmupCosineAnnealingLR", "WarmupExponentialLR", "WarmupMultiStepLR"]


def _warmup(epochs: int, factor: float, method: str = "linear") -> dict[str, Any]:
    length, start = checks.whole_number("warmup_epochs", epochs), checks.number("warmup_factor", factor)
    shape = checks.choice("warmup_method", method, WarmupMethod)
    return {"warmup": length, "start_factor": start, "warmup_shape": shape} if length else {}


def _report(scheduler: DropIn, unknown: dict[str, Any]) -> None:
    if unknown:
        checks.warn(f"{type(scheduler).__name__} ignores the unknown arguments {', '.join(unknown)}.")


class WarmupMultiStepLR(DropIn):
    """The warmup factor times `gamma` for each milestone passed."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Sequence[int],
        gamma: float = 0.1,
        warmup_factor: float = 0.001,
        warmup_epochs: int = 2,
        warmup_method: WarmupMethod = "linear",
        last_epoch: int = -1,
        **unknown: Any,
    ) -> None:
        _report(self, unknown)
        warmup = _warmup(warmup_epochs, warmup_factor, warmup_method)
        counts = [checks.whole_number("milestones", milestone) for milestone in milestones]
        schedule = MultiStep(counts, gamma, **warmup) if counts else Constant(**warmup)
        super().__init__(optimizer, Translation(schedule), last_epoch)


class WarmupExponentialLR(DropIn):
    """A warmup, then `gamma` at every step. `verbose` is accepted, and prints nothing."""

    def __init__(
        self,
        optimizer: Optimizer,
        gamma: float,
        last_epoch: int = -1,
        warmup_epochs: int = 2,
        warmup_factor: float = 1 / 3,
        verbose: bool = False,
    ) -> None:
        schedule = Exponential(gamma, **_warmup(warmup_epochs, warmup_factor))
        super().__init__(optimizer, Translation(schedule), last_epoch)


class WarmupCosineAnnealingLR(DropIn):
    """A warmup, the base rate up to `delay_iters`, then half a cosine to `eta_min_lr` at `max_iters`."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iters: int,
        delay_iters: int = 0,
        eta_min_lr: float = 0.0,
        warmup_factor: float = 0.001,
        warmup_epochs: int = 2,
        warmup_method: WarmupMethod = "linear",
        last_epoch: int = -1,
        **unknown: Any,
    ) -> None:
        _report(self, unknown)
        warmup = _warmup(warmup_epochs, warmup_factor, warmup_method)
        delay = max(checks.whole_number("delay_iters", delay_iters), warmup.get("warmup", 0))
        length = checks.whole_number("max_iters", max_iters, at_least=delay)
        end = checks.number("eta_min_lr", eta_min_lr)
        schedule = WSD(length - delay, "cosine", length=length, end_value=end, **warmup)
        super().__init__(optimizer, Translation(schedule), last_epoch)
