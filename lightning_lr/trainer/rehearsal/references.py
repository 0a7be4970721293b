"""Finds the objects that a model holds, so that a copy can replace them."""

import gc
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from lightning_lr.trainer.adapters import internals

_ATOMS = (str, bytes, int, float, type(None), type, CodeType)


def reachable(root: object, stops_at: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield an object and all that it holds, at any depth. It does not look into those that it `stops_at`."""
    seen, pending = {id(root)}, [root]
    while pending:
        if isinstance(item := pending.pop(), _ATOMS):
            continue
        yield item
        if not isinstance(item, ModuleType) and not stops_at(item):
            inner = held_by(item)
            pending += [each for each in inner if id(each) not in seen]
            seen.update(map(id, inner))


def held_by(item: object) -> list[Any]:
    """Return what an object holds directly. A function's globals and a tensor's graph do not count."""
    if isinstance(item, Tensor):
        return [vars(item), *internals.gradient_hooks(item)] if item.is_leaf else []
    if not isinstance(item, FunctionType):
        return gc.get_referents(item)
    if (source := internals.source_of_compiled(item)) is not None:
        return [source]
    return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]


def is_replaced(item: object, memo: dict[int, Any]) -> bool:
    """Say whether it is settled what a copy gets for this object. A function's twin is filled in only later."""
    return id(item) in memo and not isinstance(item, FunctionType)
