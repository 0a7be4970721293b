"""Finds the length, the warmup and the validation of the run that a search is for."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_lr.control import describe
from lightning_lr.control.plateau import Plateau
from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.adapters.other_callbacks import validates
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.recovery import DivergenceRecovery
from lightning_lr.trainer.rehearsal.rehearsal import NO_STEP, Rehearsal
from lightning_lr.trainer.rehearsal.stand_ins import Done, Driver
from lightning_lr.trainer.rule import searched_among

_NEVER = 10**9
_UPDATES_TO_MEASURE = 3  # For what a step takes of a budget. The first is slow, and does not count.


@dataclass(frozen=True)
class RunInfo:
    peak: float  # The highest, as launched.
    steps: int | None
    warmup: float  # In steps.
    steps_per_epoch: int | None
    consumption: list[float]  # For each rule, how much of its budget a step takes.
    steps_per_batch: float
    val_batches: list[float]  # Of each loader.
    plateau: Plateau | None
    several_rules: bool  # On the rate.
    cost: int  # The steps that measuring took.
    per_step: dict[str, float]  # How much of each budget's unit a step takes.
    callbacks: list[Callback]  # Those of the Trainer, and those that the module adds.


def start_rules(trainer: Trainer) -> Fit:
    """Start the rules of a trial, and keep it from validating until its driver asks."""
    specs = specs_in(trainer)
    if not any(spec.rule.sets_rate for _, spec in specs):
        replacing = ", replace_scheduler=True" if trainer.lr_scheduler_configs else ""
        raise ValueError(
            "find_peak searches the peak of a rule on the rate, and there is none. Add one, such as "
            f'ScheduleCallback(Linear(warmup="5%"){replacing}) or --schedule=Linear.'
        )
    fit = Coordinator.of(trainer).current_fit(specs[0][0])
    trainer.check_val_every_n_epoch = _NEVER
    return fit


class _Surveyor(Driver):
    def __init__(self, original: LightningModule) -> None:
        self._original = original
        self.fit: Fit | None = None
        self.val_batches: list[float] = []
        self._steps_seen: set[float] = set()
        self.watching: list[Callback] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        kinds = EarlyStopping, ModelCheckpoint, DivergenceRecovery
        self.watching = [callback for cls in kinds for callback in other_callbacks.find_all(trainer, cls)]
        super().setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if set(self._original.parameters()) & set(parameters_of(*trainer.optimizers)):
            raise ValueError(
                "Each trial trains a copy of the model, but the copy's configure_optimizers gave the original's "
                "parameters. Build the optimizer there, from self.parameters()."
            )
        self.val_batches = list(trainer.num_val_batches) if validates(trainer) else []
        self.fit = start_rules(trainer)
        if not any(rule.meter for rule in self.fit.rules):
            raise Done

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        assert self.fit is not None
        self._steps_seen.add(self.fit.tracker.position.progress.step)
        if len(self._steps_seen) > _UPDATES_TO_MEASURE:
            raise Done


def run_info(rehearsal: Rehearsal) -> RunInfo:
    surveyor = _Surveyor(rehearsal.model)
    with contextlib.suppress(Done):
        rehearsal.trial(surveyor)
    if (fit := surveyor.fit) is None:
        raise ValueError(NO_STEP)
    trained = int(fit.tracker.position.progress.step)
    consumption = list(map(_consumption, fit.rules))
    searched = searched_among([rule.rule for rule in fit.rules])
    on_rate = [(rule, each) for rule, each, wanted in zip(fit.rules, consumption, searched, strict=True) if wanted]
    peak = max((peak for rule, _ in on_rate for peak in rule.controller.baseline.peaks), default=0)
    if not peak or all(describe.ignores_peaks(rule.controller) for rule, _ in on_rate):
        raise ValueError(
            "The peak search multiplies the optimizer's rate, which has no effect here: it is 0, or the schedule has "
            "absolute rates. Give the optimizer a rate to start from, and a schedule such as Linear."
        )
    lengths = [steps for rule, _ in on_rate if (steps := rule.expected_steps()) is not None]
    (first, per_step) = on_rate[0]
    steps = min(lengths, default=None)
    sizes = first.controller.plan.run.epoch_sizes
    return RunInfo(
        peak=peak,
        steps=steps,
        warmup=_warmup(first, per_step),
        steps_per_epoch=sizes[-1][1] if sizes else None,
        consumption=consumption,
        steps_per_batch=fit.run_length.steps_per_batch,
        val_batches=surveyor.val_batches,
        plateau=next((rule.rule.plateau for rule, _ in on_rate if rule.rule.plateau), None),
        several_rules=len(on_rate) > 1,
        cost=trained,
        per_step={rule.meter.unit: each for rule, each in zip(fit.rules, consumption, strict=True) if rule.meter},
        callbacks=[*other_callbacks.callbacks_of(rehearsal.trainer), *surveyor.watching],
    )


def _consumption(rule: ActiveRule) -> float:
    last_step = rule.clock.last_step(rule.controller.progress)
    return rule.meter.size / last_step if rule.meter and last_step else 0


def _warmup(rule: ActiveRule, consumption: float) -> float:
    baseline = rule.controller.baseline
    run = baseline.plan.run
    ticks = baseline.own_warmup
    if baseline.interval == "epoch":
        return float(run.step_at(math.ceil(ticks))) if run.epoch_sizes else 0
    return ticks if baseline.interval == "step" else ticks / (consumption or math.inf)
