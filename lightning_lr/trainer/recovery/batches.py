"""Keeps a batch with all that is needed to run it again."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lr.optim.tensors import mapped
from lightning_lr.trainer.state.random_state import RandomState

BATCHES_COMPARED = 4


class _Parked:
    """A tensor on the host that knows its device."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.cpu()
        self.device = tensor.device


@dataclass(frozen=True)
class KeptBatch:
    """A batch as `training_step` got it, and the moment at which it did."""

    data: Any
    index: int
    epoch: int
    step: int
    random_state: dict[str, Any]

    @classmethod
    def of(cls, trainer: Trainer, data: Any, index: int) -> "KeptBatch":
        state = RandomState(trainer.strategy.root_device).take()
        return cls(_copied(data), index, trainer.current_epoch, trainer.global_step, state)

    def on_host(self) -> "KeptBatch":
        return replace(self, data=mapped(self.data, _Parked, lambda other: other))

    def fresh_data(self) -> Any:
        """Return a copy on the device, since `training_step` may change what it gets."""
        return _copied(self.data)


def _copied(data: Any) -> Any:
    return mapped(data, _copied_tensor, _copied_object)


def _copied_tensor(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.clone().requires_grad_(tensor.requires_grad)


def _copied_object(item: Any) -> Any:
    if isinstance(item, _Parked):
        return item.tensor.detach().to(item.device, copy=True).requires_grad_(item.tensor.requires_grad)
    return copy.copy(item) if hasattr(item, "to") or type(item).__name__ == "ndarray" else item
