"""`find_peak`: shares the cost out among trials, and hands the result to the next fit."""

import contextlib
import math
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from tqdm.auto import tqdm

from lightning_lr.report import text
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import plain_run
from lightning_lr.schedules.choices import Mode
from lightning_lr.schedules.lengths import BUDGET_UNITS, Length, normalize, parse
from lightning_lr.schedules.run import Span, UnknownLengthError
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.plateau import plateau_checks
from lightning_lr.tuning import search
from lightning_lr.tuning.result import PeakSearch, Trial
from lightning_lr.tuning.run_info import RunInfo, run_info
from lightning_lr.tuning.scoring import Scoring
from lightning_lr.tuning.trial import run_trial
from lightning_lr.tuning.trial_runner import TrialRunner

_VALIDATION_SHARE = 1 / 6  # Of a trial's cost, at most.
_SHORTEST_TRIAL, _TRUSTED_TRIAL = 2, 12  # Steps.
_PASSES_CHECKED, _PASSES_TOLD = 20, 30  # Over the training data.
_USUAL_COST = 0.25


def find_peak(
    trainer: Trainer,
    model: LightningModule,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: LightningDataModule | None = None,
    *,
    monitor: str | None = None,
    mode: Mode = "min",
    cost: Length = "25%",
    apply: bool = True,
) -> PeakSearch:
    """Search for the best peak rate with short trials, each of which runs the whole schedule.

    Every trial trains a copy of the model, from the same weights, batches and random state. The search multiplies all
    scheduled groups by one factor. It prints a table of the trials, and warns where the result is not to be trusted.

    Args:
        trainer: The Trainer that will do the run. It, or the model, must have a rule on the rate.
        model: The LightningModule. It is not changed.
        train_dataloaders: As for `fit`.
        val_dataloaders: As for `fit`. A trial ends with a validation, on a part of a large set.
        datamodule: As for `fit`.
        monitor: The logged metric that scores a trial. By default the plateau rule's metric with its mode, or else
            "val_loss", or else the training loss at the trial's end.
        mode: "min" or "max": the direction in which `monitor` is better.
        cost: The limit on all the work: a share of the run, steps or epochs. A validation batch counts as a training
            batch.
        apply: Whether the next `trainer.fit` uses the peak.

    Returns:
        The chosen `peak`, with the `trials`, their `cost` in steps and any `warnings`.

    Raises:
        ValueError: If there is no rule on the rate, the strategy is not supported, the model or the data cannot be
            copied, or the metric is not logged.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import Linear, ScheduleCallback, find_peak
        >>> from lightning_lr.demo import DemoModel
        >>> model, rule = DemoModel(lr=1e-3, batches=640), ScheduleCallback(Linear(warmup="5%"))
        >>> trainer = Trainer(max_epochs=1, callbacks=[rule], enable_progress_bar=False, enable_model_summary=False)
        >>> search = find_peak(trainer, model)  # doctest: +ELLIPSIS
        peak ...
        >>> trainer.fit(model)
        >>> rule.events[0]["peak"] == search.peak
        True
    """
    mode, cost = checks.choice("mode", mode, Mode), normalize("cost", cost, positive=True)
    checks.flag("apply", apply)
    if parse(cost).unit in BUDGET_UNITS:
        raise ValueError(f'cost={cost!r} is not valid: give a share of the run ("25%"), steps or epochs.')
    if monitor is not None and (not isinstance(monitor, str) or not monitor.strip()):
        raise ValueError(f'monitor={checks.brief(monitor)} is not valid: name a metric, such as "val_loss".')
    if monitor is None and mode == "max":
        raise ValueError('mode="max" is about monitor=, and none was given: name the metric, such as "val_acc".')
    with contextlib.closing(TrialRunner(trainer, model, train_dataloaders, val_dataloaders, datamodule)) as runner:
        run = run_info(runner)
        if monitor is None and run.plateau is not None:
            monitor, mode = run.plateau.monitor, run.plateau.mode
        allowed, hidden = _in_steps(cost, run), trainer.progress_bar_callback is None or not trainer.is_global_zero
        with tqdm(desc="Peak search", total=allowed, unit="step", leave=False, disable=hidden) as bar:
            result = _Trials(runner, run, Scoring(monitor, mode), allowed, bar).run_all()
    if monitor is not None:
        plateau_checks.check_mode(trainer, monitor, mode, result.warnings.append)
    if apply:
        Coordinator.of(trainer).found_peak = result.peak
    if trainer.is_global_zero:
        text.emit(str(result))
    for warning in result.warnings:
        Warner(trainer)(warning)
    return result


