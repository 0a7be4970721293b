"""Checks the gradients and the weights just before each update, and skips the update if they are bad."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.control.divergence import DivergenceDetector
from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.optim.tensors import local
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.recovery import health
from lightning_lr.trainer.state.forward_state import ForwardState


@dataclass
class Findings:
    """What the checks have found in the step that is under way."""

    global_step: int
    losses: list[Tensor] = field(default_factory=list)
    skipped_since: str | None = None
    has_finite_gradient: bool = True
    scaler_before: dict[str, Any] | None = None  # Set if the scaler skipped the update, and lowered its scale.
    spoiled_weights: bool = False
    spoiled_buffers: bool = False
    is_void: bool = False  # The run was rewound in the middle of this step.


class UpdateCheck:
    """Measures all that a step needs at once, so a healthy step waits for the device and the other ranks only once."""

    def __init__(self, trainer: Trainer, detector: DivergenceDetector, skips_outliers: bool) -> None:
        self._trainer, self._detector, self._skips_outliers = trainer, detector, skips_outliers
        self.weights = health.Weights(trainer.lightning_module)
        self.forward_state = ForwardState(trainer.lightning_module)
        self.unread_losses: list[Tensor] = []  # Those of the last applied step. They are read with the next gradient.

    def run(self, optimizer: Optimizer, step: Findings) -> bool:
        """Return whether the gradients may be clipped, or raise `SkipUpdate`. This is a collective call."""
        scaler, gradients = internals.gradient_scaler(self._trainer), health.gradients_of(optimizer)
        norm = self._measure(optimizer, gradients, step)
        number = next((index for index, each in enumerate(self._trainer.optimizers) if each is optimizer), -1) + 1
        if step.spoiled_weights or step.is_void:
            pass
        elif not math.isfinite(norm):
            step.skipped_since, step.has_finite_gradient = "its gradient was not finite", False
            if scaler is not None and self._scaler_sees_it(gradients):
                step.scaler_before = step.scaler_before or scaler.state_dict()
                return False
        elif norm and self._detector.is_outlier(number, norm) and self._skips_outliers:
            step.skipped_since = f"its gradient's norm of {norm:.3g} was far above the recent ones"
        else:
            return True
        for parameter in parameters_of(optimizer):
            parameter.grad = None
        raise internals.SkipUpdate

    def _measure(self, optimizer: Optimizer, gradients: list[Tensor], step: Findings) -> float:
        """Return the gradient's norm, and note all else that comes with it."""
        trainer, scaler, norms = self._trainer, internals.gradient_scaler(self._trainer), health.norms(gradients)
        if scaler is not None and internals.unscales_by_itself(optimizer):
            norms = [each / scaler.scale(torch.ones_like(each)) for each in norms]
        losses, self.unread_losses = self.unread_losses, []
        added = health.norms(self.weights.watched(trainer.optimizers)), self.forward_state.counts_of_new_faults()
        totals = health.totals(trainer, norms, [*added, losses, [torch.tensor(len(losses))]])
        gradient, weights, new_faults, loss, count = totals
        step.spoiled_weights |= not math.isfinite(weights)
        step.spoiled_buffers |= new_faults > 0
        if count:
            self._detector.count_loss(loss / count * trainer.accumulate_grad_batches)
        return math.sqrt(gradient / trainer.world_size)

    @torch.no_grad()
    def _scaler_sees_it(self, gradients: list[Tensor]) -> bool:
        """Say whether an element is not finite, so that the scaler skips by itself. A norm can overflow without one."""
        parts = [local(each.coalesce().values() if each.is_sparse else each) for each in gradients]
        return ranks.sums(self._trainer, [sum(not each.isfinite().all() for each in parts)])[0] > 0
