"""Finds the slots that one rule owns, writes them, and notices when other code writes them."""

import math
from collections import Counter
from collections.abc import Callable, Container, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.control.plan import Group, Place
from lightning_lr.optim.combined import PART
from lightning_lr.optim.slots import Slot
from lightning_lr.schedules import checks

GroupSelection = int | str | list[int | str] | None

Part = tuple[int, str | None]
"""The index of an optimizer, and the name of its part if it is a `CombinedOptimizer`."""


def part_of(slot: Slot) -> Part:
    return slot.place[0], slot.group.get(PART)


def normalize_selection(groups: Any) -> tuple[int | str, ...] | None:
    if groups is None:
        return None
    listed = [groups] if isinstance(groups, int | str) else checks.items("groups", groups, '["head", 2]')
    return tuple(item if isinstance(item, str) else checks.whole_number("groups", item) for item in listed)


def normalize_hyperparameter(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f'hyperparameter={checks.brief(name)} is not valid: name a key, such as "momentum".')
    return name.strip()


class Binding:
    """Holds the slots of one rule. It reads the peak of a group when it adopts that group.

    It adopts the groups that exist now, and later ones when asked, unless `is_anothers` says that other code owns them.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        hyperparameter: str = "lr",
        only_optimizer: int | None = None,
        selection: tuple[int | str, ...] | None = None,
        is_anothers: Callable[[dict[str, Any]], bool] | None = None,
    ) -> None:
        if only_optimizer is not None and only_optimizer >= len(optimizers):
            raise ValueError(f"optimizer={only_optimizer} does not exist: there are {len(optimizers)}, counted from 0.")
        self.optimizers = list(optimizers)
        self.hyperparameter = hyperparameter
        self.selection = selection
        self.chosen = list(range(len(optimizers))) if only_optimizer is None else [only_optimizer]
        self.slots: list[Slot] = []
        self.names: list[str] = []
        self.written: list[float] = []
        self._adopted = [0] * len(optimizers)  # How many of each optimizer's groups have been looked at.
        self._slots_by_group: dict[int, tuple[dict[str, Any], Slot]] = {}
        self._tensors: list[Tensor] = []
        self._versions: list[int] = []
        # Set where the slots are all groups of one optimizer, each a float under one key. Hundreds of groups
        # would cost several times as much through their slots.
        self._whole_optimizer: Optimizer | None = None
        self._multiplier = 1.0
        self.found_factor = 1.0  # A peak search sets it. Unlike the multiplier, it is not part of the launched code.
        self.part_factors: dict[Part, float] = {}  # Those that a search has found on top of it.
        self._value_of = itemgetter(hyperparameter)
        self._is_anothers: Callable[[dict[str, Any]], bool] | None = None
        self.adopt_new_groups()
        self._is_anothers = is_anothers

    def read_again(self) -> None:
        """Read the groups again, since other code may have changed them.

        Call it before anything is written or loaded.
        """
        self.slots = []
        self._adopted = [0] * len(self.optimizers)
        self.adopt_new_groups()

    def continue_from(self, old: "Binding", last_used: list[float]) -> None:
        """Find the peaks after the optimizers were replaced.

        A group that holds a scheduled value gets that value's peak.
        """
        carried = [*zip(old.slots, old.written, strict=True), *zip(old.slots, last_used, strict=False)]
        for slot in self.slots:
            if any(earlier.place == slot.place and earlier.launched == slot.value() for earlier in old.slots):
                continue
            matches = [earlier for earlier, value in carried if math.isclose(value, slot.value(), rel_tol=1e-6)]
            if source := next(
                (earlier for earlier in matches if earlier.place == slot.place), next(iter(matches), None)
            ):
                slot.peak, slot.launched = (
                    each * source.scale / (slot.scale or 1) for each in (source.peak, source.launched)
                )

    def has_new_groups(self) -> bool:
        for number in self.chosen:
            if len(self.optimizers[number].param_groups) != self._adopted[number]:
                return True
        return False

    def adopt_new_groups(self) -> list[Slot]:
        new = []
        for number in self.chosen:
            optimizer = self.optimizers[number]
            if len(optimizer.param_groups) < self._adopted[number]:
                raise ValueError(
                    "A parameter group was removed from a scheduled optimizer, so the others can no longer "
                    "be told apart. Freeze its parameters instead."
                )
            for index, group in list(enumerate(optimizer.param_groups))[self._adopted[number] :]:
                _, earlier = self._slots_by_group.get(id(group), (None, None))
                if self._selects(index, group) and (earlier or not (self._is_anothers and self._is_anothers(group))):
                    new.append(Slot(optimizer, (number, index), self.hyperparameter, earlier))
                    self._slots_by_group[id(group)] = group, new[-1]  # Holding the dict keeps its id taken.
            self._adopted[number] = len(optimizer.param_groups)
        self._unshare(new)
        self.slots += new
        self.names = self._names()
        self._tensors = [slot.tensor for slot in self.slots if slot.tensor is not None]
        plain = not self._tensors and all(slot.position is None for slot in self.slots)
        whole = plain and len(self.chosen) == 1 and len(self.slots) == self._adopted[self.chosen[0]]
        self._whole_optimizer = self.optimizers[self.chosen[0]] if whole else None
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
        if len(self.optimizers) == 1 and self._adopted[0] == 1:
            return [self.hyperparameter] * len(self.slots)
        labels = {number: group_labels(self.optimizers[number]) for number in self.chosen}
        several = len(self.optimizers) > 1
        return [
            f"{self.hyperparameter}/{f'{number}/' if several else ''}{labels[number][index]}"
            for number, index in (slot.place for slot in self.slots)
        ]

    def missing(self) -> list[int | str]:
        """Return the selected groups that no optimizer has."""
        groups = [pair for number in self.chosen for pair in enumerate(self.optimizers[number].param_groups)]
        return [w for w in self.selection or () if not any(_matches(w, index, group) for index, group in groups)]

    def describe_missing(self) -> str:
        known = [label for number in self.chosen for label in group_labels(self.optimizers[number])]
        missing = self.missing()
        return (
            f"groups= names {', '.join(map(repr, missing))}, but the groups are {', '.join(known)}."
            f"{checks.suggestion(missing[0], known)}"
        )

    def groups(self) -> list[Group]:
        """Return a record of each slot, for the controller."""
        pairs = zip(self.slots, self.names, strict=True)
        found = self.found_factor
        scaled = ((slot, name, slot.scale * self._multiplier) for slot, name in pairs)
        return [
            Group(
                slot.place, name, slot.launched * by, slot.peak * (by * found) * self._part_factor(slot), slot.settings
            )
            for slot, name, by in scaled
        ]

    def _part_factor(self, slot: Slot) -> float:
        return self.part_factors.get(part_of(slot), 1.0) if self.part_factors else 1.0

    def as_launched(self, peak: float, beside: Slot) -> float:
        """Return the rate that a new group must be added with, beside another, to have this peak."""
        return peak / (self._multiplier * self.found_factor * self._part_factor(beside))

    def set_launched(self, groups: list[Group]) -> None:
        """Give the slots the peaks that these groups were launched with, whatever the optimizer holds now."""
        launched = {group.place: group.launched for group in groups}
        for slot in self.slots:
            if slot.place in launched and slot.scale:
                slot.peak = slot.launched = launched[slot.place] / slot.scale

    def set_highest_peak(self, peak: float, late: Container[Place]) -> None:
        """Scale the peaks so that the highest launched one becomes `peak`. Later groups are scaled alike."""
        highest = max((slot.peak * slot.scale for slot in self.slots if slot.place not in late), default=0)
        if not highest:
            raise ValueError(
                f"peak={peak:g} scales the groups' own values, and the rule has none above 0 at the start."
            )
        self._multiplier = peak / highest

    def write_other_keys(self, settings: list[dict[str, Any]]) -> None:
        for slot, own in zip(self.slots, settings, strict=True):
            slot.group.update(own)

    def write(self, values: list[float]) -> None:
        self.written = values
        if self._whole_optimizer is not None:
            key = self.hyperparameter
            for group, value in zip(self._whole_optimizer.param_groups, values):  # noqa: B905 (one may have joined)
                group[key] = value
            return
        for slot, value in zip(self.slots, values, strict=True):
            slot.put(value if slot.tensor is None else slot.tensor)
        if self._tensors:
            self._fill([value for slot, value in zip(self.slots, values, strict=True) if slot.tensor is not None])

    def _fill(self, values: list[float]) -> None:
        """Write the tensor rates. The values are kernel arguments, so nothing is copied to or from the device."""
        if len(values) == 1:
            self._tensors[0].fill_(values[0])
        else:
            torch._foreach_zero_(self._tensors)
            torch._foreach_add_(self._tensors, values)
        self._versions = [tensor._version for tensor in self._tensors]

    def overwritten(self) -> list[int]:
        """Return the indices of the slots that no longer hold what was last written."""
        whole = self._whole_optimizer
        if whole is not None and list(map(self._value_of, whole.param_groups)) == self.written:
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
    return wanted in (index, str(index)) or (isinstance(wanted, str) and wanted in (group.get("name"), group.get(PART)))


def group_labels(optimizer: Optimizer) -> list[str]:
    """Return each group's name, or its index if it has none. Equal names get the index added.

    The name of a `CombinedOptimizer`'s part comes first, and stands alone for a group that has no name.
    """
    labels = [
        "/".join(str(group[key]) for key in (PART, "name") if key in group) or str(index)
        for index, group in enumerate(optimizer.param_groups)
    ]
    counts = Counter(labels)
    return [label if counts[label] == 1 else f"{label}-{index}" for index, label in enumerate(labels)]