def _in_steps(cost: Length, run: RunInfo) -> int:
    try:
        return math.floor(Span.of(plain_run(run.steps, run.steps_per_epoch)).exact_ticks(cost))
    except UnknownLengthError:
        raise ValueError(
            f"cost={cost!r} cannot be converted to steps, since the length of this run is not known. Give it in "
            "steps, such as cost=2000."
        ) from None


class _Trials:
    """Runs the trials of one search, and keeps count of the cost that is left."""

    def __init__(self, runner: TrialRunner, run: RunInfo, scoring: Scoring, allowed: int, bar: Any) -> None:
        self._runner, self._run, self._scoring, self._allowed, self._bar = runner, run, scoring, allowed, bar
        self._run_steps = run.steps or round(allowed / _USUAL_COST)
        self._passes = run.steps / run.steps_per_epoch if run.steps and run.steps_per_epoch else 0
        self._spent: float = run.cost
        self._trials: list[Trial] = []
        self._checks_overfitting = self._passes >= _PASSES_CHECKED and bool(run.val_batches)
        held_back = search.OVERFITTING_CHECK if self._checks_overfitting else 0
        share = self._left / (search.TRIALS + held_back)
        self._held_back = held_back * share
        # The same batches end every trial, so that scores compare.
        wanted = _VALIDATION_SHARE * share / run.steps_per_batch / max(len(run.val_batches), 1)
        self._val_batches = int(min(max(wanted, 1), max(run.val_batches, default=0)))
        self._val_cost = sum(min(each, self._val_batches) for each in run.val_batches) * run.steps_per_batch
        self._steps = min(self._whole_batches(max(share - self._val_cost, _SHORTEST_TRIAL)), self._run_steps)

    @property
    def _left(self) -> float:
        return self._allowed - self._spent

    def _whole_batches(self, steps: float) -> int:
        per_batch = math.ceil(self._run.steps_per_batch)
        return max(int(steps) // per_batch, 1) * per_batch

    def _try(self, peak: float, steps: int) -> search.Result:
        self._bar.set_postfix(peak=f"{peak:.3g}")
        val_batches = self._val_batches if self._scoring.needs_validation else 0
        outcome = run_trial(self._runner, self._run, peak, steps, self._run_steps, val_batches, self._bar.update)
        self._spent += outcome.steps + outcome.val_batches * self._run.steps_per_batch
        self._trials.append(Trial(peak, outcome.steps, self._scoring.score(outcome)))
        return self._scoring.result(outcome)

    def run_all(self) -> PeakSearch:
        results: search.Results = {}
        while self._left - self._held_back >= self._steps + self._val_cost - 1e-9 and len(results) < 2 * search.TRIALS:
            if (peak := search.next_peak(results, self._run.peak)) is None:
                break
            results[peak] = self._try(peak, self._steps)
        peak, warnings = self._conclude(results)
        if results and self._steps < _TRUSTED_TRIAL:
            warnings.append(
                f"Run too short: the cost allows trials of only {self._steps} steps, which say little of the whole "
                "run. Raise cost, or compare a few full runs."
            )
        monitor, mode = self._scoring.monitor or "score", self._scoring.mode
        run, cost = self._run, math.ceil(self._spent)
        return PeakSearch(peak, run.peak, self._trials, cost, run.steps, monitor, mode, warnings, run.several_rules)

    def _conclude(self, results: search.Results) -> tuple[float, list[str]]:
        if all(each.score == math.inf for each in results.values()):
            why = "every trial blew up. Check the data and the loss" if results else "the cost allows no trial"
            return self._run.peak, [f"No result, so the peak stays as it was: {why}."]
        longer = self._whole_batches(min(self._left / 2 - self._val_cost, 4 * self._steps))
        checked = self._checks_overfitting and self._scoring.needs_validation and longer >= 1.5 * self._steps
        overfits = checked and search.overfits(results, lambda peak: self._try(peak, longer))
        peak, warnings = search.for_whole_run(results, self._run_steps / self._steps, overfits), search.doubts(results)
        if overfits:
            warnings.append(
                f"Overfitting: in longer trials a higher peak fitted the training data better and scored worse. The "
                f"run passes over its data {self._passes:.0f} times, so the peak is far below the best trial's. "
                "Fewer epochs at a higher peak may do as well."
            )
        elif self._passes > _PASSES_TOLD:
            warnings.append(
                f"The run may overfit: it passes over its data {self._passes:.0f} times, and the trials are too "
                "short to see that. If the validation loss rises during the run, use a lower peak or fewer epochs."
            )
        return float(f"{peak:.2g}"), warnings
