"""Copies a model for a trial or a preview, so that training the copy cannot reach the original.

`copy.deepcopy` alone is not enough. It shares every function, and a lambda, a hook or a compiled method may hold the
original. It also fails on locks, lazy buffers and tensors that `weight_norm` has computed.
"""

import contextlib
import copy
import gc
import io
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer
from torch.utils.data import DataLoader, Dataset

from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.state import data_copy

M = TypeVar("M", bound=nn.Module)

_ATOMS = (str, bytes, int, float, type(None), type, ModuleType, CodeType)
_WRITERS = ("torch.utils.tensorboard", "tensorboardX", "wandb")  # A copy gets one that writes nothing.
_SHARED = ("concurrent", "logging", "multiprocessing", "queue", "threading", "torch._dynamo", "lightning_lr")


def of_model(model: M) -> M:
    """Return an independent copy. It shares the data, and whatever cannot be copied, such as a lock."""
    memo: dict[int, Any] = {}
    for each in vars(model).values():
        if isinstance(each, Dataset | DataLoader):
            data_copy.of_data(each, memo)
    functions = _prepare(model, memo)
    try:
        twin = copy.deepcopy(model, memo)
        for function in functions:
            _fill(function, memo)
        # LightningCLI's --optimizer is built early, and lies within a method that it gives the model.
        if isinstance(method := vars(model).get("configure_optimizers"), MethodType):
            vars(twin)["configure_optimizers"] = MethodType(copy.deepcopy(method.__func__, memo), twin)
    except Exception as error:
        raise ValueError(
            f"Each trial trains a copy of the model, and copy.deepcopy fails on it: {error} Create what cannot be "
            "copied in on_train_start(), or give the peak as a number."
        ) from error
    internals.forget_logged_metrics(twin)
    return twin


def _reachable(root: object, stops_at: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield the objects that one holds, at any depth. Of a function, only its own values count, and not its globals."""
    seen, pending = {id(root)}, [root]
    while pending:
        if isinstance(item := pending.pop(), _ATOMS):
            continue
        yield item
        if not stops_at(item):
            inner = _held_by(item) if isinstance(item, FunctionType) else gc.get_referents(item)
            pending += [each for each in inner if id(each) not in seen]
            seen.update(map(id, inner))


def _held_by(function: FunctionType) -> list[Any]:
    if (source := internals.source_of_compiled(function)) is not None:
        return [source]
    return [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]


def _prepare(model: nn.Module, memo: dict[int, Any]) -> list[FunctionType]:
    """Tell `deepcopy` what to use for each object that it would get wrong. Return the functions to fill in later."""
    functions = []
    for item in _reachable(model, lambda each: isinstance(each, Tensor) or _is_replaced(each, memo)):
        if id(item) in memo or isinstance(item, nn.Module | dict | list | tuple | set | CellType | MethodType):
            continue
        if isinstance(item, FunctionType):
            if any(_held_by(item)):
                memo[id(item)] = _empty_twin(item)
                functions.append(item)
        elif (stand_in := _stand_in(item)) is not None:
            memo[id(item)] = stand_in
    return functions


def _is_replaced(item: object, memo: dict[int, Any]) -> bool:
    return id(item) in memo and not isinstance(item, FunctionType)


def _stand_in(item: Any) -> Any:
    """Return what a copy gets in place of an object, or None if `deepcopy` can be left to it."""
    if isinstance(item, UninitializedBuffer):
        return UninitializedBuffer(device=item.device, dtype=item.dtype)  # type: ignore[call-arg]
    if isinstance(item, Tensor):
        return None if item.is_leaf else item.detach().clone()
    if is_a(item, Logger):  # type: ignore[type-abstract]
        return DummyLogger()
    if _is_from(item, _WRITERS):
        return DummyLogger().experiment
    if isinstance(item, io.IOBase) and not item.closed and item.writable():
        return io.StringIO() if isinstance(item, io.TextIOBase) else io.BytesIO()
    if isinstance(item, GeneratorType):
        raise ValueError(
            "The model holds a generator that can be read only once, so the trials would use it up. Create it in "
            "on_train_start()."
        )
    is_foreign = _is_from(item, _SHARED) and not hasattr(item, "__setstate__")
    return item if is_foreign or is_a(item, Trainer) or not _can_be_copied(item) else None


def _is_from(item: object, packages: tuple[str, ...]) -> bool:
    return f"{type(item).__module__}.".startswith(tuple(f"{package}." for package in packages))


def _can_be_copied(item: Any) -> bool:
    try:
        return hasattr(type(item), "__deepcopy__") or item.__reduce_ex__(4) is not None
    except Exception:
        return False


def _empty_twin(function: FunctionType) -> FunctionType:
    if internals.source_of_compiled(function) is not None:  # Trials run it uncompiled.

        def uncompiled(*args: Any, **kwargs: Any) -> Any:
            return vars(uncompiled)["__wrapped__"](*args, **kwargs)

        return uncompiled  # type: ignore[return-value]
    cells = tuple(CellType() for _ in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    twin.__qualname__ = function.__qualname__
    vars(twin).update(vars(function))
    return twin


def _fill(function: FunctionType, memo: dict[int, Any]) -> None:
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


def _turned_to_the_copy(item: Any, memo: dict[int, Any]) -> Any:
    """Return a copy of a function's value if it leads to the model. Anything else stays shared, as it always is."""
    if id(item) in memo:
        return memo[id(item)]
    within = _reachable(item, lambda each: id(each) in memo or isinstance(each, Tensor))
    leads_there = any(isinstance(each, nn.Module | Tensor) and id(each) in memo for each in within)
    return copy.deepcopy(item, memo) if leads_there else item
