"""Measures the loss, gradients, weights and buffers, in a few operations however many there are."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_lr.optim.snapshot import local, parameters_of


def training_loss(trainer: Trainer, outputs: Any) -> float | None:
    """As `training_step` returned it. Lightning has divided it by the accumulation."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if loss is None or (isinstance(loss, Tensor) and loss.numel() != 1):
        return None
    return float(loss) * trainer.accumulate_grad_batches


@torch.no_grad()
def norm(tensors: Iterable[Tensor]) -> float:
    """Of this rank's parts of them. It waits for the device."""
    dense = [local(each.coalesce().values() if each.is_sparse else each) for each in tensors]
    if not dense:
        return 0.0
    norms = torch._foreach_norm(dense)
    if len({each.device for each in norms}) > 1:
        return math.hypot(*map(float, norms))
    return math.hypot(*torch.stack(norms).tolist())


def _is_ordinary(tensor: Tensor) -> bool:
    """A mask may hold infinities on purpose."""
    return is_lazy(tensor) or math.isfinite(norm([tensor]))


class Weights:
    """Watches the parameters that had a finite norm at the start."""

    def __init__(self, module: nn.Module) -> None:
        self._unwatched = {each for each in module.parameters() if each.is_floating_point() and not _is_ordinary(each)}

    @property
    def began_with_nan(self) -> bool:
        return math.isnan(norm(self._unwatched))

    def are_finite(self, optimizers: list[Optimizer]) -> bool:
        trained = (each for each in parameters_of(*optimizers) if each.requires_grad)
        return math.isfinite(norm(each for each in trained if each not in self._unwatched))


class Buffers:
    """Keeps a copy of the floating-point buffers, such as a batch norm's statistics, beside them on their device."""

    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (owner, name)
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if buffer.is_floating_point() and _is_ordinary(buffer)
        ]
        self._kept: list[Tensor] = []

    def _live(self) -> list[Tensor]:
        buffers = (getattr(owner, name) for owner, name in self._places)
        return [each for each in buffers if each is not None and not is_lazy(each)]

    @torch.no_grad()
    def keep(self) -> None:
        live = self._live()
        self._kept = list(torch._foreach_mul(list(map(local, live)), 1)) if live else []

    def are_finite(self) -> bool:
        return math.isfinite(norm(self._live()))

    @torch.no_grad()
    def put_back(self) -> None:
        live = list(map(local, self._live()))
        for buffer, kept in zip(live, self._kept, strict=True) if len(live) == len(self._kept) else ():
            if buffer.shape == kept.shape:
                buffer.copy_(kept)
