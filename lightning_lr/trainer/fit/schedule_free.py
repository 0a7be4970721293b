"""Calls `train` and `eval` on schedule-free optimizers, which Lightning never does."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lr.optim import kinds
from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.optim.tensors import local, on_host

_ROUNDINGS = 64  # What the way to the average and back may cost, in units of the last digit.


class ScheduleFree:
    """Leaves the averaged weights in the model from a validation or a checkpoint until the next batch."""

    def __init__(self, trainer: Trainer) -> None:
        self.optimizers = kinds.schedule_free(trainer.optimizers)
        self._training_weights: dict[Tensor, Tensor] = {}  # On the host, while the model holds the average.

    def eval(self) -> None:
        for optimizer in filter(kinds.is_in_train_mode, self.optimizers):
            self._training_weights |= {each: on_host(each) for each in parameters_of(optimizer) if each.requires_grad}
            optimizer.eval()

    def train(self) -> None:
        for optimizer in self.optimizers:
            if not kinds.is_in_train_mode(optimizer):
                optimizer.train()
        while self._training_weights:
            _undo_rounding(*self._training_weights.popitem())


@torch.no_grad()
def _undo_rounding(parameter: Tensor, saved: Tensor) -> None:
    """Give a weight the very value that it had, unless other code has changed it in the meantime."""
    live = local(parameter)
    if live.shape == saved.shape and live.numel():
        saved = saved.to(live.device)
        is_same = (live - saved).abs().max() <= _ROUNDINGS * torch.finfo(live.dtype).eps * saved.abs().max()
        live.copy_(torch.where(is_same, saved, live))
