"""Decides which trials did better than the untrained model. It sees only numbers.

A score can be noisy, so a better one counts only if the training loss agrees.
"""

import math

from lightning_lr.tuning.search import Result, Results

BETTER_SCORE = 0.02  # The share by which a score must beat that of the untrained model.
_BETTER_FIT = 0.01  # The same for the training loss.


def plainly_learnt(results: Results) -> Results:
    """Return the trials that need no comparison with the untrained model.

    Such a trial beats the one with the lowest peak, and its own training loss fell. Both are needed, because even the
    lowest peak may have done harm.
    """
    return {peak: each for peak, each in results.items() if each.has_learnt and _beats(each, results[min(results)])}


def better_than(untrained: Result, results: Results, saw_the_same_batches: bool) -> Results:
    """Return the trials that beat the untrained model. Two training losses compare only on the same batches."""
    if saw_the_same_batches or untrained.score == math.inf:
        return {peak: each for peak, each in results.items() if _beats(each, untrained)}
    lowest = results[min(results)]
    return {
        peak: each
        for peak, each in results.items()
        if scores_better(each, untrained) and (each.has_learnt or _beats(each, lowest))
    }


def scores_better(result: Result, other: Result) -> bool:
    return other.score - result.score > BETTER_SCORE * abs(other.score)


def _beats(result: Result, other: Result) -> bool:
    if other.score == math.inf:
        return result.has_learnt
    fit = other.train_loss - result.train_loss
    return scores_better(result, other) and (fit == 0 or fit > _BETTER_FIT * abs(other.train_loss))
