"""Spends the cost of a search on rungs of ever longer trials, and follows how the best peak drifts with the length.

It sees only numbers. `make bench-peak` measures these rules.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_lr.tuning import learning, search
from lightning_lr.tuning.search import Result, Results

USUAL_DRIFT = 0.14  # The best peak falls as the length to this power. It is our fit to the logs of arXiv:2501.18965.
TRUSTED_TRIAL = 12  # Steps.
MANY_PASSES = 20  # Over the training data. From here on a run may overfit.

_STEEP_DRIFT = 0.45  # A smaller measured drift is noise.
_SHORTEST_TRIAL = 2
_STREAM = 10  # Batches. A guess at a validation set that has no length.
ALL_BATCHES = 10**9
_VALIDATION_SHARE = 1 / 6  # Of a trial's cost, at most.
_NO_RATE = 1e-6  # Times the lowest peak. A trial at that rate stands for the untrained model.


class Limits(NamedTuple):
    """What a search may spend, and what it needs to know of the run. All figures are in steps."""

    allowed: float
    run_steps: int
    longest_trial: int
    steps_per_batch: float = 1
    val_batches: tuple[float, ...] = ()  # Of each loader.
    passes: float = 0
    validations: float = 1  # A trial as long as the run makes them all.
    needs_whole_validation: bool = False


@dataclass
class Rung:
    """Trials of one length. They end with the same validation batches, so that their scores compare."""

    steps: int
    val_batches: int
    cost: float  # Of one trial.
    results: Results = field(default_factory=dict)
    untrained: Result | None = None
    learnt: Results = field(default_factory=dict)  # The trials that are known to beat the untrained model.

    @property
    def has_a_score(self) -> bool:
        return any(each.score < math.inf for each in self.results.values())

    @property
    def best_has_learnt(self) -> bool:
        return bool(self.learnt) and search.best_of(self.results) in self.learnt


RunTrial = Callable[[float, Rung, bool], tuple[Result, float]]
"""Takes a peak, the rung and whether the trial is one of the search's own. Returns its result and its real cost."""


