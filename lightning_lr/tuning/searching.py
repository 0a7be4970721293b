"""Runs one peak search, and tells the user what it costs and what it found."""

import math
import time
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping
from tqdm.auto import tqdm

from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.control.saved_search import Trial
from lightning_lr.report import text
from lightning_lr.report.peak_search import PeakSearch
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.rehearsal.original import Original
from lightning_lr.trainer.rehearsal.rehearsal import Rehearsal
from lightning_lr.trainer.reporter import say, warn
from lightning_lr.tuning import cost, verdict
from lightning_lr.tuning.ladder import Ladder, Limits, Rung
from lightning_lr.tuning.run_info import RunInfo, run_info
from lightning_lr.tuning.scoring import Scoring
from lightning_lr.tuning.search import Result
from lightning_lr.tuning.trial import Outcome, Squeezer

_SAME_LOSS = 1e-3  # A device may add in another order each time.


class _NotIndependent(Exception):
    """Says why the trials cannot be compared."""


def search_peak(rehearsal: Rehearsal, options: AutoPeak, *, apply: bool) -> PeakSearch:
    """Search, print the table, and with `apply` hand the result to the fit of the rehearsal's Trainer."""
    trainer = rehearsal.trainer
    original = Original(rehearsal.model)
    run = run_info(rehearsal)
    search = _Search(rehearsal, original, run, options)
    share = f", or {search.planned / run.steps:.0%} of the run" if run.steps else ""
    say(f"Searching for the peak rate, from {run.peak:.3g}. This takes up to {search.planned:,} steps{share}.")
    hidden = trainer.progress_bar_callback is None or not trainer.is_global_zero
    with tqdm(desc="Peak search", total=search.planned, unit="step", leave=False, disable=hidden) as bar:
        result = search.run(bar, apply)
    if apply:
        Coordinator.of(trainer).choice = PeakChoice.of_search(result, rehearsal.model)
    if trainer.is_global_zero:
        text.emit(result._summary())
    for warning in result.warnings:
        warn(trainer, warning)
    return result


class _Search:
    """Runs the trials that the ladder asks for, checks that they are independent, and keeps their record."""

    def __init__(self, rehearsal: Rehearsal, original: Original, run: RunInfo, options: AutoPeak) -> None:
        self._rehearsal = rehearsal
        self._original = original
        self._run = run
        self._warnings: list[str] = []
        stops_early = any(other_callbacks.is_a(each, EarlyStopping) for each in run.callbacks)
        self._limits: Limits = cost.limits_for(options.cost, run, stops_early)
        self.planned = math.floor(self._limits.allowed + run.cost)
        if stops_early and run.steps and cost.depends_on_the_length(options.cost):
            self._warn_now(
                f"EarlyStopping may end the run long before its limit of {run.steps:,} steps. The search will cost up "
                f"to {self.planned:,} steps, which may be more than the run. To choose, give cost= in steps."
            )
        self._scoring = Scoring(options.monitor, options.mode, run.plateau, run.callbacks, self._warn_now)
        self._trials: list[Trial] = []
        self._spent: float = run.cost
        self._first_loss: float | None = None
        self._bar: Any = None

    def _warn_now(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.append(message)
        warn(self._rehearsal.trainer, message)

    def run(self, bar: Any, apply: bool) -> PeakSearch:
        run = self._run
        self._bar = bar
        ladder = Ladder(self._limits, run.peak, self._try)
        try:
            ladder.climb()
            found = verdict.conclude(ladder.rungs, self._limits, run.peak)
        except _NotIndependent as reason:
            found = verdict.without_a_result(run.peak, str(reason))
        return PeakSearch(
            peak=found.peak or run.peak,
            start=run.peak,
            trials=self._trials,
            cost=math.ceil(self._spent),
            run_steps=run.steps,
            monitor=self._scoring.monitor or "score",
            mode=self._scoring.mode,
            warnings=[*self._warnings, *found.warnings],
            _several_rules=run.several_rules,
            verdict=found.verdict,
            good_range=found.good_range,
            applied=apply and found.peak is not None,
        )

    def _try(self, peak: float, rung: Rung, is_listed: bool) -> tuple[Result, float]:
        self._bar.set_postfix(peak=f"{peak:.3g}")
        val_batches = rung.val_batches if self._scoring.needs_validation else 0
        began = time.monotonic()
        trial = Squeezer(self._original, self._run, rung.steps, self._limits.run_steps, self._bar.update)
        self._rehearsal.trial(trial, peak, val_batches)
        outcome = trial.outcome
        spent = outcome.steps + outcome.val_batches * self._run.steps_per_batch
        self._spent += spent
        if not self._trials:
            self._tell_the_time(outcome.seconds_per_step or (time.monotonic() - began) / max(spent, 1))
        self._check_independence(outcome)
        if is_listed:
            self._trials.append(Trial(peak, outcome.steps, self._scoring.score(outcome)))
        return self._scoring.result(outcome), spent

    def _tell_the_time(self, seconds_per_step: float) -> None:
        self._bar.clear()
        say(f"At this speed the search takes up to about {tqdm.format_interval(self.planned * seconds_per_step + 1)}.")

    def _check_independence(self, outcome: Outcome) -> None:
        if outcome.changed_the_original:
            raise _NotIndependent(
                "a trial changed your own model, and not only its copy. Something in the model reaches the original "
                "through a global variable, or a weak reference within another object. Use `self` there"
            )
        loss = outcome.first_loss
        first = self._first_loss
        if loss is None or not math.isfinite(loss):
            return
        self._first_loss = loss if first is None else first
        if first is not None and not math.isclose(loss, first, rel_tol=_SAME_LOSS, abs_tol=1e-9):
            raise _NotIndependent(
                f"the trials did not start alike. Their first losses were {first:.6g} and {loss:.6g}, so the model or "
                "the data keeps state outside itself, or draws random numbers without a seed. Keep such state in the "
                "module, and draw from the global generators"
            )
