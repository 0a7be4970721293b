"""Runs one trial: the whole run, or its schedule and its epochs squeezed into a few steps."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import LBFGS

from lightning_lr.control.divergence import DivergenceDetector
from lightning_lr.trainer.adapters import internals, listening, other_callbacks, ranks
from lightning_lr.trainer.plateau import plateau_checks
from lightning_lr.trainer.recovery import DivergenceRecovery, health
from lightning_lr.trainer.recovery.options import RecoveryOptions
from lightning_lr.trainer.recovery.step_guard import Fate, StepGuard, is_above_one
from lightning_lr.trainer.rehearsal.stand_ins import Driver
from lightning_lr.tuning.first_step import FirstStep, FirstStepWatch
from lightning_lr.tuning.interruptions import Interruptions
from lightning_lr.tuning.run_info import RunInfo, start_rules
from lightning_lr.tuning.spikes import BatchReadings
from lightning_lr.tuning.squeeze import Squeeze

_FIRST_LOSSES = 3
_BLOWN_UP = 10  # Times the first loss.
_WRECKED = 1000
_STEPS_BLOWN_UP = 3


@dataclass
class Outcome:
    """What a trial has shown. All but `first_step` is the same on all ranks."""

    steps: int = 0
    val_batches: float = 0
    blew_up: bool = False
    is_wrecked: bool = False  # It blew up beyond doubt.
    losses: list[float] = field(default_factory=list)  # Of each step.
    metrics: dict[str, float] = field(default_factory=dict)  # What was logged at the end.
    higher_is_better: dict[str, bool | None] = field(default_factory=dict)  # As torchmetrics declares it.
    first_step: FirstStep | None = None
    seconds_per_step: float | None = None
    is_validating: bool = False

    @property
    def final_loss(self) -> float | None:
        return fmean(self.losses[-math.ceil(len(self.losses) / 4) :]) if self.losses else None


class TrialDriver(Driver):
    """Ends a trial after so many `steps` or at a blow-up, has it validated, and keeps its `outcome`."""

    def __init__(
        self, run: RunInfo, steps: int, run_steps: int, interruptions: Interruptions, on_step: Callable[[], object]
    ) -> None:
        self.is_whole_run = steps == run.steps
        self.outcome = Outcome()
        self._run = run
        self._steps = steps
        self._run_steps = run_steps
        self._interruptions = interruptions
        self._on_step = on_step
        self._squeeze: Squeeze | None = None
        self._guard: StepGuard | None = None
        self._weights: health.WatchedWeights | None = None
        self._counts_batches = False
        self._own_losses: list[float] = []
        self._bad_in_a_row = 0
        self._first_step_ended = 0.0
        self._validated_at: int | None = None
        self._readings = BatchReadings()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = start_rules(trainer)
        if not self.is_whole_run:
            self._squeeze = Squeeze(trainer, fit, self._run, self._steps, self._run_steps)
        self._counts_batches = fit.run_length.counts_batches
        self._weights = health.WatchedWeights(trainer)
        FirstStepWatch(trainer, lambda step: setattr(self.outcome, "first_step", step), [])
        options = _recovery_among(self._run.callbacks)
        if options is not None and not any(isinstance(each, LBFGS) for each in trainer.optimizers):
            self._guard = guard = StepGuard(trainer, DivergenceDetector(), options.skip_outliers)
            listening.to_steps(trainer, guard.before_training_step, guard.may_clip, guard.after_update)

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if self._squeeze is not None:
            self._squeeze.before_batch(self.outcome.steps)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._squeeze is not None:
            self._squeeze.after_backward()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any) -> None:
        if (loss := health.training_loss(trainer, outputs)) is not None:
            self._own_losses.append(loss)
        fate = self._fate_of_step(outputs)
        steps = self.outcome.steps + 1 if self._counts_batches else trainer.global_step
        if steps > self.outcome.steps:
            self._after_step(trainer, steps, fate)
        if self._squeeze is not None and not trainer.should_stop:
            self._squeeze.after_batch(steps)

    def _fate_of_step(self, outputs: Any) -> Fate | None:
        """Settle a step as `DivergenceRecovery` will in the run, but with no replay and no rewind."""
        if self._guard is None or (step := self._guard.after_batch(outputs)) is None:
            return None
        return self._guard.settle(step, is_above_one)

    def _after_step(self, trainer: Trainer, steps: int, fate: Fate | None) -> None:
        outcome = self.outcome
        if outcome.steps:  # The first step is slow, so the time is taken from its end.
            outcome.seconds_per_step = (time.monotonic() - self._first_step_ended) / max(steps - 1, 1)
        else:
            self._first_step_ended = time.monotonic()
        outcome.steps = steps
        self._on_step()
        self._judge_loss(trainer, fate)
        self._interruptions.check(trainer)
        is_done = not self.is_whole_run and steps + math.ceil(self._run.steps_per_batch) > self._steps
        if outcome.blew_up or is_done or self._interruptions.is_out_of_time:
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = 0
            trainer.fit_loop.epoch_loop.min_steps = None
            trainer.check_val_every_n_epoch = Squeeze.NEVER if outcome.blew_up else 1  # A stopped run is validated.

    def _judge_loss(self, trainer: Trainer, fate: Fate | None) -> None:
        outcome = self.outcome
        total, count = ranks.sums(trainer, [sum(self._own_losses), len(self._own_losses)])
        self._own_losses = []
        if fate is Fate.SKIPPED:
            return
        if fate is Fate.SPOILED or not math.isfinite(total):  # A scaler or the module's own guard may have dropped it.
            self._bad_in_a_row += 1
            outcome.is_wrecked = self._bad_in_a_row >= _STEPS_BLOWN_UP or self._is_spoiled_on_any_rank(trainer)
        elif count:
            self._bad_in_a_row = 0
            outcome.losses.append(total / count)
            outcome.is_wrecked = _stands_above(outcome.losses, _WRECKED)
        outcome.blew_up = outcome.is_wrecked or _stands_above(outcome.losses, _BLOWN_UP)

    def has_spoiled_weights(self) -> bool:
        """Say whether this rank's weights are not finite."""
        return self._weights is not None and not self._weights.are_finite(on_all_ranks=False)

    def _is_spoiled_on_any_rank(self, trainer: Trainer) -> bool:
        return ranks.sums(trainer, [self.has_spoiled_weights()])[0] > 0

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.outcome.is_validating = True
        self._readings = BatchReadings()
        if self._squeeze is not None:
            self._squeeze.before_validation()

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.outcome.val_batches += 1
        self._readings.after_batch(trainer)
        if trainer.world_size == 1:  # Several ranks need not have the same number of batches.
            self._interruptions.check(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated_at = self.outcome.steps

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        outcome = self.outcome
        if self._is_spoiled_on_any_rank(trainer):
            outcome.is_wrecked = outcome.blew_up = True
        if self._validated_at != outcome.steps and not outcome.blew_up and other_callbacks.validates(trainer):
            internals.run_validation(trainer, other_callbacks.callbacks_of(trainer), trainer.current_epoch)
        own = {key: float(value) for key, value in trainer.callback_metrics.items() if value.numel() == 1}
        own = {key: value - self._readings.owed_to_spikes(key) for key, value in own.items()}
        keys = trainer.strategy.broadcast(sorted(own))
        sums = ranks.sums(trainer, [each for key in keys for each in (own.get(key, 0.0), key in own)])
        outcome.metrics = {key: sums[2 * index] / sums[2 * index + 1] for index, key in enumerate(keys)}
        outcome.higher_is_better = {key: plateau_checks.declared_direction(trainer, key) for key in keys}
        outcome.higher_is_better = trainer.strategy.broadcast(outcome.higher_is_better)
        outcome.val_batches = max(ranks.gather(trainer, outcome.val_batches))


def _recovery_among(callbacks: list[Callback]) -> RecoveryOptions | None:
    """Return the options of the recovery that the run has, or that `AutoLR` will give it."""
    for callback in callbacks:
        if isinstance(callback, DivergenceRecovery):
            return callback.options
    will_be_added = any(other_callbacks.chooses_a_rule(each) and getattr(each, "recovery", False) for each in callbacks)
    return DivergenceRecovery().options if will_be_added else None


def _stands_above(losses: list[float], times: float) -> bool:
    """Say whether the last few losses are all that many times the first."""
    if len(losses) <= _STEPS_BLOWN_UP:
        return False
    first = losses[:_FIRST_LOSSES]
    start = min(median(first), first[0] + _BLOWN_UP * abs(first[0]))  # It may have blown up by the second step.
    ceiling = start + times * max(abs(start), abs(first[0]))
    return min(losses[-_STEPS_BLOWN_UP:]) > ceiling > start
