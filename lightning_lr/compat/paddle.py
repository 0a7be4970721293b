"""Paddle's two base classes for users' own schedules. An instance can be given wherever a schedule can."""

import copy
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from lightning_lr.compat.base import per_unit_of_first_peak
from lightning_lr.schedules import checks, functions
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.curves import Curve, Factor, Formula, Scaled
from lightning_lr.schedules.span import Span

__all__ = ["LearningRateDecay", "LearningRateEpochDecay"]


class _PaddleSchedule(Schedule):
    def __init__(self, rate: Callable[[float], float]) -> None:
        self.rate = functions.remember(_RateOf(rate) if isinstance(rate, LearningRateDecay) else rate)

    def _body(self, span: Span, warmup: float) -> Curve:
        return Scaled(Formula(self.rate, "paddle"), [Factor(per_unit_of_first_peak(span))])


class _RateOf:
    """The rate at any tick. It works on copies, so the user's object is never moved."""

    def __init__(self, decay: "LearningRateDecay") -> None:
        self.decay = copy.deepcopy(decay)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the user's object, which `_PaddleSchedule` wraps again."""
        return copy.copy, (self.decay,)

    def __call__(self, tick: float) -> float:
        return copy.copy(self.decay)._rate_after(int(tick))

    def __repr__(self) -> str:
        plain = (int, float, str, list, tuple)
        settings = (f"{k}={v!r}" for k, v in vars(self.decay).items() if isinstance(v, plain) and k != "keys")
        return f"{type(self.decay).__name__}({', '.join(settings)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _RateOf) and repr(other) == repr(self)


class LearningRateDecay:
    """Subclass it and write `step()`, which computes a rate from `self.step_num`.

    Args:
        begin: The first `step_num`.
        step: What each call adds to `step_num`.
        dtype: The type of the tensor that a call returns.

    Example:
        >>> from lightning_lr.compat.paddle import LearningRateDecay
        >>> class Halving(LearningRateDecay):
        ...     def step(self):
        ...         return 0.5**self.step_num
        >>> decay = Halving()
        >>> [decay().item() for _ in range(3)]
        [1.0, 0.5, 0.25]
    """

    _interval: ClassVar[str] = "step"

    def __init__(self, begin: int = 0, step: int = 1, dtype: str = "float32") -> None:
        self.step_num = begin
        self.step_size = step
        self.dtype = dtype

    def step(self) -> Any:
        """The rate at `self.step_num`. Write this in your subclass."""
        raise NotImplementedError(f"{type(self).__name__} must define step().")

    def __call__(self) -> torch.Tensor:
        rate = self.create_lr_var(self.step())
        self.step_num += self.step_size
        return rate

    def create_lr_var(self, lr: Any) -> torch.Tensor:
        """Wrap a rate.

        Args:
            lr: Any number.

        Returns:
            A tensor with that one element.
        """
        dtype = getattr(torch, checks.choice("dtype", self.dtype, ("float16", "float32", "float64")))
        return torch.tensor([float(lr)], dtype=dtype)

    def _state_keys(self) -> None:
        self.keys = ["step_num"]

    def state_dict(self) -> dict[str, Any]:
        """The position, in plain values."""
        self._state_keys()
        values = {key: getattr(self, key) for key in self.keys if hasattr(self, key)}
        return {key: value.item() if hasattr(value, "item") else value for key, value in values.items()}

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to a saved position.

        Args:
            state_dict: What `state_dict()` returned.

        Raises:
            RuntimeError: If it lacks a key.
        """
        self._state_keys()
        if missing := [key for key in self.keys if key not in state_dict and hasattr(self, key)]:
            raise RuntimeError(f"The state lacks {', '.join(missing)}: give one saved by {type(self).__name__}.")
        if extra := [str(key) for key in state_dict if key not in self.keys]:
            checks.warn(f"{type(self).__name__} does not use these keys of the state: {', '.join(extra)}.")
        for key in state_dict.keys() & self.keys:
            setattr(self, key, state_dict[key])

    set_dict = load_state_dict = set_state_dict

    def _rate_after(self, ticks: int) -> float:
        self.step_num += ticks * self.step_size
        return float(self.step())

    def _as_schedule(self) -> Schedule:
        return _PaddleSchedule(_RateOf(self))


class LearningRateEpochDecay(LearningRateDecay):
    """Subclass it and write `get_lr()`, which computes a rate from `self.base_lr` and `self.epoch_num`.

    Args:
        learning_rate: The base rate.
        dtype: The type of the tensor that a call returns. By default "float32".

    Raises:
        TypeError: If the rate is not a number.

    Example:
        >>> from lightning_lr.compat.paddle import LearningRateEpochDecay
        >>> class Halving(LearningRateEpochDecay):
        ...     def get_lr(self):
        ...         return self.base_lr * 0.5**self.epoch_num
        >>> decay = Halving(1.0)
        >>> decay.epoch()
        >>> decay().item()
        0.5
    """

    _interval = "epoch"
    learning_rate: Any

    def __init__(self, learning_rate: float, dtype: str | None = None) -> None:
        if isinstance(learning_rate, bool) or not isinstance(learning_rate, numbers.Real):
            raise TypeError(f"learning_rate={checks.brief(learning_rate)} is not a number: give one such as 0.1.")
        self.base_lr = self.learning_rate = checks.number("learning_rate", learning_rate)
        self.dtype = dtype or "float32"
        self.epoch(0)

    def get_lr(self) -> Any:
        """The rate in `self.epoch_num`. Write this in your subclass."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr().")

    def __call__(self) -> torch.Tensor:
        return self.create_lr_var(self.learning_rate)

    def epoch(self, epoch: int | None = None) -> None:
        """Move on by one epoch.

        Args:
            epoch: The epoch to move to instead.
        """
        self.epoch_num: int = self.epoch_num + 1 if epoch is None else epoch
        self.learning_rate = self.get_lr()

    def _state_keys(self) -> None:
        self.keys = ["epoch_num", "learning_rate"]

    def _rate_after(self, ticks: int) -> float:
        self.epoch(self.epoch_num + ticks)
        return float(self.learning_rate)


_LearningRateEpochDecay = LearningRateEpochDecay
