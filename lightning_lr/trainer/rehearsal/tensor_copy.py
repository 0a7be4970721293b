"""Copies a model's tensors with what `copy.deepcopy` would lose: shared memory, attributes and gradient hooks."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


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
