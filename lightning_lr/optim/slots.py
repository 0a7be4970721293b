"""One scheduled number in one parameter group."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.control.plan import Place
from lightning_lr.schedules import checks

# The key of a note that a run leaves on an optimizer, or on a tensor rate. Used again, either would otherwise pass
# its decayed value off as the peak. The note lies in the optimizer's `defaults`, since a copy keeps no attribute.
_LEFT_BEHIND = "_lightning_lr_left_behind"

Sighting = tuple[float, float | None, float]
"""A group's value and `initial_lr` at some moment, and the peak that they stood for."""


def locate(group: dict[str, Any], hyperparameter: str) -> tuple[str, int | None]:
    """Return the key of a hyperparameter in a group, and its position if that key holds several numbers."""
    if hyperparameter == "momentum" and "momentum" not in group and "betas" in group:
        return "betas", 0
    key, dot, position = hyperparameter.rpartition(".")
    several = group.get(key)
    if dot and position.isdigit() and isinstance(several, tuple | list) and int(position) < len(several):
        return key, int(position)
    if _is_number(group.get(hyperparameter)):
        return hyperparameter, None
    if hyperparameter == "lr" and group.get("lr", 0) is None:
        raise ValueError(
            "This optimizer's lr is None, so it sets its own rate. For Adafactor, pass relative_step=False and an lr."
        )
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


def _is_setting(value: object) -> bool:
    parts = value if isinstance(value, tuple) else [value]
    return all(isinstance(part, numbers.Real | str | None) for part in parts)


class Slot:
    """Reads and writes one number of one group. It looks the group up each time, since loading a state replaces it."""

    def __init__(self, optimizer: Optimizer, place: Place, hyperparameter: str, earlier: "Slot | None" = None) -> None:
        self.optimizer = optimizer
        self.place = place
        self.index = place[1]
        self.group.pop(_LEFT_BEHIND, None)  # A new group gets a copy of every default.
        self.key, self.position = locate(self.group, hyperparameter)
        self.address = (place, self.key, self.position)
        self.tensor: Tensor | None = self.held() if isinstance(self.held(), Tensor) else None
        if self.tensor is not None and not self.tensor.is_floating_point():
            raise ValueError(
                f"The {self.key} of group {self.index} is a tensor of {self.tensor.dtype}, which would truncate every "
                "scheduled value. Give a float, as in torch.tensor(1.0)."
            )
        if self.tensor is not None and self.tensor.element_size() < 4:  # It would round each value to three digits.
            self.tensor = self.tensor.float()
            self.put(self.tensor)
        self.peak = self._find_peak(earlier.first_sighting if earlier else self._left_behind.get(self._mark))
        self.launched: float = earlier.launched if earlier else self.peak
        self.settings = {key: value for key, value in self.group.items() if _is_setting(value)}
        self.first_sighting: Sighting = self._sighting()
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

    def value(self) -> float:
        return checks.number(f"the {self.key} of group {self.index}", self.held())

    def _initial_lr(self) -> float | None:
        """Return the rate that an earlier scheduler found in this group. `OneCycleLR` keeps its peak as `max_lr`."""
        group = self.group
        if self.key != "lr" or "initial_lr" not in group:
            return None
        return checks.number("initial_lr", group["max_lr" if {"max_lr", "min_lr"} <= group.keys() else "initial_lr"])

    def _find_peak(self, seen: Sighting | None) -> float:
        """Return the value that the user's code gave the group, whatever a scheduler or an earlier run did to it."""
        value = self.value()
        initial = self._initial_lr()
        if initial is not None and (seen is None or initial != seen[1]):
            value = initial
        return seen[2] if seen is not None and value == seen[0] else value

    @property
    def peak_was_recovered(self) -> bool:
        value, initial, _ = self.first_sighting
        return value != self.peak == initial

    def _sighting(self) -> Sighting:
        return self.value(), self._initial_lr(), self.peak

    def leave(self) -> None:
        """Note on the optimizer which peak its present value stands for."""
        self._notes[_LEFT_BEHIND] = self._left_behind | {self._mark: self._sighting()}

    def set_initial_lr(self) -> None:
        """Keep the peak where torch's schedulers do, for a run whose end is never told."""
        self._left_behind.pop(self._mark, None)
        if self.key == "lr":
            self.group["initial_lr"] = self.peak

    @property
    def _notes(self) -> dict[str, Any]:
        return getattr(self.optimizer, "defaults", vars(self.optimizer)) if self.tensor is None else vars(self.tensor)

    @property
    def _left_behind(self) -> dict[object, Sighting]:
        notes: dict[object, Sighting] = self._notes.get(_LEFT_BEHIND, {})
        return notes

    @property
    def _mark(self) -> object:
        return (self.index, self.key, self.position) if self.tensor is None else None

    def unshare(self, shared: bool) -> None:
        """Give the slot its own tensor if it is `shared`.

        Groups that were made from one default all hold one tensor.
        """
        tensor = self.tensor
        if tensor is None:
            return
        defaults = self.optimizer.defaults
        default = defaults.get(self.key)
        parts = default if isinstance(default, tuple | list) else [default]
        if any(part is tensor for part in parts):
            defaults[self.key] = self._within(default, torch.full_like(tensor, self.peak))
        if shared:
            self.tensor = tensor.clone()
            self.put(self.tensor)
