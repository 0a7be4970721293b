"""Runs one trial, which squeezes the whole run's schedule into a few steps."""

import math
import time
from collections.abc import Callable
from statistics import fmean, median
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer

from lightning_lr.control.divergence import DivergenceDetector
from lightning_lr.control.progress import Progress
from lightning_lr.trainer.adapters import listening, other_callbacks, ranks
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.plateau import plateau_checks
from lightning_lr.trainer.recovery import DivergenceRecovery, health
from lightning_lr.trainer.recovery.step_guard import Fate, StepGuard, is_above_one
from lightning_lr.trainer.rehearsal.original import Original
from lightning_lr.trainer.rehearsal.stand_ins import Driver
from lightning_lr.tuning.run_info import RunInfo, start_rules

_WARMUP_SHARE = 0.125  # Of a trial. The run's own share would be a step or two.
_CLOSING_SHARE = 0.2  # Stands for the decay that a plateau rule or a cooldown will bring.
_FIRST_LOSSES = 3
_BLOWN_UP = 10
_STEPS_BLOWN_UP = 3


class Outcome(NamedTuple):
    steps: int
    val_batches: int
    blew_up: bool
    losses: list[float]  # Of each step, over all ranks.
    metrics: dict[str, float]  # What was logged at the end, over all ranks.
    higher_is_better: dict[str, bool | None]  # As torchmetrics declares it.
    first_loss: float | None = None  # It comes before any update, so it is the same in all trials.
    seconds_per_step: float | None = None
    changed_the_original: bool = False

    @property
    def final_loss(self) -> float | None:
        return fmean(self.losses[-math.ceil(len(self.losses) / 4) :]) if self.losses else None


def run_step(step: int, trial_steps: int, run_steps: int, warmup: float) -> int:
    """Return the step of the whole run that a step of the trial stands for."""
    warmup = min(warmup, run_steps)
    own_warmup = max(min(warmup, _WARMUP_SHARE * trial_steps), warmup * trial_steps / run_steps)
    if step < own_warmup:
        return int(step * warmup / own_warmup)
    return math.ceil(warmup + (step - own_warmup) * (run_steps - warmup) / (trial_steps - own_warmup) - 1e-9)


class Squeezer(Driver):
    """Moves the rules through the whole run's schedule within one trial. It takes their place among the callbacks."""

    def __init__(
        self, original: Original, run_info: RunInfo, steps: int, run_steps: int, on_step: Callable[[], object]
    ) -> None:
        self._original = original
        self._run_info = run_info
        self._steps = steps
        self._run_steps = run_steps
        self._on_step = on_step
        self._fit: Fit | None = None
        self._rules: list[ActiveRule] = []
        self._counts_batches = False
        self._own_losses = list[float]()
        self.outcome = Outcome(0, 0, False, [], {}, {})
        self._guard: StepGuard | None = None
        self._first_step_ended = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = start_rules(trainer)
        self._fit = fit
        self._rules = fit.rules
        self._counts_batches = fit.run_length.counts_batches
        for callback, _ in specs_in(trainer):
            other_callbacks.remove(trainer, callback)
        for recovery in self._run_info.callbacks:
            if isinstance(recovery, DivergenceRecovery):
                self._guard = StepGuard(trainer, DivergenceDetector(), recovery.options.skip_outliers)
                listening.to_steps(trainer, self._guard.before_training_step, self._guard.may_clip)

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        own = self.outcome.steps
        step = run_step(own, self._steps, self._run_steps, self._run_info.warmup)
        for rule, consumption in zip(self._rules, self._run_info.consumption, strict=True):
            engine = rule.engine
            run = rule.controller.plan.run
            epoch = run.epoch_at(step) if run.epoch_sizes else step * (run.total_epochs or 0) / self._run_steps
            epoch_start = int(run.step_at(int(epoch))) if run.epoch_sizes else step
            engine.controller.advance(Progress(step, int(epoch), epoch_start, step * consumption))
            if engine.binding.has_new_groups():
                engine.join_new_groups()
            engine.write()
            if rule.rule.sets_rate and (rule.rule.plateau or rule.rule.cooldown):
                left = min((1 - own / self._steps) / _CLOSING_SHARE, 1)
                engine.binding.write([value * left for value in engine.binding.written])

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.after_backward()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any) -> None:
        if (loss := health.training_loss(trainer, outputs)) is not None:
            self._own_losses.append(loss)
        fate = self._fate_of_step(outputs)
        steps = self.outcome.steps + 1 if self._counts_batches else trainer.global_step
        if steps == self.outcome.steps:
            return
        total, count = ranks.sums(trainer, [sum(self._own_losses), len(self._own_losses)])
        self._own_losses = []
        self._on_step()
        loss = total / count if count else None
        if not self.outcome.steps:  # The first step is slow, so the time is taken from its end.
            self.outcome = self.outcome._replace(first_loss=loss)
            self._first_step_ended = time.monotonic()
        else:
            seconds = (time.monotonic() - self._first_step_ended) / (steps - 1)
            self.outcome = self.outcome._replace(seconds_per_step=seconds)
        if fate is Fate.SPOILED:
            self.outcome.losses.append(math.nan)
        elif fate is not Fate.SKIPPED and loss is not None:
            self.outcome.losses.append(loss)
        self.outcome = self.outcome._replace(steps=steps, blew_up=_has_blown_up(self.outcome.losses))
        if self.outcome.blew_up:
            trainer.should_stop = True
        elif steps + math.ceil(self._run_info.steps_per_batch) > self._steps:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1  # Lightning validates a stopped run.

    def _fate_of_step(self, outputs: Any) -> Fate | None:
        """Settle a step as `DivergenceRecovery` will in the run, but with no replay and no rewind."""
        if self._guard is None or (step := self._guard.after_batch(outputs)) is None:
            return None
        return self._guard.settle(step, is_above_one)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.outcome = self.outcome._replace(val_batches=self.outcome.val_batches + 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = {key: float(value) for key, value in trainer.callback_metrics.items() if value.numel() == 1}
        keys = trainer.strategy.broadcast(sorted(own))
        sums = ranks.sums(trainer, [each for key in keys for each in (own.get(key, 0.0), key in own)])
        self.outcome.metrics.update({key: sums[2 * index] / sums[2 * index + 1] for index, key in enumerate(keys)})
        self.outcome.higher_is_better.update({key: plateau_checks.declared_direction(trainer, key) for key in keys})
        self.outcome = self.outcome._replace(changed_the_original=ranks.sums(trainer, [self._original.mend()])[0] > 0)
        self._fit = None
        self._rules = []
        self._guard = None


def _has_blown_up(losses: list[float]) -> bool:
    if not losses or not math.isfinite(losses[-1]):
        return bool(losses)
    first = losses[:_FIRST_LOSSES]
    ceiling = median(first) + _BLOWN_UP * max(abs(median(first)), abs(first[0]))
    return len(losses) > _STEPS_BLOWN_UP and min(losses[-_STEPS_BLOWN_UP:]) > ceiling > median(first)
