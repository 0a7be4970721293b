"""The five schedules of pytorch-transformers 1.x."""

from functools import partial
from typing import ClassVar

from torch.optim import Optimizer

from lightning_lr.compat.base import DropIn, Translation
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.curves import PEAK, Curve, Formula, Hold, Level, WarmedUp, cosine, ramp
from lightning_lr.schedules.decays import Constant
from lightning_lr.schedules.span import Span

__all__ = [
    "ConstantLRSchedule",
    "WarmupConstantSchedule",
    "WarmupCosineSchedule",
    "WarmupCosineWithHardRestartsSchedule",
    "WarmupLinearSchedule",
]


class _TransformersCurve(Schedule):
    """Unlike the native lengths, these may be fractions: `warmup_steps=0.1 * t_total` is common."""

    def __init__(self, shape: str, warmup_steps: float, t_total: float = 0, cycles: float = 1.0) -> None:
        self.shape = checks.choice("shape", shape, ("constant", "linear", "cosine", "restarts"))
        self.warmup_steps = checks.number("warmup_steps", warmup_steps)
        self.t_total = checks.number("t_total", t_total)
        self.cycles = checks.number("cycles", cycles)

    def _body(self, span: Span, warmup: float) -> Curve:
        length = max(1, self.t_total - self.warmup_steps)
        decay: Curve = Hold(PEAK)
        if self.shape == "linear":
            decay = ramp(PEAK, Level(0.0), length, "linear")
        elif self.shape != "constant":
            decay = Formula(partial(self._wave, length), self.shape, length)
        if not self.warmup_steps:
            return decay
        span.findings.warmup_counts.add(self.warmup_steps)
        span.warn_if_beyond_end(f"The end of the warmup ({self.warmup_steps:g} steps)", self.warmup_steps)
        return WarmedUp(ramp(Level(0.0), PEAK, self.warmup_steps, "linear"), decay)

    def _wave(self, length: float, tick: float) -> float:
        turns = self.cycles * tick / length
        if self.shape == "cosine":
            return 1 - cosine(2 * turns)
        return 0.0 if tick >= length else 1 - cosine(turns % 1)


class _TransformersSchedule(DropIn):
    _shape: ClassVar[str] = "constant"

    def _translate(self, **settings: float) -> Translation:
        return Translation(_TransformersCurve(self._shape, **settings) if settings else Constant())


class ConstantLRSchedule(_TransformersSchedule):
    """The base rate throughout.

    Args:
        optimizer: Each group's rate is its base rate.
        last_epoch: The step to go on from. -1 starts afresh.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat.transformers import ConstantLRSchedule
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = ConstantLRSchedule(optimizer)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [1.0]
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        super().__init__(optimizer, {}, last_epoch)


class WarmupConstantSchedule(_TransformersSchedule):
    """A linear warmup, then the base rate.

    Args:
        optimizer: Each group's rate is its base rate.
        warmup_steps: The length of the warmup.
        last_epoch: The step to go on from. -1 starts afresh.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat.transformers import WarmupConstantSchedule
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = WarmupConstantSchedule(optimizer, warmup_steps=4)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.25]
    """

    def __init__(self, optimizer: Optimizer, warmup_steps: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, {"warmup_steps": warmup_steps}, last_epoch)


class WarmupLinearSchedule(_TransformersSchedule):
    """A linear warmup, then a straight line to 0 at `t_total`.

    Args:
        optimizer: Each group's rate is its base rate.
        warmup_steps: The length of the warmup.
        t_total: The step at which the curve ends.
        last_epoch: The step to go on from. -1 starts afresh.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat.transformers import WarmupLinearSchedule
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = WarmupLinearSchedule(optimizer, warmup_steps=0, t_total=4)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.75]
    """

    _shape = "linear"

    def __init__(self, optimizer: Optimizer, warmup_steps: float, t_total: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, {"warmup_steps": warmup_steps, "t_total": t_total}, last_epoch)


class WarmupCosineSchedule(_TransformersSchedule):
    """A linear warmup, then `cycles` whole cosine waves up to `t_total`.

    Args:
        optimizer: Each group's rate is its base rate.
        warmup_steps: The length of the warmup.
        t_total: The step at which the curve ends.
        cycles: How many waves or decays there are.
        last_epoch: The step to go on from. -1 starts afresh.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat.transformers import WarmupCosineSchedule
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = WarmupCosineSchedule(optimizer, warmup_steps=2, t_total=10)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.5]
    """

    _shape = "cosine"

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: float,
        t_total: float,
        cycles: float = 0.5,
        last_epoch: int = -1,
    ) -> None:
        super().__init__(optimizer, {"warmup_steps": warmup_steps, "t_total": t_total, "cycles": cycles}, last_epoch)


class WarmupCosineWithHardRestartsSchedule(_TransformersSchedule):
    """A linear warmup, then `cycles` cosine decays up to `t_total`.

    Args:
        optimizer: Each group's rate is its base rate.
        warmup_steps: The length of the warmup.
        t_total: The step at which the curve ends.
        cycles: How many waves or decays there are.
        last_epoch: The step to go on from. -1 starts afresh.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr.compat.transformers import WarmupCosineWithHardRestartsSchedule
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = WarmupCosineWithHardRestartsSchedule(optimizer, warmup_steps=2, t_total=10, cycles=2)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.5]
    """

    _shape = "restarts"

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: float,
        t_total: float,
        cycles: float = 1.0,
        last_epoch: int = -1,
    ) -> None:
        super().__init__(optimizer, {"warmup_steps": warmup_steps, "t_total": t_total, "cycles": cycles}, last_epoch)
