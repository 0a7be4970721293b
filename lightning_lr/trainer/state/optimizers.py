"""Holds what an optimizer learns beside its state for each weight, such as the `d` in Prodigy's groups."""

from collections.abc import Container
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.optim.tensors import on_host, put_back

# A user or a scheduler may have changed these on purpose, so they never go back.
_SETTINGS = {"params", "param_names", "name", "lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "lr_scale"}
_SETTINGS |= {"momentum", "max_momentum", "base_momentum", "betas", "weight_decay", "eps"}


def take(optimizer: Optimizer, scheduled: Container[str]) -> dict[str, Any]:
    """Copy that state to the host. `scheduled` holds the keys of the groups that a rule sets."""
    groups = [_learnt_in(group, scheduled) for group in optimizer.param_groups]
    return dict(on_host({"groups": groups, "state": _shared_state(optimizer), "attributes": _counters(optimizer)}))


def restore(saved: dict[str, Any], optimizer: Optimizer, scheduled: Container[str]) -> None:
    """Put that state back. A group that was added since keeps what it has."""
    for group, earlier in zip(optimizer.param_groups, saved["groups"], strict=False):
        _replace(group, _learnt_in(group, scheduled), _learnt_in(earlier, scheduled))
    _replace(optimizer.state, _shared_state(optimizer), saved["state"])
    vars(optimizer).update(put_back(saved["attributes"], _counters(optimizer), in_place=True))


def _replace(holder: dict[Any, Any], live: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in live.keys() - saved.keys():
        del holder[key]
    holder.update(put_back(saved, live, in_place=False))  # Groups that were made from one default share a tensor.


def _learnt_in(group: dict[str, Any], scheduled: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _SETTINGS and key not in scheduled}


def _shared_state(optimizer: Optimizer) -> dict[str, Any]:
    state: dict[Any, Any] = optimizer.state
    return {key: value for key, value in state.items() if isinstance(key, str)}


def _counters(optimizer: Optimizer) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(optimizer).items() if name not in _SETTINGS}
    return {name: value for name, value in attributes.items() if type(value) in (int, float, Tensor)}
