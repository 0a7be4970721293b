"""What the trials of a search have shown: whether the model learns, and one estimate of the peak with its range."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from lightning_lr.tuning.rungs import TIE, TRUSTED_TRIAL, Limits, Result, Rung

DRIFT = 0.14  # The best peak falls as the length to this power. It is our fit to the logs of arXiv:2501.18965.
LEARNT = 0.02  # The share by which a score must beat that of the untrained model.
MANY_PASSES = 20  # Over the training data. From here on a run may overfit.

_OVERFIT_DRIFT = 0.7
_EARLY_PHASE = 100  # Steps. The best peak of a shorter trial is as often below the run's as above it.
_STEADY = 3  # Trials.
_FITS_BETTER = 0.05  # As a share of the training loss.
_REACH = 1.7  # The factor by which the estimate may be off, from trials of a fifth of the run.
_REACH_GROWTH = 0.25  # It grows as the ratio of the lengths to this power.
_EARLY_REACH = 1.25


class Estimate(NamedTuple):
    """The likely best peak of the run, and the peaks that the trials cannot tell from it."""

    peak: float
    low: float
    high: float


@dataclass
class Evidence:
    limits: Limits
    start: float  # The user's own peak.
    bounds: tuple[float, float] = (0, math.inf)
    rungs: list[Rung] = field(default_factory=list)

    @property
    def scored(self) -> list[Rung]:
        return [rung for rung in self.rungs if rung.has_a_score]

    def within_bounds(self, peak: float) -> float:
        return min(max(peak, self.bounds[0]), self.bounds[1])

    def has_learnt(self, rung: Rung) -> bool:
        """Say whether one of the best trials has learnt. A score can be noisy, so the training loss must agree."""
        best = [each for peak, each in rung.results.items() if rung.excess(peak) <= LEARNT]
        lowest = rung.results[min(rung.results)]
        untrained = rung.untrained
        if untrained is None:  # Even the lowest peak may have done harm, so beating that is not enough.
            return any(each.loss_fell and _beats(each, lowest) for each in best)
        if rung is self.rungs[0]:
            is_blind = all(each.score == untrained.score for each in best)  # As an accuracy that is perfect may be.
            is_better = any(_beats(each, untrained) or (is_blind and _fits_better(each, untrained)) for each in best)
            return is_better or (_improves_steadily(rung) and rung.gain() > LEARNT)
        better = [each for each in best if _scores_better(each, untrained)]
        return any(each.loss_fell or _beats(each, lowest) or _improves_steadily(self.rungs[0]) for each in better)

    @property
    def learnt(self) -> list[Rung]:
        """The rungs from the first one in which the model has learnt."""
        scored = self.scored
        return next((scored[index:] for index, rung in enumerate(scored) if self.has_learnt(rung)), [])

    @property
    def overfits(self) -> bool:
        """Whether a higher peak than the best fits the training data better, and yet scores worse."""
        rung = self.learnt[-1]
        higher = [each for peak, each in rung.results.items() if peak > rung.best and 0 < rung.excess(peak) < math.inf]
        return self.limits.passes >= MANY_PASSES and any(_fits_better(each, rung.results[rung.best]) for each in higher)

    def drift(self) -> float:
        """Return the power of the length by which the best peak falls."""
        *shorter, longest = self.learnt
        if self.limits.passes >= MANY_PASSES:
            return _OVERFIT_DRIFT
        is_past_the_start = longest is self.rungs[0] and longest.steps >= _EARLY_PHASE
        return DRIFT if shorter or is_past_the_start else 0

    def peak_for(self, steps: float) -> float:
        """Return the likely best peak of a run of that many steps."""
        rung = self.learnt[-1]
        return float(rung.lowest_point() / (steps / rung.steps) ** self.drift())

    def cliff(self) -> float | None:
        """Return the next peak above the best, if its longest trial blew up."""
        best = self.learnt[-1].best
        higher = {peak: rung.is_a_cliff(peak) for rung in self.learnt for peak in rung.results if peak > best}
        return min(higher) if higher and higher[min(higher)] else None

    def below_the_cliff(self, peak: float) -> float:
        return min(peak, max((self.cliff() or math.inf) / _EARLY_REACH, self.learnt[-1].best))

    def estimate(self) -> Estimate:
        rung = self.learnt[-1]
        peak = self.peak_for(self.limits.run_steps)
        carried = peak / rung.lowest_point()
        alike = [each * carried for each in rung.results if rung.excess(each) < TIE]
        if rung.steps < _EARLY_PHASE and self.limits.passes < MANY_PASSES:
            # Such trials are no reason to lower a peak that won at another length.
            alike += [each.best for each in self.learnt[:-1] if peak < each.best == self.start]
        reach = _REACH * max(self.limits.run_steps / rung.steps / 5, 1) ** _REACH_GROWTH
        reach *= _EARLY_REACH ** ((rung.steps < _EARLY_PHASE) + 2 * (rung.steps < 2 * TRUSTED_TRIAL))
        high = self.below_the_cliff(max(peak * reach, *alike))
        return Estimate(*map(self.within_bounds, (peak, min(peak / reach, *alike), high)))


def _scores_better(result: Result, other: Result) -> bool:
    return other.score - result.score > LEARNT * abs(other.score) or other.score == math.inf > result.score


def _fits_better(result: Result, other: Result) -> bool:
    return other.train_loss - result.train_loss > _FITS_BETTER * abs(other.train_loss)


def _beats(result: Result, other: Result) -> bool:
    if other.score == math.inf:
        return result.loss_fell
    fit = other.train_loss - result.train_loss
    return _scores_better(result, other) and (fit == 0 or fit > TIE * abs(other.train_loss))


def _improves_steadily(rung: Rung) -> bool:
    """Say whether each step from the untrained model up to the best peak scores better, which chance seldom does."""
    if rung.untrained is None or not rung.has_a_score:
        return False
    way_up = [rung.untrained, *(each for peak, each in sorted(rung.results.items()) if peak <= rung.best)]
    return len(way_up) > _STEADY and all(higher.score < lower.score for lower, higher in pairwise(way_up))
