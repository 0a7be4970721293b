"""A model's parameters as a part that copies only those which something writes to."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lr.optim import snapshot
from lightning_lr.optim.tensors import local, on_host, overwrite, tensors_in


class WrittenWeights(TorchDispatchMode):
    """Copies a parameter to the host just before its first write. It sees the writes within its `with` block."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._unwritten: dict[int | None, list[Tensor]] = {}  # By the address of their memory.
        self._written: list[tuple[Tensor, Tensor]] = []

    def take(self) -> list[tuple[Tensor, Tensor]]:
        """Return each parameter with its `data`, which may be replaced as well as written to."""
        tensors = snapshot.named_tensors(self._model, []).values()
        held = [(each, each.data) for each in tensors if isinstance(each, nn.Parameter) and not is_lazy(each)]
        self._unwritten = defaultdict(list)
        for _, data in held:
            self._unwritten[_address(data)].append(data)
        self._unwritten.pop(None, None)
        return list(held)

    def restore(self, saved: list[tuple[Tensor, Tensor]]) -> None:
        for data, value in self._written:
            overwrite(data, value)
        for parameter, data in saved:
            if _address(parameter) != _address(data):
                parameter.data = data

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in _written_by(function, args, kwargs):
            self._written += [(data, on_host(data)) for data in self._unwritten.pop(_address(target), ())]
        return function(*args, **kwargs)


def _written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    declared = function._schema.arguments if hasattr(function, "_schema") else []
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])


@torch.no_grad()
def _address(tensor: Tensor) -> int | None:
    own = local(tensor)
    is_plain = type(own) in (Tensor, nn.Parameter) and own.layout == torch.strided
    return own.untyped_storage().data_ptr() if is_plain else None
