"""Copies a model for a trial or a preview, so that training the copy cannot reach the original.

`copy.deepcopy` alone is not enough. It shares every function, and a lambda, a hook or a compiled method may hold the
original. It loses what a parameter holds beside its values. And it fails on locks, lazy buffers, sharded modules and
tensors that `weight_norm` has computed.
"""

import copy
import io
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parameter import UninitializedBuffer

from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.rehearsal import function_copy, sharded_copy, tensor_copy
from lightning_lr.trainer.rehearsal.data_state import is_data
from lightning_lr.trainer.rehearsal.references import is_replaced, reachable

M = TypeVar("M", bound=nn.Module)

_WRITERS = ("torch.utils.tensorboard", "tensorboardX", "wandb")  # A copy gets one that writes nothing.
_SHARED = ("concurrent", "logging", "multiprocessing", "queue", "threading", "torch._dynamo", "lightning_lr")


def data_in(*holders: object) -> list[Any]:
    """Return the loaders, data sets, datamodules and mapped arrays that some objects hold, at any depth."""
    within = reachable(holders, lambda each: is_data(each) or isinstance(each, FunctionType) or is_a(each, Trainer))
    return [each for each in within if is_data(each)]


def of_model(model: M, callbacks: list[Callback], data: list[Any]) -> tuple[M, list[Callback]]:
    """Return independent copies of a model and of callbacks. They share `data`, and what cannot be copied."""
    root = model, callbacks
    memo: dict[int, Any] = {id(each): each for each in data}
    functions = _prepare(root, memo)
    # A tensor that only a function holds is no part of the model, so this walk leaves the functions out.
    held = list(reachable(root, lambda each: id(each) in memo or isinstance(each, FunctionType)))
    tensors = [each for each in held if isinstance(each, Tensor) and id(each) not in memo]
    sharded = [each for each in held if sharded_copy.needs_twin(each)]
    try:
        memo.update({id(each): tensor_copy.bare_twin(each, memo) for each in tensors if tensor_copy.needs_twin(each)})
        memo.update({id(each): sharded_copy.empty_twin(each) for each in sharded})
        tensor_copy.translate_ids([each for each in held if id(each) not in memo], tensors, memo)
        twin, twins = copy.deepcopy(root, memo)
        for module in sharded:
            sharded_copy.fill(module, memo)
        for tensor in tensors:
            tensor_copy.fill(tensor, memo)
        functions_of_twin = function_copy.Functions(memo)
        for function in functions:
            functions_of_twin.fill(function)
        for module in twin.modules():
            functions_of_twin.replace_built_ins(module)
        # LightningCLI's --optimizer is built early, and lies within a method that it gives the model.
        if isinstance(method := vars(model).get("configure_optimizers"), MethodType):
            vars(twin)["configure_optimizers"] = MethodType(copy.deepcopy(method.__func__, memo), twin)
    except Exception as error:
        raise ValueError(
            f"Each trial trains a copy of the model, and copy.deepcopy fails on it or on a callback: {error} Create "
            "what cannot be copied in on_train_start(), or give the peak as a number."
        ) from error
    for parameter in twin.parameters():
        if not parameter.is_leaf:  # TorchScript copies its parameters as if it computed them from the originals.
            parameter.detach_().requires_grad_()
    internals.forget_logged_metrics(twin)
    return twin, twins


def of_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy that shares functions, process groups and whatever else cannot be copied."""
    memo: dict[int, Any] = {}
    for item in reachable(settings, lambda each: id(each) in memo or isinstance(each, FunctionType)):
        if hasattr(item, "process_group") and not isinstance(item, nn.Module):  # A hook's pickle would lose the group.
            memo[id(item)] = _with_own_values(item)
        elif isinstance(item, nn.Module | DeviceMesh | ModuleType) or is_a(item, Trainer) or not _can_be_copied(item):
            memo[id(item)] = item
    return copy.deepcopy(settings, memo)


def _with_own_values(state: Any) -> Any:
    twin = object.__new__(type(state))
    for name in (*getattr(state, "__slots__", ()), *getattr(state, "__dict__", ())):
        if hasattr(state, name):
            setattr(twin, name, of_settings({name: getattr(state, name)})[name])
    return twin


def _prepare(root: object, memo: dict[int, Any]) -> list[FunctionType]:
    """Tell `deepcopy` what to use for each object that it would get wrong. Return the functions to fill in later."""
    functions = []
    for item in reachable(root, lambda each: is_replaced(each, memo)):
        if id(item) in memo or isinstance(item, nn.Module | dict | list | tuple | set | CellType | MethodType):
            continue
        if isinstance(item, FunctionType):
            if function_copy.needs_twin(item):
                memo[id(item)] = function_copy.empty_twin(item)
                functions.append(item)
        elif (stand_in := _stand_in(item)) is not None:
            memo[id(item)] = stand_in
    return functions


def _stand_in(item: Any) -> Any:
    """Return what a copy gets in place of an object, or None if `deepcopy` can be left to it."""
    if isinstance(item, UninitializedBuffer):
        return UninitializedBuffer(device=item.device, dtype=item.dtype)  # type: ignore[call-arg]
    if isinstance(item, Tensor):
        return None if item.is_leaf else item.detach().clone()
    if isinstance(item, ModuleType | DeviceMesh) or type(item) is object:  # The last is a marker, compared by `is`.
        return item
    if is_a(item, Logger):  # type: ignore[type-abstract]
        return DummyLogger()
    if _is_from(item, _WRITERS):
        return DummyLogger().experiment
    if isinstance(item, io.IOBase) and not item.closed and item.writable():
        return io.StringIO() if isinstance(item, io.TextIOBase) else io.BytesIO()
    if isinstance(item, Iterator) and not isinstance(item, io.IOBase) and not _can_be_copied(item):
        raise ValueError(
            f"The model holds a {type(item).__name__} that can be read only once, so the trials would use it up. "
            "Create it in on_train_start()."
        )
    is_foreign = _is_from(item, _SHARED) and not hasattr(item, "__setstate__")
    owns_a_resource = hasattr(type(item), "__del__") and not is_a(item, Callback)  # A dropped copy would close it.
    return item if is_foreign or owns_a_resource or is_a(item, Trainer) or not _can_be_copied(item) else None


def _is_from(item: object, packages: tuple[str, ...]) -> bool:
    return f"{type(item).__module__}.".startswith(tuple(f"{package}." for package in packages))


def _can_be_copied(item: Any) -> bool:
    try:
        return hasattr(type(item), "__deepcopy__") or item.__reduce_ex__(4) is not None
    except Exception:
        return False
