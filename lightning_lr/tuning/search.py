"""Chooses which peaks to try among trials of one length, and finds the best between them. It sees only numbers."""

import math
from itertools import pairwise
from typing import NamedTuple

FLAT = 0.005  # Scores are alike if they differ by less than this share.
AS_GOOD = 0.02  # A peak is as good as the best if its score is within this share.
NARROWEST, WIDEST = 2.0, 2.75  # The factor by which the good range reaches to each side.

_FIRST_STRIDE, _STRIDE, _FINEST = 4, 8, 2.1  # Ratios between peaks, in the first walk.
_NEAR, _FURTHER = 2, 3  # And around a peak that shorter trials have found.
_CLIFF = 10  # Times the best score.
_TIE = 1e-4  # As a share of the score.
_TIES_TO_STOP = 3


class Result(NamedTuple):
    """The result of one trial. A lower score is better, and a trial that blew up has an infinite score."""

    score: float
    train_loss: float = 0.0
    has_learnt: bool = True  # Its training loss fell.


Results = dict[float, Result]
"""By peak."""


def best_of(results: Results) -> float:
    """Return the peak with the best score. Between equal scores, the lower training loss wins."""
    return min(results, key=lambda peak: (*results[peak][:2], peak))


def alike(results: Results, share: float = FLAT) -> list[float]:
    """Return the peaks whose score is as good as the best, in rising order."""
    score = results[best_of(results)].score
    return sorted(peak for peak, each in results.items() if each.score - score <= share * abs(score))


def next_peak(results: Results, start: float) -> float | None:
    """Return the next peak of the first walk. It moves until the best has a worse peak on each side, then narrows."""
    if not results:
        return start
    peaks = sorted(results)
    best = best_of(results)
    stride = _FIRST_STRIDE if len(results) == 1 else _STRIDE
    if results[best].score == math.inf:
        return peaks[0] / _STRIDE
    if sum(results[peak].has_learnt for peak in alike(results, _TIE)) >= _TIES_TO_STOP:
        return None  # The score cannot tell these apart, so it gives no reason to go further.
    if best == peaks[-1]:
        return best * stride
    if best == peaks[0]:
        return best / (_FIRST_STRIDE if best == start else _STRIDE)
    if not any(each.has_learnt for each in results.values()) and peaks[0] > start / _STRIDE**2:
        return peaks[0] / _STRIDE  # Far too high, all trials are alike, and the best of them is chance.
    return _in_the_wider_gap(results)


def _in_the_wider_gap(results: Results) -> float | None:
    best = best_of(results)
    neighbour = max(neighbours(results), key=lambda peak: round(abs(math.log(peak / best)), 1))
    return math.sqrt(best * neighbour) if max(neighbour / best, best / neighbour) > _FINEST else None


def next_peak_near(results: Results, guess: float, is_rough: bool) -> float | None:
    """Return the next peak around a guess, until the best has a worse peak on each side. Lower ones come first."""
    if not results:
        return guess
    peaks = sorted(results)
    best = best_of(results)
    if results[best].score == math.inf:
        return peaks[0] / _FIRST_STRIDE
    if len(alike(results, _TIE)) >= _TIES_TO_STOP:
        return None
    if is_bracketed(results):
        return _in_the_wider_gap(results)
    stride = _NEAR if best == next(iter(results)) and not is_rough else _FURTHER
    return best / stride if best == peaks[0] else best * stride


def is_bracketed(results: Results) -> bool:
    return min(results) < best_of(results) < max(results)


def neighbours(results: Results) -> tuple[float, float]:
    """Return the peaks just below and above the best, which must be bracketed."""
    peaks = sorted(results)
    index = peaks.index(best_of(results))
    return peaks[index - 1], peaks[index + 1]


def is_a_cliff(score: float, best: float) -> bool:
    """Say whether a trial is so much worse than the best that it has blown up, even if its score is finite."""
    return score - best > _CLIFF * abs(best)


def lowest_point(results: Results) -> float:
    """Return the lowest point of a parabola through the best trial and its two neighbours."""
    best = best_of(results)
    if not is_bracketed(results):
        return best
    below, above = neighbours(results)
    down = math.log(best / below)
    up = math.log(above / best)
    fall, rise = (results[peak].score - results[best].score for peak in (below, above))
    if fall == math.inf or fall == rise == 0:
        return best
    shift = (
        -down / 2
        if is_a_cliff(results[above].score, results[best].score)
        else (up * up * fall - down * down * rise) / (2 * (up * fall + down * rise))
    )
    return best * min(max(math.exp(shift), 1 / 2), 2)


def has_second_valley(results: Results) -> bool:
    """Say whether the scores have a second low point, which is deeper than its distance from the best."""
    scores = [results[peak].score for peak in sorted(results)]
    index = scores.index(min(scores))
    sides = (scores[index::-1], scores[index:])
    margin = FLAT * abs(scores[index])
    return any(
        ridge - valley > max(valley - scores[index], margin) for side in sides for ridge, valley in pairwise(side)
    )
