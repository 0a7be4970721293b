"""Trials of one length, and what their scores say. It sees only numbers."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

TIE = 0.01  # Scores that differ by less than this share do not tell two peaks apart.
TRUSTED_TRIAL = 12  # Steps.
ALL_BATCHES = 10**9

_COST_SHARES = (1 / 80, 1 / 20, 1 / 5)  # Of one trial, for each length.
_FEWEST_TRIALS = 8
_VALIDATION_SHARE = 1 / 6  # Of a trial's cost, at most.
_STREAM = 10  # Batches. A guess at a validation set that has no length.
_UNMOVED = 0.002  # As a share of the untrained model's score and loss.
_CLIFF = 10  # Times the best score.


class Limits(NamedTuple):
    """What a search may spend, and what it needs to know of the run. All figures are in steps."""

    allowed: float
    run_steps: int
    longest_trial: int
    steps_per_batch: float = 1
    val_batches: tuple[float, ...] = ()  # Of each loader.
    passes: float = 0  # Over the training data.
    validations: float = 1  # A trial as long as the run makes them all.
    needs_whole_validation: bool = False


class Result(NamedTuple):
    """The result of one trial. A lower score is better, and a trial that blew up has an infinite score."""

    score: float
    train_loss: float = 0.0
    loss_fell: bool = True


@dataclass
class Rung:
    """Trials of one length, by peak. They end with the same validation batches, so that their scores compare."""

    steps: int
    val_batches: int
    cost: float  # Of one trial.
    results: dict[float, Result] = field(default_factory=dict)
    untrained: Result | None = None  # In the first rung it has seen the same training batches too.

    @property
    def has_a_score(self) -> bool:
        return any(each.score < math.inf for each in self.results.values())

    @property
    def best(self) -> float:
        """The peak with the best score. Between equal scores, the lower training loss wins."""
        return min(self.results, key=lambda peak: (*self.results[peak][:2], peak))

    def excess(self, peak: float) -> float:
        """Return by what share a trial scored worse than the best."""
        best = self.results[self.best].score
        return (self.results[peak].score - best) / (abs(best) or 1)

    def neighbours(self) -> tuple[float | None, float | None]:
        """Return the peaks just below and just above the best."""
        best = self.best
        below = max((each for each in self.results if each < best), default=None)
        return below, min((each for each in self.results if each > best), default=None)

    def is_a_cliff(self, peak: float) -> bool:
        """Say whether a trial has blown up, even if its score is finite."""
        return self.excess(peak) > _CLIFF

    def gain(self) -> float:
        """Return by what share the best trial scored better than the untrained model, or 0 if that is not known."""
        if self.untrained is None or not self.has_a_score:
            return 0
        return (self.untrained.score - self.results[self.best].score) / (abs(self.untrained.score) or 1)

    def has_hardly_moved(self, peak: float) -> bool:
        """Say whether a trial has left the model as it was, so that no lower peak can do better."""
        if self.untrained is None:
            return False
        pairs = zip(self.results[peak][:2], self.untrained[:2], strict=True)
        return all(math.isclose(*pair, rel_tol=_UNMOVED) for pair in pairs)

    def lowest_point(self) -> float:
        """Return the lowest point of a parabola through the best trial and its two neighbours."""
        best = self.best
        below, above = self.neighbours()
        if below is None or above is None or self.excess(below) == math.inf:
            return best
        down = math.log(best / below)
        up = math.log(above / best)
        fall = self.excess(below)
        rise = self.excess(above)
        if self.is_a_cliff(above):
            return best / min(math.exp(down / 2), 2)
        shift = (up * up * fall - down * down * rise) / (2 * (up * fall + down * rise)) if fall or rise else 0
        return best * min(max(math.exp(shift), 1 / 2), 2)

    def has_second_valley(self) -> bool:
        """Say whether the scores have a second low point, which is deeper than its distance from the best."""
        excesses = [self.excess(peak) for peak in sorted(self.results)]
        index = excesses.index(0)
        sides = excesses[index::-1], excesses[index:]
        return any(ridge - valley > max(valley, TIE) for side in sides for ridge, valley in pairwise(side))


def planned_rungs(limits: Limits) -> list[Rung]:
    """Return the lengths that the cost allows, the shortest first."""
    least = min(TRUSTED_TRIAL / (1 - _VALIDATION_SHARE), limits.allowed / _FEWEST_TRIALS)
    rungs: list[Rung] = []
    for share in _COST_SHARES:
        rung = rung_of(limits, max(share * limits.allowed, least))
        if not rungs or rung.steps >= 2 * rungs[-1].steps or rungs[-1].steps < rung.steps == limits.run_steps:
            rungs.append(rung)
    return rungs


def rung_of(limits: Limits, cost: float) -> Rung:
    """Return the longest trial of that cost."""
    wanted = _VALIDATION_SHARE * cost / limits.steps_per_batch / max(len(limits.val_batches), 1)
    val_batches = int(min(max(wanted, 1), max(limits.val_batches, default=0)))
    val_cost = sum(min(each, val_batches) for each in limits.val_batches) * limits.steps_per_batch
    whole_val_cost = sum(_STREAM if each == math.inf else each for each in limits.val_batches) * limits.steps_per_batch
    if limits.needs_whole_validation:
        val_batches = ALL_BATCHES
        val_cost = whole_val_cost
    per_batch = math.ceil(limits.steps_per_batch)
    steps = min(max(int(max(cost - val_cost, 2)) // per_batch, 1) * per_batch, limits.longest_trial)
    if steps == limits.run_steps:
        whole = steps + limits.validations * whole_val_cost
        if whole <= cost or steps <= per_batch:
            return Rung(steps, val_batches, whole)
        steps -= per_batch
    return Rung(steps, val_batches, steps + val_cost)
