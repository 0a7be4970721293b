"""`StepGuard`: checks each update before it is applied, and leaves nothing behind of one that it skips."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.control.divergence import DivergenceDetector
from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.optim.tensors import local
from lightning_lr.trainer.adapters import internals, listening, ranks
from lightning_lr.trainer.recovery import health
from lightning_lr.trainer.state.buffers import Buffers, KeptBuffers
from lightning_lr.trainer.state.parts import Scaler


class Fate(Enum):
    APPLIED = auto()  # Or left out by a gradient scaler that was only finding its scale.
    SKIPPED = auto()
    SPOILED = auto()  # The weights are no longer finite.
    VOID = auto()  # The run was rewound in the middle of the step.


class Overflow(NamedTuple):
    """Says that the gradient scaler has left updates out, and has lowered its scale."""

    scaler: dict[str, Any]  # Its state before that.
    optimizers: list[Optimizer]


@dataclass
class Step:
    """One update with its batches, and what the checks have found in it."""

    global_step: int
    buffers_before: KeptBuffers
    losses: list[Tensor] = field(default_factory=list)
    skipped_since: str | None = None
    has_finite_gradient: bool = True
    overflow: Overflow | None = None
    spoiled_weights: bool = False
    spoiled_buffers: bool = False
    is_void: bool = False


class StepGuard:
    """Guards the steps of a run or of a trial. A healthy step waits for the device and the other ranks only once."""

    def __init__(self, trainer: Trainer, detector: DivergenceDetector, skips_outliers: bool) -> None:
        self._trainer = trainer
        self._detector = detector
        self._skips_outliers = skips_outliers
        self.buffers = Buffers(trainer.lightning_module)
        self.buffers.constants()
        self._steps_begun = 0
        self._scaler = Scaler(trainer)
        self._unread_losses: list[Tensor] = []  # Those of the last applied step. They are read with the next gradient.
        self.weights = health.WatchedWeights(trainer)
        self.step: Step | None = None  # The one that is under way.

    def before_training_step(self) -> None:
        if self.step is None:
            self._steps_begun += 1
            if self._steps_begun == 2:  # The first step has shown which buffers change.
                self.buffers.constants()
            self.step = Step(self._trainer.global_step, self.buffers.take())

    def may_clip(self, optimizer: Optimizer) -> bool:
        """Return whether the gradients may be clipped, or raise `SkipUpdate`. This is a collective call."""
        if (step := self.step) is None:  # A finder is running, with other callbacks.
            return True
        gradients = health.gradients_of(optimizer)
        norm = self._measure(optimizer, gradients, step)
        if step.spoiled_weights or step.is_void:
            pass
        elif not math.isfinite(norm):
            step.skipped_since = "its gradient was not finite"
            step.has_finite_gradient = False
            if self._scaler_sees_it(gradients):
                step.overflow = step.overflow or Overflow(self._scaler.take() or {}, [])
                step.overflow.optimizers.append(optimizer)
                return False
        elif norm and self._detector.is_outlier(self._number_of(optimizer), norm) and self._skips_outliers:
            step.skipped_since = f"its gradient's norm of {norm:.3g} was far above the recent ones"
        else:
            return True
        for parameter in parameters_of(optimizer):
            parameter.grad = None
        raise listening.SkipUpdate

    def after_batch(self, outputs: Any) -> Step | None:
        """Count a batch. Return the step if this was its last, and it is to be settled."""
        if (step := self.step) is None:
            return None
        if (loss := health.loss_in(outputs)) is not None:
            step.losses.append(loss.detach().clone())  # A CUDA graph would overwrite it at the next step.
        if step.global_step == self._trainer.global_step:
            return None
        self.step = None
        return step

    def settle(self, step: Step, is_scale_at_fault: Callable[[Overflow], bool]) -> Fate:
        """Undo what a bad step has left in the buffers and the scaler. This is a collective call."""
        if step.spoiled_weights and not step.is_void:
            return Fate.SPOILED
        if step.is_void or (step.skipped_since is not None and not self._was_an_overflow(step, is_scale_at_fault)):
            self.buffers.restore(step.buffers_before)
            self._scaler.restore(None if step.overflow is None else step.overflow.scaler)
            return Fate.VOID if step.is_void else Fate.SKIPPED
        self._unread_losses = step.losses
        if step.spoiled_buffers:
            self.buffers.mend(step.buffers_before)
        return Fate.APPLIED

    def mend_buffers(self) -> None:
        """Put back at once what the step under way has spoiled, or all that it has changed if it is skipped."""
        if self.step is not None and self.step.skipped_since is not None:
            self.buffers.restore(self.step.buffers_before)
        elif self.step is not None:
            self.buffers.mend(self.step.buffers_before)

    def after_rewind(self) -> None:
        """Forget what came from the abandoned weights. That includes the update of a step that is under way."""
        self._unread_losses = []
        self.buffers.forget_constants()
        if self.step is not None:
            self.step.is_void = True
            self.step.buffers_before = self.buffers.take()

    def start_over(self) -> None:
        """Drop the step under way. The weights were replaced between two of its batches."""
        self._unread_losses = []
        self.buffers.forget_constants()
        self.step = None

    def _number_of(self, optimizer: Optimizer) -> int:
        return next((index for index, each in enumerate(self._trainer.optimizers, 1) if each is optimizer), 0)

    def _measure(self, optimizer: Optimizer, gradients: list[Tensor], step: Step) -> float:
        """Return the gradient's norm, and note all else that comes with it."""
        trainer = self._trainer
        norms = health.norms(gradients)
        if (scaler := internals.gradient_scaler(trainer)) is not None and internals.unscales_by_itself(optimizer):
            norms = [each / scaler.scale(torch.ones_like(each)) for each in norms]
        added = [
            health.norms(self.weights.tensors()),
            self.buffers.counts_of_new_faults(step.buffers_before),
            self._unread_losses,
            [torch.tensor(len(self._unread_losses))],
        ]
        gradient, weights, new_faults, loss, count = health.totals(trainer, self.weights.dtype, norms, added)
        self._unread_losses = []
        step.spoiled_weights |= not math.isfinite(weights)
        step.spoiled_buffers |= new_faults > 0
        if count:
            self._detector.count_loss(loss / count * trainer.accumulate_grad_batches)
        return math.sqrt(gradient / trainer.world_size)

    @torch.no_grad()
    def _scaler_sees_it(self, gradients: list[Tensor]) -> bool:
        """Say whether an element is not finite, so that a scaler skips by itself. A norm can overflow without one."""
        if internals.gradient_scaler(self._trainer) is None:
            return False
        parts = [local(each.coalesce().values() if each.is_sparse else each) for each in gradients]
        return ranks.sums(self._trainer, [sum(not each.isfinite().all() for each in parts)])[0] > 0

    def _was_an_overflow(self, step: Step, is_scale_at_fault: Callable[[Overflow], bool]) -> bool:
        """Say whether the scaler was only finding its scale, and the batches were not bad in themselves."""
        if step.overflow is None:
            return False
        bad_losses = ranks.sums(self._trainer, [sum(not math.isfinite(loss) for loss in step.losses)])[0]
        return not bad_losses and is_scale_at_fault(step.overflow)


def is_above_one(overflow: Overflow) -> bool:
    """Guess that a scale is at fault for an overflow, where no replay can tell."""
    return bool(overflow.scaler["scale"] > 1)
