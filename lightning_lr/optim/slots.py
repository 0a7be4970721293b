"""One scheduled number in one parameter group."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_lr.schedules import checks

# For each optimizer and each tensor rate, the values left in it and the peaks they came from. One that is
# used for a second run would otherwise pass its decayed value off as the peak.
_LEFT_BEHIND: Any = WeakIdKeyDictionary()


def locate(group: dict[str, Any], hyperparameter: str) -> tuple[str, int | None]:
    """The key, and the position within it where it holds several numbers."""
    if hyperparameter == "momentum" and "momentum" not in group and "betas" in group:
        return "betas", 0
    key, dot, position = hyperparameter.rpartition(".")
    several = group.get(key)
    if dot and position.isdigit() and isinstance(several, tuple | list) and int(position) < len(several):
        return key, int(position)
    if _is_number(group.get(hyperparameter)):
        return hyperparameter, None
    known = [key for key, value in group.items() if _is_number(value)]
    for key, value in group.items():
        if key != "params" and isinstance(value, tuple | list) and all(map(_is_number, value)):
            known += [f"{key}.{position}" for position in range(len(value))]
    raise ValueError(
        f"hyperparameter={hyperparameter!r} is not a number in this optimizer's groups."
        f"{checks.suggestion(hyperparameter, known)} They have: {', '.join(known)}."
    )


def held(group: dict[str, Any], hyperparameter: str) -> Any:
    key, position = locate(group, hyperparameter)
    return group[key] if position is None else group[key][position]


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class Slot:
    """It looks its group up on every use, because loading an optimizer's state replaces the dicts."""

    def __init__(self, optimizer: Optimizer, place: tuple[int, int], hyperparameter: str) -> None:
        self.optimizer, self.place, self.index = optimizer, place, place[1]
        self.key, self.position = locate(self.group, hyperparameter)
        self.address = (self.index, self.key, self.position)
        self.tensor: Tensor | None = self.held() if isinstance(self.held(), Tensor) else None
        self.launched = self.base = self.unscheduled()
        scale = self.group.get("lr_scale", 1.0) if self.key == "lr" else 1.0
        self.scale = checks.number(f"the lr_scale of group {self.index}", scale)

    @property
    def group(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.index]

    def held(self) -> Any:
        value = self.group[self.key]
        return value if self.position is None else value[self.position]

    def put(self, value: float | Tensor) -> None:
        self.group[self.key] = self._within(self.group[self.key], value)

    def _within(self, old: Any, value: float | Tensor) -> Any:
        if self.position is None:
            return value
        return (*old[: self.position], value, *old[self.position + 1 :])

    def unscheduled(self) -> float:
        """The value in the group, or its peak where an earlier run left that value there."""
        value = checks.number(f"the {self.key} of group {self.index}", self.held())
        left, peak = _LEFT_BEHIND.get(self._owner, {}).get(self._owner_key, (None, value))
        return float(peak) if left == value else value

    def leave(self) -> None:
        _LEFT_BEHIND.setdefault(self._owner, {})[self._owner_key] = (float(self.held()), self.base)

    @property
    def _owner(self) -> object:
        return self.optimizer if self.tensor is None else self.tensor

    @property
    def _owner_key(self) -> object:
        return self.address if self.tensor is None else None

    def unshare(self, shared: bool) -> None:
        """Groups made from one default all hold one tensor. Leave the first with it; copy it for the rest."""
        tensor = self.tensor
        if tensor is None:
            return
        defaults = self.optimizer.defaults
        default = defaults.get(self.key)
        parts = default if isinstance(default, tuple | list) else [default]
        if any(part is tensor for part in parts):
            defaults[self.key] = self._within(default, torch.full_like(tensor, self.launched))
        if shared:
            self.tensor = torch.full_like(tensor, self.launched)
            self.put(self.tensor)
