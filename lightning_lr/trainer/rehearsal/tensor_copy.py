"""Copies a model's tensors with what `copy.deepcopy` would lose: shared memory, attributes and gradient hooks."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lr.trainer.adapters import internals


def needs_twin(tensor: Tensor) -> bool:
    """Say whether `bare_twin` serves a tensor. Any other subclass knows best how to copy itself."""
    return type(tensor) in (Tensor, nn.Parameter) or hasattr(tensor, "__tensor_flatten__")


def bare_twin(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """Copy a leaf tensor's values. Copies share memory where the originals do, as tied weights and FSDP2 need."""
    values: Tensor = _values_of(tensor, memo)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(values, tensor.requires_grad)
    return values.requires_grad_(tensor.requires_grad)


def _values_of(tensor: Any, memo: dict[int, Any]) -> Any:
    if hasattr(tensor, "__tensor_flatten__"):  # It wraps other tensors, as a sharded or a quantized one does.
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        parts |= {name: _values_of(part, memo) for name, part in parts.items() if isinstance(part, Tensor)}
        return tensor.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    twin = copy.deepcopy(tensor.detach(), memo)
    if tensor.layout == torch.strided and tensor.numel() and not tensor.untyped_storage().nbytes():
        twin.untyped_storage().resize_(0)  # FSDP2 has freed these whole weights, and copying made room for them.
    return twin


def fill(tensor: Tensor, memo: dict[int, Any]) -> None:
    """Give a twin the original's attributes and gradient hooks. A module may build its groups from attributes."""
    twin = copy.deepcopy(tensor, memo)  # This returns the twin that is in the memo, if there is one.
    vars(twin).update({name: copy.deepcopy(own, memo) for name, own in vars(tensor).items() if name not in vars(twin)})
    if tensor._backward_hooks:
        twin._backward_hooks = copy.deepcopy(tensor._backward_hooks, memo)
    for hook in (internals.gradient_hooks(tensor)[1] or {}).values():
        twin.register_post_accumulate_grad_hook(copy.deepcopy(hook, memo))  # type: ignore[no-untyped-call]


def translate_ids(holders: list[Any], tensors: list[Tensor], memo: dict[int, Any]) -> None:
    """Let the copy of a collection hold the `id` of a twin, where the original holds that of a tensor."""
    ids = {id(each) for each in tensors if id(each) in memo}
    for holder in holders:
        if type(holder) in (dict, set, frozenset, list, tuple) and len(holder) <= len(ids):
            memo.update({id(each): id(memo[each]) for each in holder if type(each) is int and each in ids})


@contextlib.contextmanager
def without_doubled_hooks(model: nn.Module) -> Iterator[None]:
    """Drop each copied gradient hook that the block registers a second time."""
    copied = {each: [dict(hooks or {}) for hooks in internals.gradient_hooks(each)] for each in model.parameters()}
    yield
    for parameter, earlier in copied.items():
        for hooks, before in zip(internals.gradient_hooks(parameter), earlier, strict=True):
            for new in [_code_of(hook) for key, hook in (hooks or {}).items() if key not in before]:
                same = [key for key, hook in before.items() if key in hooks and _code_of(hook) is new]
                if same:
                    del hooks[same[-1]]


def _code_of(hook: Any) -> object:
    return getattr(getattr(hook, "func", hook), "__code__", type(hook))
