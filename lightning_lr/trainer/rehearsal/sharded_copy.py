"""Copies the modules that FSDP2 has sharded, which `copy.deepcopy` refuses. Each rank copies its own shards."""

import copy
from typing import Any

from torch import nn
from torch.distributed import _composable_state


def needs_twin(item: object) -> bool:
    """Say whether `fully_shard` was called on this very module."""
    return isinstance(item, nn.Module) and hasattr(type(item), "unshard") and _state_of(item) is not None


def _state_of(module: nn.Module) -> Any:
    """Return the object in which FSDP2 keeps a module's shards and hooks."""
    return _composable_state._get_module_state(module)


def empty_twin(module: nn.Module) -> nn.Module:
    return object.__new__(type(module))  # The `__new__` of a sharded class builds a module of the unsharded one.


def fill(module: nn.Module, memo: dict[int, Any]) -> None:
    """Fill the empty twin of a sharded module, and tell FSDP2 of it."""
    twin = memo[id(module)]
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))  # type: ignore[no-untyped-call]
    _composable_state._insert_module_state(twin, copy.deepcopy(_state_of(module), memo))


def release(model: nn.Module) -> None:
    """Make FSDP2 forget a copy. In torch 2.4 it would keep it alive."""
    for module in filter(needs_twin, model.modules()):
        del _composable_state._module_state_mapping[module]
