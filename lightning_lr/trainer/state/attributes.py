"""What a module or a datamodule keeps in plain attributes, such as counters, lists and metrics."""

import functools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from io import IOBase
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_lr.optim.tensors import on_host, overwrite

_MOST_ELEMENTS = 2**24  # A larger array is data, and is not copied.
_NOT_THE_USERS = {*sys.stdlib_module_names, "torch", "lightning", "pytorch_lightning", "lightning_lr"} - {"__main__"}


class Attributes:
    """The contents of some objects, as a part. Those in `leave_out` are not looked into."""

    def __init__(self, *objects: object, leave_out: Iterable[object] = ()) -> None:
        self._objects = objects
        self._leave_out = set(map(id, leave_out))

    @classmethod
    def of_model(cls, model: nn.Module, *others: object) -> "Attributes":
        """Return the part for the attributes of all a model's modules. Their weights are another part."""
        modules = list(model.modules())
        return cls(*map(vars, modules), *others, leave_out=[*modules, *model.parameters(), *model.buffers()])

    def take(self) -> "Contents":
        return Contents(self._objects, self._leave_out)

    def restore(self, saved: "Contents") -> None:
        saved.put_back()


class Contents:
    """Knows how to put back what some objects hold now."""

    DEPTH = 4  # Containers and objects below a module.
    MOST_ITEMS = 1000  # The items of a longer container are put back, but not looked into.

    def __init__(self, objects: Iterable[object], leave_out: set[int]) -> None:
        self.iterators: list[object] = []  # Their position cannot be put back.
        self.undo: list[Callable[[], object]] = []
        self._seen = set(leave_out)
        for item in objects:
            self._visit(item, self.DEPTH)

    def put_back(self) -> None:
        for undo in self.undo:
            undo()

    def _visit(self, item: Any, depth: int) -> None:
        if id(item) in self._seen or isinstance(item, int | float | str | type | None):
            return
        self._seen.add(id(item))
        inner = self._remember(item)
        for each in inner if depth and len(inner) <= self.MOST_ITEMS else ():
            self._visit(each, depth - 1)

    def _remember(self, item: Any) -> list[Any]:
        """Note how to put one object back, and return the objects within it."""
        if isinstance(item, dict):
            self.undo.append(functools.partial(_refill_dict, item, dict(item)))
            return list(item.values())
        if isinstance(item, list | set | deque):
            self.undo.append(functools.partial(_refill, item, list(item)))
        if isinstance(item, list | set | deque | tuple):
            return list(item)
        if (undo := _undo_of_array(item) or _undo_of_generator(item)) is not None:
            self.undo.append(undo)
        elif isinstance(item, Iterator) and not isinstance(item, IOBase):
            self.iterators.append(item)
        elif _is_looked_into(item):
            return [vars(item)]
        return []


def _is_looked_into(item: object) -> bool:
    if isinstance(item, SimpleNamespace | nn.Module):
        return True
    is_users = type(item).__module__.partition(".")[0] not in _NOT_THE_USERS
    return is_users and hasattr(item, "__dict__") and not isinstance(item, Dataset | Tensor)


def _refill_dict(live: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in live.keys() - saved.keys():
        del live[key]
    for key, value in saved.items():
        if key not in live or live[key] is not value:
            live[key] = value


def _refill(live: Any, saved: list[Any]) -> None:
    if len(live) != len(saved) or not all(map(operator.is_, live, saved)):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)


def _undo_of_array(item: Any) -> Callable[[], object] | None:
    if type(item) is Tensor and item.numel() <= _MOST_ELEMENTS:
        return functools.partial(overwrite, item, on_host(item))
    if type(item).__name__ == "ndarray" and item.size <= _MOST_ELEMENTS and item.flags.writeable:
        return functools.partial(operator.setitem, item, ..., item.copy())
    return None


def _undo_of_generator(item: Any) -> Callable[[], object] | None:
    if type(item) is random.Random:
        return functools.partial(item.setstate, item.getstate())
    if isinstance(item, torch.Generator) or type(item).__name__ == "RandomState":
        return functools.partial(item.set_state, item.get_state())
    if type(item).__module__.startswith("numpy.random") and hasattr(item, "bit_generator"):
        return functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    return None


def is_a_generator(item: object) -> bool:
    """Say whether an object draws random numbers."""
    return _undo_of_generator(item) is not None
