"""Finds the length, the warmup and the validation of the run that a search is for."""

import contextlib
import math
import time
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from lightning_lr.control import describe
from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.control.plateau import Plateau
from lightning_lr.optim import kinds
from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.trainer.adapters import other_callbacks, ranks
from lightning_lr.trainer.adapters.other_callbacks import validates
from lightning_lr.trainer.binding.peaks import PeakChoice, key_of
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.fit.run_length import likely_steps
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.rehearsal.rehearsal import NoStepError, Rehearsal
from lightning_lr.trainer.rehearsal.stand_ins import Done, Driver
from lightning_lr.trainer.rule import searched_among

_UNKNOWN_LENGTH = 4000  # Steps, of a run that stops early and reads a stream.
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
    validations: float  # In the whole run.
    seconds_per_step: float | None  # It is measured only under `max_time`.
    likely_steps: int | None = None  # Set if `EarlyStopping` is likely to end the run before its limit.
    # By key: the name and the peak of its highest group.
    parts: dict[str, tuple[str, float]] = field(default_factory=dict)
    options: AutoPeak | None = None  # Those of the rules.


class NoSearchNeeded(ValueError):
    """Says why the optimizer's rate stays."""


def start_rules(trainer: Trainer) -> Fit:
    """Start the rules of a trial."""
    specs = specs_in(trainer)
    if not any(spec.rule.sets_rate for _, spec in specs):
        replacing = ", replace_scheduler=True" if trainer.lr_scheduler_configs else ""
        raise ValueError(
            "find_peak searches the peak of a rule on the rate, and there is none. Add one, such as "
            f'ScheduleCallback(Linear(warmup="5%"){replacing}) or --schedule=Linear.'
        )
    return Coordinator.of(trainer).current_fit(specs[0][0])


class _Surveyor(Driver):
    def __init__(self, original: LightningModule, is_timed: bool) -> None:
        self._original = original
        self._is_timed = is_timed
        self.fit: Fit | None = None
        self.val_batches: list[float] = []
        self._steps_seen: dict[float, float] = {}  # The time at which each began.
        self.seconds_per_step: float | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if set(self._original.parameters()) & set(parameters_of(*trainer.optimizers)):
            raise ValueError(
                "Each trial trains a copy of the model, but the copy's configure_optimizers gave the original's "
                "parameters. Build the optimizer there, from self.parameters()."
            )
        each_ranks = ranks.gather(trainer, list(trainer.num_val_batches) if validates(trainer) else [])
        self.val_batches = [max(counts) for counts in zip_longest(*each_ranks, fillvalue=0)]
        trainer.limit_val_batches = 0
        self.fit = start_rules(trainer)
        self.fit.check_plans()
        if not self._is_timed and not any(rule.meter for rule in self.fit.rules):
            raise Done

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        assert self.fit is not None
        self._steps_seen.setdefault(self.fit.tracker.position.progress.step, time.monotonic())
        if len(self._steps_seen) > _UPDATES_TO_MEASURE:
            _, (first, began), *_, (last, ended) = self._steps_seen.items()
            self.seconds_per_step = trainer.strategy.broadcast((ended - began) / (last - first))
            raise Done


def run_info(rehearsal: Rehearsal) -> RunInfo:
    surveyor = _Surveyor(rehearsal.model, other_callbacks.max_time(rehearsal.trainer) is not None)
    with contextlib.suppress(Done):
        rehearsal.trial(surveyor, PeakChoice())
    if (fit := surveyor.fit) is None:
        raise NoStepError
    trained = int(fit.tracker.position.progress.step)
    consumption = list(map(_consumption, fit.rules))
    searched = searched_among([rule.rule for rule in fit.rules])
    on_rate = [(rule, each) for rule, each, wanted in zip(fit.rules, consumption, searched, strict=True) if wanted]
    _check_that_a_search_can_help(
        [slot.group for rule, _ in on_rate for slot in rule.engine.binding.slots], rehearsal.model
    )
    peak = max((peak for rule, _ in on_rate for peak in rule.controller.baseline.peaks), default=0)
    if not peak or all(describe.ignores_peaks(rule.controller) for rule, _ in on_rate):
        raise ValueError(
            "The peak search multiplies the optimizer's rate, which has no effect here: it is 0, or the schedule has "
            "absolute rates. Give the optimizer a rate to start from, and a schedule such as Linear."
        )
    lengths = [steps for rule, _ in on_rate if (steps := rule.expected_steps()) is not None]
    (first, per_step) = on_rate[0]
    steps = min(lengths, default=None)
    stoppers = [each for each in rehearsal.cast.all_callbacks if other_callbacks.is_a(each, EarlyStopping)]
    length = fit.run_length
    plan = first.controller.plan.run
    likely = likely_steps(rehearsal.trainer, stoppers, length.experience.batches, length.steps_per_batch, plan)
    likely = likely or (_UNKNOWN_LENGTH if stoppers else None)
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
        callbacks=rehearsal.cast.all_callbacks,
        validations=_validations(rehearsal.trainer, fit, steps),
        parts=_parts_of([rule for rule, _ in on_rate]),
        options=next((rule.rule.auto_peak for rule, _ in on_rate if rule.rule.auto_peak), None),
        seconds_per_step=surveyor.seconds_per_step,
        likely_steps=likely if likely and likely < (steps or math.inf) else None,
    )


def _validations(real: Trainer, fit: Fit, steps: int | None) -> float:
    batches = (steps or 0) / fit.run_length.steps_per_batch
    interval = real.val_check_interval
    between = (
        interval if isinstance(interval, int) else (fit.run_length.experience.batches or math.inf) * (interval or 1)
    )
    return math.ceil(batches / max(between, 1) / (real.check_val_every_n_epoch or 1)) or 1


def _check_that_a_search_can_help(groups: list[dict[str, Any]], model: LightningModule) -> None:
    if any(map(kinds.finds_its_own_rate, groups)):
        raise NoSearchNeeded("This optimizer finds its own rate, so no search is needed, and its lr stays as it is.")
    if kinds.is_a_placeholder(groups, model):
        raise NoSearchNeeded("The optimizer holds only a placeholder, as in Pyro's models, so there is no search.")


def _parts_of(rules: list[ActiveRule]) -> dict[str, tuple[str, float]]:
    groups = [
        (key_of(rule.claim, slot), group)
        for rule in rules
        for slot, group in zip(rule.engine.binding.slots, rule.controller.groups, strict=True)
    ]
    return {key: (group.name, group.peak) for key, group in sorted(groups, key=lambda pair: pair[1].peak) if group.peak}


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
