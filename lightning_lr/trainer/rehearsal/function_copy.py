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


class Functions:
    """Fills in the functions of one copy. `memo` is that of `copy.deepcopy`."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._elsewhere: dict[int, Any] = {}  # What is known not to lead to the model. No walk enters it twice.

    def fill(self, function: FunctionType) -> None:
        twin = self._memo[id(function)]
        if (source := internals.source_of_compiled(function)) is not None:
            twin.__wrapped__ = self._turned_to_the_copy(source)
            return
        for cell, own in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                own.cell_contents = self._turned_to_the_copy(cell.cell_contents)
        twin.__defaults__ = tuple(map(self._turned_to_the_copy, function.__defaults__ or ())) or None
        keywords = function.__kwdefaults__ or {}
        twin.__kwdefaults__ = {key: self._turned_to_the_copy(each) for key, each in keywords.items()}

    def replace_built_ins(self, twin: nn.Module) -> None:
        """Replace a copied module's weak references, caches and built-in methods. These cannot be filled in later."""
        memo = self._memo
        for name, held in list(vars(twin).items()):
            if type(held) is weakref.ref and id(held()) in memo:
                vars(twin)[name] = weakref.ref(memo[id(held())])
            elif type(held) is BuiltinMethodType and id(held.__self__) in memo:
                vars(twin)[name] = getattr(memo[id(held.__self__)], held.__name__)
            elif type(held) is _CACHED:
                source = self._turned_to_the_copy(held.__wrapped__)
                vars(twin)[name] = functools.lru_cache(**held.cache_parameters())(source)

    def _turned_to_the_copy(self, item: Any) -> Any:
        """Return a copy of a function's value if it leads to the model. Anything else stays shared, as it always is."""
        memo = self._memo
        if id(item) in memo:
            return memo[id(item)]
        seen = {}
        for each in reachable(item, lambda each: is_replaced(each, memo) or id(each) in self._elsewhere):
            if is_replaced(each, memo) and memo[id(each)] is not each:
                return copy.deepcopy(item, memo)
            seen[id(each)] = each
        self._elsewhere |= seen
        return item
