"""What the trials of a search have shown: whether the model learns, and one estimate of the peak with its range."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_lr.tuning.rungs import TIE, TRUSTED_TRIAL, Limits, Result, Rung

DRIFT = 0.14  # The best peak falls as the length to this power. It is our fit to the logs of arXiv:2501.18965.
LEARNT = 0.02  # The share by which a score must beat that of the untrained model.
MANY_PASSES = 20  # Over the training data. From here on a run may overfit.

_STEEP_DRIFT = 0.45  # A smaller measured drift is noise.
_OVERFIT_DRIFT = 0.5
_FITS_BETTER = 0.05  # As a share of the training loss.
_REACH = 2.0  # The factor by which the estimate may be off.
_SHORT_REACH = 4.0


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
    untrained: Result | None = None  # With the batches of the first rung.

    @property
    def scored(self) -> list[Rung]:
        return [rung for rung in self.rungs if rung.has_a_score]

    def within_bounds(self, peak: float) -> float:
        return min(max(peak, self.bounds[0]), self.bounds[1])

    def has_learnt(self, rung: Rung) -> bool:
        """Say whether the best trial of a rung has learnt. A score can be noisy, so the training loss must agree."""
        best = rung.results[rung.best]
        untrained = self.untrained
        if untrained is None:  # Even the lowest peak may have done harm, so beating that is not enough.
            return best.loss_fell and _beats(best, rung.results[min(rung.results)])
        if rung is self.rungs[0]:
            return _beats(best, untrained) or (best.score == untrained.score and _fits_better(best, untrained))
        return _scores_better(best, untrained) and (best.loss_fell or _beats(best, rung.results[min(rung.results)]))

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
        rungs = self.learnt
        measured = 0.0
        if len(rungs) > 1:
            first, last = rungs[-2:]
            measured = math.log(first.lowest_point() / last.lowest_point()) / math.log(last.steps / first.steps)
        usual = _OVERFIT_DRIFT if self.limits.passes >= MANY_PASSES else DRIFT
        return max(usual, (min(measured, 1) + usual) / 2 if measured > _STEEP_DRIFT else 0)

    def peak_for(self, steps: float) -> float:
        """Return the likely best peak of a run of that many steps."""
        rung = self.learnt[-1]
        return float(rung.lowest_point() / (steps / rung.steps) ** self.drift())

    def estimate(self) -> Estimate:
        rung = self.learnt[-1]
        peak = self.peak_for(self.limits.run_steps)
        carried = peak / rung.lowest_point()
        alike = [each * carried for each in rung.results if rung.excess(each) < TIE]
        reach = _REACH if rung.steps >= 2 * TRUSTED_TRIAL else _SHORT_REACH
        ends = min(peak / reach, *alike), max(peak * reach, *alike)
        return Estimate(*map(self.within_bounds, (peak, *ends)))


def _scores_better(result: Result, other: Result) -> bool:
    return other.score - result.score > LEARNT * abs(other.score) or other.score == math.inf > result.score


def _fits_better(result: Result, other: Result) -> bool:
    return other.train_loss - result.train_loss > _FITS_BETTER * abs(other.train_loss)


def _beats(result: Result, other: Result) -> bool:
    if other.score == math.inf:
        return result.loss_fell
    fit = other.train_loss - result.train_loss
    return _scores_better(result, other) and (fit == 0 or fit > TIE * abs(other.train_loss))
