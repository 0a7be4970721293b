"""Moves the rules and the epochs through the whole run within the few steps of a trial."""

import math
from fractions import Fraction

from lightning.pytorch import Trainer

from lightning_lr.control.progress import Progress
from lightning_lr.schedules.run import Run
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.options import specs_in
from lightning_lr.tuning.epochs import SqueezedEpochs
from lightning_lr.tuning.run_info import RunInfo

_WARMUP_SHARE = 0.125  # Of a trial. The run's own share would be a step or two.
_CLOSING_SHARE = 0.2  # Stands for the decay that a plateau rule or a cooldown will bring.


def run_step(step: int, trial_steps: int, run_steps: int, warmup: float) -> int:
    """Return the step of the whole run that a step of the trial stands for."""
    warmup = min(warmup, run_steps)
    own_warmup = max(min(warmup, _WARMUP_SHARE * trial_steps), warmup * trial_steps / run_steps)
    if step < own_warmup:
        return int(step * warmup / own_warmup)
    return math.ceil(warmup + (step - own_warmup) * (run_steps - warmup) / (trial_steps - own_warmup) - 1e-9)


class Squeeze:
    """Takes the place of the rules' callbacks in a trial of `steps`. No validation runs until the trial asks."""

    NEVER = 10**9

    def __init__(self, trainer: Trainer, fit: Fit, run: RunInfo, steps: int, run_steps: int) -> None:
        self._fit = fit
        self._run = run
        self._steps = steps
        self._run_steps = run_steps
        trainer.check_val_every_n_epoch = self.NEVER
        for callback, _ in specs_in(trainer):
            other_callbacks.remove(trainer, callback)
        plan = fit.rules[0].controller.plan.run
        self._epochs = SqueezedEpochs(
            trainer, lambda step: int(self._epoch_at(plan, Fraction(step * run_steps, steps)))
        )

    def _epoch_at(self, plan: Run, step: Fraction | int) -> Fraction:
        if plan.epoch_sizes:
            return plan.epoch_at(step)
        ends_by_epochs = plan.total_steps is None and self._run.likely_steps is None
        return Fraction(step * (plan.total_epochs or 0), self._run_steps) if ends_by_epochs else Fraction(0)

    def before_batch(self, own_step: int) -> None:
        step = run_step(own_step, self._steps, self._run_steps, self._run.warmup)
        for rule, consumption in zip(self._fit.rules, self._run.consumption, strict=True):
            engine = rule.engine
            plan = rule.controller.plan.run
            epoch = int(self._epoch_at(plan, step))
            epoch_start = int(plan.step_at(epoch)) if plan.epoch_sizes else step
            engine.controller.advance(Progress(step, epoch, epoch_start, step * consumption))
            if engine.binding.has_new_groups():
                engine.join_new_groups()
            rule.guard.hand_over_if_swa_has_started()
            rule.guard.write()
            if rule.rule.sets_rate and (rule.rule.plateau or rule.rule.cooldown) and not rule.guard.handed_to_swa:
                left = min((1 - own_step / self._steps) / _CLOSING_SHARE, 1)
                engine.binding.write([value * left for value in engine.binding.written])

        self._fit.schedule_free.train()

    def before_validation(self) -> None:
        self._fit.schedule_free.eval()

    def after_backward(self) -> None:
        self._fit.after_backward()
        for rule in self._fit.rules:
            if rule.engine.binding.has_new_groups():
                rule.join_new_groups()

    def after_batch(self, own_step: int) -> None:
        self._epochs.after_batch(own_step)