class Ladder:
    """Runs the trials of one search."""

    def __init__(self, limits: Limits, start: float, run_trial: RunTrial) -> None:
        self._limits = limits
        self._start = start
        self._run_trial = run_trial
        self._left = limits.allowed
        self.rungs: list[Rung] = []

    @property
    def _can_guess(self) -> bool:
        """Say whether a best peak has been found that is more than chance, so that longer trials can start from it."""
        return any(rung.best_has_learnt for rung in self.rungs)

    def climb(self) -> None:
        plan = _plan(self._limits)
        for number, (share, most_trials) in enumerate(plan):
            rung = self._last_rung(most_trials) if share is None else self._rung(share * self._limits.allowed)
            scored = [each for each in self.rungs if each.has_a_score]
            least = (
                min(1.5 * self.rungs[-1].steps, max(self._limits.run_steps, self.rungs[-1].steps + 1))
                if self.rungs
                else 0
            )
            if self.rungs and (rung.steps < least or not scored):
                return
            self.rungs.append(rung)
            guess = peak_for(scored, rung.steps) if self._can_guess else None
            self._fill(rung, guess, 2 * most_trials if number == len(plan) - 1 else most_trials)
            if rung.has_a_score and not self._can_guess:
                self._compare_with_no_training(rung)

    def give_up(self) -> None:
        """Make do with the trials so far."""
        if (rung := self.rungs[-1]).has_a_score:
            rung.learnt = rung.learnt or learning.plainly_learnt(rung.results)
        elif len(self.rungs) > 1:
            self.rungs.pop()

    def _last_rung(self, trials: int) -> Rung:
        """Share out what is left. If shorter trials have left doubt, the untrained model will need its part."""
        kept = self._kept_for_no_training(self._rung(self._left / trials)) if self.rungs else 0
        return self._rung((self._left - kept) / trials)

    def _rung(self, cost: float) -> Rung:
        limits = self._limits
        wanted = _VALIDATION_SHARE * cost / limits.steps_per_batch / max(len(limits.val_batches), 1)
        val_batches = int(min(max(wanted, 1), max(limits.val_batches, default=0)))
        val_cost = sum(min(each, val_batches) for each in limits.val_batches) * limits.steps_per_batch
        whole_val_cost = (
            sum(_STREAM if each == math.inf else each for each in limits.val_batches) * limits.steps_per_batch
        )
        if limits.needs_whole_validation:
            val_batches = ALL_BATCHES
            val_cost = whole_val_cost
        per_batch = math.ceil(limits.steps_per_batch)
        steps = min(max(int(max(cost - val_cost, _SHORTEST_TRIAL)) // per_batch, 1) * per_batch, limits.longest_trial)
        if steps == limits.run_steps:
            whole = steps + limits.validations * whole_val_cost
            if whole <= cost or steps <= per_batch:
                return Rung(steps, val_batches, whole)
            steps -= per_batch
        return Rung(steps, val_batches, steps + val_cost)

    def _fill(self, rung: Rung, guess: float | None, most_trials: int) -> None:
        """Run trials around a guess. Without one, walk from the best peak so far, or from the optimizer's rate."""
        earlier = [each for each in self.rungs[:-1] if each.has_a_score]
        start = search.best_of(earlier[-1].results) if earlier else self._start
        is_rough = rung is not self.rungs[0] and self.rungs[-2].steps < 2 * TRUSTED_TRIAL
        while len(rung.results) < most_trials or self._is_still_walking(rung):
            if not self._can_pay(rung.cost + self._kept_for_no_training(rung)):
                return
            peak = (
                search.next_peak(rung.results, start)
                if guess is None
                else search.next_peak_near(rung.results, guess, is_rough)
            )
            if peak is None:
                return
            peak = peak if peak == self._start else float(f"{peak:.3g}")
            rung.results[peak], cost = self._run_trial(peak, rung, True)
            self._left -= cost

    def _is_still_walking(self, rung: Rung) -> bool:
        """Say whether the first rung has yet to pass the best peak. Its trials are the cheapest way to get there."""
        is_first = rung is self.rungs[0]
        return is_first and len(rung.results) < 10 and not (rung.has_a_score and search.is_bracketed(rung.results))

    def _kept_for_no_training(self, rung: Rung) -> float:
        """Return the cost to keep back for scoring the untrained model, until a trial has plainly learnt."""
        return 0 if self._can_guess or learning.plainly_learnt(rung.results) else self._one_batch_of(rung).cost

    def _one_batch_of(self, rung: Rung) -> Rung:
        steps = math.ceil(self._limits.steps_per_batch)
        return Rung(steps, rung.val_batches, rung.cost - rung.steps + steps)

    def _compare_with_no_training(self, rung: Rung) -> None:
        """Find the trials that learnt. Only in the first rung can the untrained model afford a whole trial."""
        rung.learnt = learning.plainly_learnt(rung.results)
        is_whole = rung is self.rungs[0] and self._can_pay(rung.cost)
        trial = rung if is_whole else self._one_batch_of(rung)
        if not rung.best_has_learnt and self._can_pay(trial.cost):
            rung.untrained, cost = self._run_trial(min(rung.results) * _NO_RATE, trial, False)
            self._left -= cost
            rung.learnt = learning.better_than(rung.untrained, rung.results, saw_the_same_batches=is_whole)

    def _can_pay(self, cost: float) -> bool:
        return self._left >= cost - 1e-9


def _plan(limits: Limits) -> list[tuple[float | None, int]]:
    """Return each rung's share of the cost for one trial, and its number of trials. The last shares out the rest."""
    allowed = limits.allowed
    if allowed >= 80 * TRUSTED_TRIAL and (allowed > limits.run_steps / 2 or allowed >= 3000):
        return [(1 / 80, 7), (1 / 16, 4), (None, 3)]
    if allowed >= 32 * TRUSTED_TRIAL / 2:
        return [(1 / 32, 7), (None, 4)]
    return [(None, 8)]


def measured_drift(rungs: list[Rung]) -> float:
    """Return the power of the length by which the best peak has fallen from rung to rung."""
    if len(rungs) < 2:
        return 0.0
    lengths = [math.log(rung.steps) for rung in rungs]
    return -statistics.linear_regression(lengths, [math.log(search.lowest_point(r.results)) for r in rungs]).slope


def peak_for(rungs: list[Rung], steps: float, least_drift: float = USUAL_DRIFT) -> float:
    """Return the likely best peak of a run of that many steps."""
    measured = measured_drift(rungs)
    steep = min(measured, 1) if measured > _STEEP_DRIFT else 0
    drift = max(steep if len(rungs) > 2 else (steep + USUAL_DRIFT) / 2, least_drift)  # Two rungs are weak evidence.
    return float(search.lowest_point(rungs[-1].results) / (steps / rungs[-1].steps) ** drift)
