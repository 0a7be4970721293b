"""The slots that one rule owns: finding them, writing them and noticing other writers."""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.control.state import Group
from lightning_lr.optim.slots import Slot
from lightning_lr.schedules import checks

GroupSelection = int | str | list[int | str] | None


def tidy_selection(groups: Any) -> tuple[int | str, ...] | None:
    if groups is None:
        return None
    listed = [groups] if isinstance(groups, int | str) else checks.items("groups", groups, '["head", 2]')
    return tuple(item if isinstance(item, str) else checks.whole_number("groups", item) for item in listed)


def tidy_hyperparameter(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f'hyperparameter={checks.brief(name)} is not valid: name a key, such as "momentum".')
    return name.strip()


class Binding:
    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        hyperparameter: str = "lr",
        only_optimizer: int | None = None,
        selection: tuple[int | str, ...] | None = None,
    ) -> None:
        if only_optimizer is not None and only_optimizer >= len(optimizers):
            raise ValueError(f"optimizer={only_optimizer} does not exist: there are {len(optimizers)}, counted from 0.")
        self.optimizers, self.hyperparameter, self.selection = list(optimizers), hyperparameter, selection
        self.chosen = list(range(len(optimizers))) if only_optimizer is None else [only_optimizer]
        self.slots: list[Slot] = []
        self.names: list[str] = []
        self.written: list[float] = []
        self._seen = [0] * len(optimizers)
        self._tensors: list[Tensor] = []
        self._versions: list[int] = []
        self.simple = False  # All groups of one optimizer, each with a plain float under one key.

    def has_new_groups(self) -> bool:
        for number in self.chosen:
            if len(self.optimizers[number].param_groups) != self._seen[number]:
                return True
        return False

    def adopt_new_groups(self, skip: Callable[[dict[str, Any]], bool] | None = None) -> list[Slot]:
        new = []
        for number in self.chosen:
            optimizer = self.optimizers[number]
            groups = optimizer.param_groups
            if len(groups) < self._seen[number]:
                raise ValueError(
                    "A parameter group was removed from a scheduled optimizer, so the others can no longer "
                    "be told apart. Freeze its parameters instead."
                )
            new += [
                Slot(optimizer, (number, index), self.hyperparameter)
                for index in range(self._seen[number], len(groups))
                if self._selects(index, groups[index]) and not (skip and skip(groups[index]))
            ]
            self._seen[number] = len(groups)
        self._unshare(new)
        self.slots += new
        self.names = self._names()
        self._tensors = [slot.tensor for slot in self.slots if slot.tensor is not None]
        plain = not self._tensors and all(slot.position is None for slot in self.slots)
        self.simple = plain and len(self.chosen) == 1 and len(self.slots) == self._seen[self.chosen[0]]
        self._only, self._get = self.optimizers[self.chosen[0]], itemgetter(self.hyperparameter)
        return new

    def _selects(self, index: int, group: dict[str, Any]) -> bool:
        return self.selection is None or any(_matches(wanted, index, group) for wanted in self.selection)

    def _unshare(self, new: list[Slot]) -> None:
        if all(slot.tensor is None for slot in new):
            return
        holders = Counter(
            id(item)
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for key, value in group.items()
            if key != "params"
            for item in (value if isinstance(value, tuple | list) else [value])
        )
        for slot in reversed(new):
            shared = id(slot.tensor)
            slot.unshare(holders[shared] > 1)
            holders[shared] -= 1

    def _names(self) -> list[str]:
        if len(self.optimizers) == 1 and self._seen[0] == 1:
            return [self.hyperparameter] * len(self.slots)
        labels = {number: group_labels(self.optimizers[number]) for number in self.chosen}
        several = len(self.optimizers) > 1
        return [
            f"{self.hyperparameter}/{f'{number}/' if several else ''}{labels[number][index]}"
            for number, index in (slot.place for slot in self.slots)
        ]

    def missing(self) -> list[int | str]:
        """The selected groups that no optimizer has."""
        groups = [pair for number in self.chosen for pair in enumerate(self.optimizers[number].param_groups)]
        return [w for w in self.selection or () if not any(_matches(w, index, group) for index, group in groups)]

    def describe_missing(self) -> str:
        known = [label for number in self.chosen for label in group_labels(self.optimizers[number])]
        missing = self.missing()
        return (
            f"groups= names {', '.join(map(repr, missing))}, but the groups are {', '.join(known)}."
            f"{checks.suggestion(missing[0], known)}"
        )

    def records(self, since: int = 0) -> list[Group]:
        """The controller's record of each slot from that one on."""
        pairs = zip(self.slots[since:], self.names[since:], strict=True)
        return [Group(*slot.place, name, slot.launched * slot.scale, slot.base * slot.scale) for slot, name in pairs]

    def write(self, values: list[float]) -> None:
        self.written = values
        if self.simple:
            key = self.hyperparameter
            for group, value in zip(self._only.param_groups, values):  # noqa: B905 (a group may just have joined)
                group[key] = value
            return
        for slot, value in zip(self.slots, values, strict=True):
            slot.put(value if slot.tensor is None else slot.tensor)
        if self._tensors:
            self._fill([value for slot, value in zip(self.slots, values, strict=True) if slot.tensor is not None])

    def _fill(self, values: list[float]) -> None:
        """The values travel as kernel arguments: nothing is copied to the device or read back from it."""
        if len(values) == 1:
            self._tensors[0].fill_(values[0])
        else:
            torch._foreach_zero_(self._tensors)
            torch._foreach_add_(self._tensors, values)
        self._versions = [tensor._version for tensor in self._tensors]

    def overwritten(self) -> list[int]:
        """Which slots no longer hold what was last written."""
        if self.simple and list(map(self._get, self._only.param_groups)) == self.written:
            return []
        versions = iter(self._versions)
        return [
            index
            for index, (slot, value) in enumerate(zip(self.slots, self.written, strict=False))
            if (
                slot.held() != value
                if slot.tensor is None
                else next(versions) != slot.tensor._version or slot.held() is not slot.tensor
            )
        ]

    def read(self) -> list[float]:
        return [float(slot.held()) for slot in self.slots]


def _matches(wanted: int | str, index: int, group: dict[str, Any]) -> bool:
    return wanted in (index, str(index)) or (isinstance(wanted, str) and wanted == group.get("name"))


def group_labels(optimizer: Optimizer) -> list[str]:
    """Each group's name, or its index where it has none. Equal names get the index added."""
    labels = [str(group.get("name", index)) for index, group in enumerate(optimizer.param_groups)]
    counts = Counter(labels)
    return [label if counts[label] == 1 else f"{label}-{index}" for index, label in enumerate(labels)]
