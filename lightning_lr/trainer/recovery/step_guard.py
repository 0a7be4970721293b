"""`StepGuard`: checks each update before it is applied, and leaves nothing behind of one that it skips."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.control.divergence import DivergenceDetector
from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.optim.tensors import local
from lightning_lr.trainer.adapters import internals, listening, ranks
from lightning_lr.trainer.recovery import health
from lightning_lr.trainer.recovery.edits import Edits
from lightning_lr.trainer.recovery.nan_errors import NanErrors
from lightning_lr.trainer.state.buffers import Buffers, KeptBuffers
from lightning_lr.trainer.state.logged import Logged
from lightning_lr.trainer.state.parts import Scaler
from lightning_lr.trainer.state.spoiled_attributes import SpoiledAttributes

_ONE = torch.ones((), device="cpu")
_ABRUPT = 0.02  # As a share of the weights' norm.


class Fate(Enum):
    APPLIED = auto()  # Or left out by a gradient scaler that was only finding its scale.
    SKIPPED = auto()
    IDLE = auto()  # It had no gradient. The module's own guard may have dropped it.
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
    attributes_before: Any
    logged_before: Any
    has_new_buffers: bool  # Since the last step.
    losses: list[Tensor] = field(default_factory=list)
    batches: int = 0
    skipped_since: str | None = None
    has_finite_gradient: bool = True
    has_a_gradient: bool = False
    has_leapt: bool = False  # Its gradient was far above the usual ones, if not far enough for a skip.
    overflow: Overflow | None = None
    spoiled_weights: bool = False
    spoiled_buffers: bool = False
    is_void: bool = False
    edit: Literal["grown", "not grown"] | None = None  # The user's code had just changed the model.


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
        self._attributes = SpoiledAttributes(trainer.lightning_module)
        self._logged = Logged(trainer)
        self._logged_before_a_bad_step: Any = None
        self.edits = Edits()
        self._buffer_stamps = self.buffers.stamps()
        self._norms_at_gradient: list[Tensor] = []
        self._most_batches = 0  # Of any step so far.
        self._errors = NanErrors(trainer, self.weights, self._note_error)

    def close(self) -> None:
        self._errors.patch.undo()

    def _note_error(self, reason: str) -> None:
        if self.step is not None:
            self.step.skipped_since = reason
            self.step.has_finite_gradient = False

    def after_update(self) -> None:
        if self.step is not None:
            self.edits.note(self.weights.tensors())

    def unread_losses(self) -> list[float]:
        return [float(each) * self._trainer.accumulate_grad_batches for each in self._unread_losses]

    def has_moved_abruptly(self) -> bool:
        """Say whether this rank's weights have changed much since the last gradient. It waits for the device."""
        now = health.norm(self.weights.tensors())
        return not math.isclose(now, math.hypot(*map(float, self._norms_at_gradient)), rel_tol=_ABRUPT)

    def before_training_step(self) -> None:
        if self.step is None:
            self._steps_begun += 1
            if self._steps_begun == 2:  # The first step has shown which buffers change.
                self.buffers.constants()
            has_new_buffers = self.buffers.stamps() != self._buffer_stamps
            kept = self.buffers.take(), self._attributes.take(), self._logged.take()
            self.step = Step(self._trainer.global_step, *kept, has_new_buffers)

    def may_clip(self, optimizer: Optimizer) -> bool:
        """Return whether the gradients may be clipped, or raise `SkipUpdate`. This is a collective call."""
        if (step := self.step) is None:  # A finder is running, with other callbacks.
            return True
        gradients = health.gradients_of(optimizer)
        norm = self._measure(optimizer, gradients, step)
        step.has_a_gradient |= norm != 0
        if step.spoiled_weights or step.is_void:
            pass
        elif not math.isfinite(norm):
            step.skipped_since = step.skipped_since or "its gradient was not finite"
            step.has_finite_gradient = False
            if self._scaler_sees_it(gradients):
                step.overflow = step.overflow or Overflow(self._scaler.take() or {}, [])
                step.overflow.optimizers.append(optimizer)
                return False
        elif norm and self._is_outlier(optimizer, norm, step):
            step.skipped_since = f"its gradient's norm of {norm:.3g} was far above the recent ones"
        else:
            return True
        for parameter in parameters_of(optimizer):
            parameter.grad = None
        raise listening.SkipUpdate

    def _is_outlier(self, optimizer: Optimizer, norm: float, step: Step) -> bool:
        norms = self._detector.norms_of(self._number_of(optimizer))
        step.has_leapt |= norms.is_a_leap(norm)
        return (
            norms.is_outlier(norm, self._detector.meets_garbage) and self._skips_outliers and step.edit != "not grown"
        )

    def after_batch(self, outputs: Any) -> Step | None:
        """Count a batch. Return the step if this was its last, and it is to be settled."""
        if (step := self.step) is None:
            return None
        if (loss := health.loss_in(outputs)) is not None:
            step.losses.append(loss.detach().clone())  # A CUDA graph would overwrite it at the next step.
        step.batches += 1
        if step.global_step != self._trainer.global_step:
            self._most_batches = max(self._most_batches, step.batches)
        elif not self._has_no_update_coming(step):
            return None
        self.step = None
        return step

    def _has_no_update_coming(self, step: Step) -> bool:
        """Say whether a module that steps by hand has failed to, since an error or its own guard came first."""
        if self._trainer.lightning_module.automatic_optimization:
            return False
        return step.skipped_since is not None or 0 < 2 * self._most_batches < step.batches

    def settle(self, step: Step, is_scale_at_fault: Callable[[Overflow], bool]) -> Fate:
        """Undo what a bad step has left behind. This is a collective call."""
        fate = self._fate_of(step, is_scale_at_fault)
        if fate in (Fate.SKIPPED, Fate.VOID):
            self.buffers.restore(step.buffers_before)
            self._scaler.restore(None if step.overflow is None else step.overflow.scaler)
        elif fate is Fate.APPLIED:
            self._unread_losses = step.losses
        if step.spoiled_buffers and fate in (Fate.APPLIED, Fate.IDLE):
            self.buffers.mend(step.buffers_before)
        if fate is not Fate.APPLIED:
            self._attributes.mend(step.attributes_before)
        if fate not in (Fate.APPLIED, Fate.IDLE) or (fate is Fate.IDLE and self._logged.is_spoiled()):
            self._logged.restore(step.logged_before)
            self._logged_before_a_bad_step = step.logged_before
        self._buffer_stamps = self.buffers.stamps()
        return fate

    def leave_out_late_logs(self) -> None:
        """Take out of the means what the hooks after ours have logged of a bad step."""
        if self._logged_before_a_bad_step is not None:
            self._logged.restore(self._logged_before_a_bad_step)
            self._logged_before_a_bad_step = None

    def _fate_of(self, step: Step, is_scale_at_fault: Callable[[Overflow], bool]) -> Fate:
        if step.is_void:
            return Fate.VOID
        if step.spoiled_weights:
            return Fate.SPOILED
        if step.skipped_since is not None and not self._was_an_overflow(step, is_scale_at_fault):
            return Fate.SKIPPED
        return Fate.APPLIED if step.has_a_gradient else Fate.IDLE

    def after_own_changes(self) -> None:
        """Take what a replay has just written to the buffers for no edit of the user's."""
        self._buffer_stamps = self.buffers.stamps()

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
        self.edits.note([])
        self.after_own_changes()
        if self.step is not None:
            self.step.is_void = True
            self.step.buffers_before = self.buffers.take()

    def start_over(self) -> None:
        """Drop the step under way. The weights were replaced between two of its batches."""
        self._unread_losses = []
        self.buffers.forget_constants()
        self.edits.note([])
        self.after_own_changes()
        self.step = None

    def _number_of(self, optimizer: Optimizer) -> int:
        return next((index for index, each in enumerate(self._trainer.optimizers, 1) if each is optimizer), 0)

    def _measure(self, optimizer: Optimizer, gradients: list[Tensor], step: Step) -> float:
        """Return the gradient's norm, and note all else that comes with it."""
        trainer = self._trainer
        norms = health.norms(gradients)
        if (scaler := internals.gradient_scaler(trainer)) is not None and internals.unscales_by_itself(optimizer):
            norms = [each / scaler.scale(torch.ones_like(each)) for each in norms]
        watched = self.weights.tensors()
        self._norms_at_gradient = health.norms(watched)
        moves, growths = self.edits.changes(self._norms_at_gradient, len(watched))
        added = [
            self._norms_at_gradient,
            moves,
            growths,
            self.buffers.counts_of_new_faults(step.buffers_before),
            self._unread_losses,
            [_ONE] * len(self._unread_losses),
            [_ONE] * step.has_new_buffers,
        ]
        totals = health.totals(trainer, self.weights.dtype, norms, added)
        gradient, weights, moved, grown, new_faults, loss, count, new_buffers = totals
        if self.edits.is_news(step.global_step, moved, weights, new_buffers > 0):
            step.edit = "grown" if grown > 0 else "not grown"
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
