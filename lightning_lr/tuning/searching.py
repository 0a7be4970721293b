"""Runs one peak search, and tells the user what it costs and what it found."""

import dataclasses
import math
from typing import NamedTuple

from tqdm.auto import tqdm

from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.report import text
from lightning_lr.report.peak_search import PeakSearch
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.rehearsal.rehearsal import Rehearsal
from lightning_lr.trainer.reporter import say, warn
from lightning_lr.tuning import cost, ratios, verdict
from lightning_lr.tuning.evidence import Evidence
from lightning_lr.tuning.interruptions import Interruptions
from lightning_lr.tuning.ladder import Ladder
from lightning_lr.tuning.run_info import run_info
from lightning_lr.tuning.rungs import Limits
from lightning_lr.tuning.scoring import Scoring
from lightning_lr.tuning.trials import NeedsWholeValidation, NoComparison, OutOfTime, Trials


class Searched(NamedTuple):
    search: PeakSearch
    choice: PeakChoice
    wreck: str | None  # Set if every trial blew up beyond doubt.


def search_peak(rehearsal: Rehearsal, options: AutoPeak, *, apply: bool) -> Searched:
    """Search, and print the table."""
    trainer = rehearsal.trainer
    interruptions = Interruptions(trainer)
    with rehearsal, interruptions.watching():
        searched = _Search(rehearsal, options, interruptions).run(apply)
    if trainer.is_global_zero:
        text.emit(searched.search._summary())
    for warning in searched.search.warnings:
        warn(trainer, warning)
    return searched


def _with_defaults_from(rules: AutoPeak, given: AutoPeak) -> AutoPeak:
    """Let the rule's own options fill those in that `find_peak` was not given."""
    own = dict(rules._arguments)
    if given.monitor is not None:
        own.pop("mode", None)
    return AutoPeak(**own | given._arguments)


class _Search:
    def __init__(self, rehearsal: Rehearsal, options: AutoPeak, interruptions: Interruptions) -> None:
        self._rehearsal = rehearsal
        self._run = run = run_info(rehearsal)
        options = _with_defaults_from(run.options or AutoPeak(), options)
        self._bounds = options.low or 0, options.high or math.inf
        self._factors: dict[str, float] = {}
        self._warnings: list[str] = []
        self._limits: Limits = cost.limits_for(options.cost, run, interruptions.seconds_allowed)
        self._planned = math.floor(self._limits.allowed + run.cost)
        self._scoring = Scoring(options.monitor, options.mode, run.plateau, run.callbacks, self._warn_now)
        self._interruptions = interruptions

    def _warn_now(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.append(message)
        warn(self._rehearsal.trainer, message)

    def run(self, apply: bool) -> Searched:
        run = self._run
        trainer = self._rehearsal.trainer
        share = f", or {self._planned / run.steps:.0%} of the run" if run.steps and not run.likely_steps else ""
        say(f"Searching for the peak rate, from {run.peak:.3g}. This takes up to {self._planned:,} steps{share}.")
        if left_out := self._rehearsal.cast.left_out_in_doubt():
            names = ", ".join(dict.fromkeys(type(each).__name__ for each in left_out))
            say(f"The trials leave out {names}. If one of those changes training, give it `in_trials = True`.")
        hidden = trainer.progress_bar_callback is None or not trainer.is_global_zero
        with tqdm(desc="Peak search", total=self._planned, unit="step", leave=False, disable=hidden) as bar:
            trials = Trials(self._rehearsal, run, self._limits, self._scoring, self._interruptions, bar)
            found = self._conclude(trials, self._limits)
        shared = found.peak or run.peak
        peaks = self._peaks_of_parts(shared)
        peak = max(peaks.values(), default=shared)
        lowest, highest = (each * peak / shared for each in found.good_range) if peaks else found.good_range
        search = PeakSearch(
            peak=peak,
            peaks=peaks,
            start=run.peak,
            trials=trials.listed,
            cost=math.ceil(trials.spent),
            run_steps=None if run.likely_steps else run.steps,
            monitor=self._scoring.monitor or "score",
            mode=self._scoring.mode,
            warnings=[*self._warnings, *found.warnings],
            _several_rules=run.several_rules,
            verdict=found.verdict,
            good_range=(lowest, min(highest, max(self._bounds[1], peak))),
            applied=apply and (found.peak is not None or bool(peaks)),
        )
        choice = PeakChoice.of_search(search, self._rehearsal.model, trials.first_step)
        if search.applied:
            choice = dataclasses.replace(choice, peak=shared, factors=self._factors)
        return Searched(search, choice, trials.wreck)

    def _peaks_of_parts(self, shared: float) -> dict[str, float]:
        """Return each part's peak, if they no longer keep their ratios. No factor takes one across a bound."""
        low, high = self._bounds
        peaks = {}
        for key, (name, launched) in self._run.parts.items() if self._factors else ():
            own = launched * shared / self._run.peak
            rounded = float(f"{own * self._factors.get(key, 1):.3g}")
            peaks[name] = min(max(rounded, min(low, own)), high)
            self._factors[key] = peaks[name] / own
        return peaks

    def _conclude(self, trials: Trials, limits: Limits) -> verdict.Conclusion:
        parts = list(self._run.parts)
        has_ratios = ratios.can_be_afforded(limits, len(parts))
        allowed = limits.allowed * (1 - ratios.SHARE * has_ratios)
        evidence = Evidence(limits._replace(allowed=allowed), self._run.peak, self._bounds)
        try:
            Ladder(evidence, trials.run).climb()
            if has_ratios and evidence.learnt:
                shared = verdict.conclude(evidence).peak or self._run.peak
                left = min(self._planned - trials.spent, ratios.SHARE * limits.allowed)
                self._factors = ratios.search(evidence, shared, parts, left, trials.run_with_factors)
        except NeedsWholeValidation:
            allowed = self._planned - trials.spent
            return self._conclude(trials, limits._replace(allowed=allowed, needs_whole_validation=True))
        except NoComparison as reason:
            return verdict.without_a_result(evidence, str(reason))
        except OutOfTime:
            evidence.rungs = [rung for rung in evidence.rungs if rung.results]
        if (failure := trials.failure) is not None:
            return verdict.without_a_result(evidence, failure)
        return verdict.conclude(evidence)
