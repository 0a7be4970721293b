"""Weights, buffers and optimizer state, copied to the host and put back in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

Snapshot = dict[str, dict[str, Any]]
"""By a tensor's name: its "value", and its "states" by the optimizer's index. Of a sharded one, this rank's part.

It holds nothing of the parameter groups, so restoring it cannot move a rate.
"""


def local(tensor: Tensor) -> Tensor:
    """This rank's part of it. Call without gradients."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]


def differs_by_rank(module: nn.Module, optimizers: Sequence[Optimizer]) -> bool:
    sharded = any(hasattr(parameter, "to_local") for parameter in _tensors(module, optimizers).values())
    return sharded or any(_own_part(optimizer) is not optimizer for optimizer in optimizers)


@torch.no_grad()
def take(module: nn.Module, optimizers: Sequence[Optimizer]) -> Snapshot:
    states = [_own_part(optimizer).state for optimizer in optimizers]
    return {
        name: on_host({"value": tensor, "states": {i: each[tensor] for i, each in enumerate(states) if tensor in each}})
        for name, tensor in _tensors(module, optimizers).items()
    }


@torch.no_grad()
def restore(snapshot: Snapshot, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """A parameter that had no optimizer state then has none afterwards."""
    for name, tensor in _tensors(module, optimizers).items():
        if name not in snapshot:
            continue
        value, states = snapshot[name]["value"], snapshot[name]["states"]
        if local(tensor).shape == value.shape:
            local(tensor).copy_(value)
        else:  # A buffer that has grown.
            tensor.data = value.to(tensor.device, copy=True)
        for number, optimizer in enumerate(map(_own_part, optimizers)):
            live = optimizer.state.pop(tensor, None)
            if number in states:
                steps_on_device = any(optimizer.defaults.get(key) for key in ("fused", "capturable"))
                optimizer.state[tensor] = _put_back(states[number], live, tensor, steps_on_device)


def on_host(item: Any) -> Any:
    """A copy that shares no memory with the original."""
    if isinstance(item, Tensor):
        return local(item).detach().to("cpu", copy=True)
    if isinstance(item, dict):
        return {key: on_host(inner) for key, inner in item.items()}
    return type(item)(map(on_host, item)) if type(item) in (list, tuple) else item


def _put_back(saved: Any, live: Any, parameter: Tensor, steps_on_device: bool) -> Any:
    if isinstance(saved, dict):
        live = live if isinstance(live, dict) else {}
        return {key: _put_back(inner, live.get(key), parameter, steps_on_device) for key, inner in saved.items()}
    if type(saved) in (list, tuple):
        return type(saved)(_put_back(inner, None, parameter, steps_on_device) for inner in saved)
    if not isinstance(saved, Tensor):
        return saved
    if not isinstance(live, Tensor) or local(live).shape != saved.shape:
        if saved.ndim == 0 or saved.is_sparse or saved.shape != local(parameter).shape:
            return saved.to(parameter.device if saved.ndim or steps_on_device else "cpu", copy=True)
        live = torch.empty_like(parameter, dtype=saved.dtype)
    local(live).copy_(saved)
    return live


def _own_part(optimizer: Optimizer) -> Optimizer:
    """`ZeroRedundancyOptimizer` keeps this rank's state in an inner optimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer


def _tensors(module: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    for part in module.modules():
        if hasattr(part, "reshard") and hasattr(part, "unshard"):  # FSDP2 keeps whole copies after a validation.
            part.reshard()  # type: ignore[operator]
    named: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    known = set(map(id, named.values()))
    held = parameters_of(*optimizers)
    named |= {f"outside the module/{index}": each for index, each in enumerate(held) if id(each) not in known}
    return {name: tensor for name, tensor in named.items() if not is_lazy(tensor)}
