"""Copies weights, buffers and each weight's optimizer state to the host, and puts them back in place."""

import functools
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_lr.optim.tensors import at_home, like, mapped, on_host, overwrite, paired

Snapshot = dict[str, dict[str, Any]]
"""For each tensor's name, its "value" and its "states" by the optimizer's index.

Of a sharded tensor it holds this rank's part. It holds nothing of the parameter groups, so it cannot move a rate.
"""

_REPARAMETRIZED = re.compile(r"(?:parametrizations\.)?(\w+?)(?:_orig|\.original)$")  # As pruning renames a weight.


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]


def with_inner(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Return the optimizers and those that they wrap. The first ones keep the state, one for each that was given."""
    found = [*map(_own_part, optimizers), *optimizers]
    for optimizer in found:  # It grows as wrappers within wrappers are found.
        held = [part for value in vars(optimizer).values() for part in _parts_of(value)]
        found += [each for each in held if isinstance(each, Optimizer) and not any(each is other for other in found)]
    return list({id(each): each for each in found if hasattr(each, "state")}.values())


def _parts_of(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else [value]


def is_sharded(module: nn.Module) -> bool:
    is_fsdp2 = any(hasattr(part, "unshard") for part in module.modules())
    return is_fsdp2 or any(
        hasattr(each, "to_local") or hasattr(each, "_fsdp_flattened") for each in module.parameters()
    )


def differs_by_rank(module: nn.Module, optimizers: Sequence[Optimizer]) -> bool:
    return is_sharded(module) or any(_own_part(optimizer) is not optimizer for optimizer in optimizers)


def named_tensors(module: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """Return the module's parameters and buffers, and any other parameters that the optimizers train."""
    for part in module.modules():
        if hasattr(part, "reshard") and hasattr(part, "unshard"):  # FSDP2 keeps whole copies after a validation.
            part.reshard()  # type: ignore[operator]
    named: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    known = set(map(id, named.values()))
    held = parameters_of(*optimizers)
    return named | {f"outside the module/{index}": each for index, each in enumerate(held) if id(each) not in known}


@torch.no_grad()
def take(module: nn.Module, optimizers: Sequence[Optimizer], leave_out: Container[str] = ()) -> Snapshot:
    """Copy the tensors to the host. Those named in `leave_out`, and lazy ones, get no "value"."""
    states = list({id(each.state): each.state for each in with_inner(optimizers)}.values())
    taken: Snapshot = {}
    for name, tensor in named_tensors(module, optimizers).items():
        taken[name] = {"states": {i: on_host(state[tensor]) for i, state in enumerate(states) if tensor in state}}
        if name not in leave_out and not is_lazy(tensor) and not tensor.is_meta:
            taken[name]["value"] = on_host(tensor)
    return taken


@torch.no_grad()
def restore(snapshot: Snapshot, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Put a snapshot back. A parameter that had no optimizer state then has none afterwards."""
    holders = list({id(each.state): each for each in with_inner(optimizers)}.values())
    for name, tensor in named_tensors(module, optimizers).items():
        entry = snapshot.get(name) or snapshot.get(_REPARAMETRIZED.sub(r"\1", name)) or snapshot.get(f"{name}_orig")
        if entry is None:
            continue
        if "value" in entry:
            set_value(module, name, tensor, entry["value"])
        for number, optimizer in enumerate(holders):
            live = optimizer.state.pop(tensor, None)
            if number in (states := entry["states"]):
                steps_on_device = any(
                    each.get(key) for each in optimizer.param_groups for key in ("fused", "capturable")
                )
                placed = functools.partial(_placed, parameter=tensor, steps_on_device=steps_on_device)
                optimizer.state[tensor] = paired(states[number], live, placed)


def set_value(module: nn.Module, name: str, tensor: Tensor, value: Tensor) -> None:
    """Give a parameter or a buffer a saved value: in place if it fits, and otherwise in new memory."""
    if is_lazy(tensor):
        tensor.materialize(value.shape)
    if overwrite(tensor, value):
        return
    if isinstance(tensor, nn.Parameter) or name.startswith("outside the module/"):
        tensor.data = value.to(tensor.device, copy=True)
    else:
        owner, _, own_name = name.rpartition(".")
        setattr(module.get_submodule(owner), own_name, value.to(tensor.device, copy=True))


def _placed(saved: Any, live: Any, parameter: Tensor, steps_on_device: bool) -> Any:
    """Return one value of a parameter's optimizer state, where the optimizer expects it."""
    if not isinstance(saved, Tensor):
        return mapped(saved, lambda tensor: at_home(tensor, parameter.device))
    if isinstance(live, Tensor) and overwrite(live, saved):
        return live
    if saved.ndim == 0:
        return at_home(saved, parameter.device if steps_on_device else "cpu")
    return like(parameter, saved)


def _own_part(optimizer: Optimizer) -> Optimizer:
    """Return the inner optimizer in which `ZeroRedundancyOptimizer` keeps this rank's state."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer
