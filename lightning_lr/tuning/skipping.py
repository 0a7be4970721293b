"""Skips bad batches within a trial, as `DivergenceRecovery` will in the run. It never rewinds."""

import math

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.control.divergence import DivergenceDetector
from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.recovery.update_check import Findings, UpdateCheck


class Skipping:
    """Listens to the steps of a trial. Create it before the first batch."""

    def __init__(self, trainer: Trainer, skips_outliers: bool) -> None:
        self._trainer, self._check = trainer, UpdateCheck(trainer, DivergenceDetector(), skips_outliers)
        self._step: Findings | None = None
        internals.listen_to_steps(trainer, self)

    def before_training_step(self) -> None:
        if self._step is None:
            self._step = Findings(self._trainer.global_step)
            self._check.forward_state.keep()

    def before_clipping(self, optimizer: Optimizer) -> bool:
        return self._step is None or self._check.run(optimizer, self._step)

    def before_checkpoint(self) -> None:
        """Do nothing, since no checkpoint of a trial is kept."""

    def counted_loss(self, loss: float | None) -> float | None:
        """End a step. Return its loss, or None if it was skipped, or NaN if the weights are no longer finite."""
        step, self._step = self._step, None
        if step is None or (step.skipped_since is None and not step.spoiled_weights):
            return loss
        self._check.forward_state.put_back()
        if step.scaler_before is not None and not math.isfinite(loss or 0):
            internals.gradient_scaler(self._trainer).load_state_dict(step.scaler_before)
        return math.nan if step.spoiled_weights else None
