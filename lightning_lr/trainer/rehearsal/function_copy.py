"""Makes the lambdas, hooks and other callables of a copied model point to the copy, and not to the original."""

import contextlib
import copy
import functools
import inspect
import sys
import weakref
from types import BuiltinMethodType, CellType, FunctionType
from typing import Any

from torch import nn

from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.rehearsal.references import held_by, is_replaced, reachable

_CACHED: Any = type(functools.cache(print))  # Python has no public name for the class of a cached function.


def needs_twin(function: FunctionType) -> bool:
    """Say whether a function may hold a part of the model. An imported one stays itself, as in `self.act is F.relu`."""
    imported = getattr(sys.modules.get(function.__module__), function.__name__, None)
    is_imported = isinstance(imported, FunctionType) and function in (imported, inspect.unwrap(imported))
    return any(held_by(function)) and not is_imported


def empty_twin(function: FunctionType) -> FunctionType:
    if internals.source_of_compiled(function) is not None:  # Trials run it uncompiled.

        def uncompiled(*args: Any, **kwargs: Any) -> Any:
            return vars(uncompiled)["__wrapped__"](*args, **kwargs)

        return uncompiled  # type: ignore[return-value]
    cells = tuple(CellType() for _ in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    twin.__qualname__ = function.__qualname__
    vars(twin).update(vars(function))
    return twin


def fill(function: FunctionType, memo: dict[int, Any]) -> None:
    twin = memo[id(function)]
    if (source := internals.source_of_compiled(function)) is not None:
        twin.__wrapped__ = _turned_to_the_copy(source, memo)
        return
    for cell, own in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            own.cell_contents = _turned_to_the_copy(cell.cell_contents, memo)
    twin.__defaults__ = tuple(_turned_to_the_copy(each, memo) for each in function.__defaults__ or ()) or None
    twin.__kwdefaults__ = {
        key: _turned_to_the_copy(each, memo) for key, each in (function.__kwdefaults__ or {}).items()
    }


def replace_built_ins(twin: nn.Module, memo: dict[int, Any]) -> None:
    """Replace a copied module's weak references, caches and built-in methods. These cannot be filled in later."""
    for name, held in list(vars(twin).items()):
        if type(held) is weakref.ref and id(held()) in memo:
            vars(twin)[name] = weakref.ref(memo[id(held())])
        elif type(held) is BuiltinMethodType and id(held.__self__) in memo:
            vars(twin)[name] = getattr(memo[id(held.__self__)], held.__name__)
        elif type(held) is _CACHED:
            source = _turned_to_the_copy(held.__wrapped__, memo)
            vars(twin)[name] = functools.lru_cache(**held.cache_parameters())(source)


def _turned_to_the_copy(item: Any, memo: dict[int, Any]) -> Any:
    """Return a copy of a function's value if it leads to the model. Anything else stays shared, as it always is."""
    if id(item) in memo:
        return memo[id(item)]
    within = reachable(item, lambda each: is_replaced(each, memo))
    leads_there = any(is_replaced(each, memo) and memo[id(each)] is not each for each in within)
    return copy.deepcopy(item, memo) if leads_there else item
