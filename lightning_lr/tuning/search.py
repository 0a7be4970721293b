"""Which peaks to try, which to choose, and when to doubt it. It sees only numbers.

`make bench-peak` measures these rules. docs/find-peak.md says on which workloads they were chosen.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

TRIALS = 8
OVERFITTING_CHECK = 6  # Its cost, in trials. Where it is needed, all trials are shorter.

_FIRST_STRIDE, _STRIDE, _FINEST = 4, 8, 2.1  # Ratios between peaks.
_DRIFT = 0.14  # The best peak falls about as the length to this power: arXiv 2501.18965.
_FITS_LESS = 0.05  # As a share of the training loss.
_FLAT = 0.005  # As a share of the best score.


class Result(NamedTuple):
    """The result of one trial. A lower score is better, and a trial that blew up has an infinite score."""

    score: float
    train_loss: float = 0.0
    has_learnt: bool = True


Results = dict[float, Result]
"""By peak."""


def best_of(results: Results) -> float:
    """Return the peak with the best score. Between equal scores, the lower training loss wins."""
    return min(results, key=lambda peak: (*results[peak][:2], peak))


def next_peak(results: Results, start: float) -> float | None:
    """Return the next peak to try. The search moves until the best has a worse peak on each side, then narrows."""
    if not results:
        return start
    peaks, best = sorted(results), best_of(results)
    index, stride = peaks.index(best), _FIRST_STRIDE if len(results) == 1 else _STRIDE
    if results[best].score == math.inf:
        return peaks[0] / _STRIDE
    if best == peaks[-1]:
        return best * stride
    if best == peaks[0]:
        return best / (_FIRST_STRIDE if best == start else _STRIDE)
    if not any(each.has_learnt for each in results.values()) and peaks[0] > start / _STRIDE**2:
        return peaks[0] / _STRIDE  # Far too high, all trials are alike, and the best of them is chance.
    neighbour = max(peaks[index - 1], peaks[index + 1], key=lambda peak: round(abs(math.log(peak / best)), 3))
    return math.sqrt(best * neighbour) if max(neighbour / best, best / neighbour) > _FINEST else None


def is_bracketed(results: Results) -> bool:
    return min(results) < best_of(results) < max(results)


def lowest_point(results: Results) -> float:
    """Return the lowest point of a parabola through the best trial and its two neighbours."""
    peaks, best = sorted(results), best_of(results)
    if not is_bracketed(results):
        return best
    below, above = peaks[peaks.index(best) - 1], peaks[peaks.index(best) + 1]
    down, up = math.log(best / below), math.log(above / best)
    fall, rise = (results[peak].score - results[best].score for peak in (below, above))
    if fall == math.inf or fall == rise == 0:
        return best
    shift = -down / 2 if rise == math.inf else (up * up * fall - down * down * rise) / (2 * (up * fall + down * rise))
    return best * min(max(math.exp(shift), 1 / 2), 2)


def for_whole_run(results: Results, squeeze: float, overfits: bool) -> float:
    """Return the peak for a run that is `squeeze` times as long as a trial.

    A run that overfits does best by going only as far as the best trial did, so its peak is that many times lower.
    """
    if best_of(results) == max(results) and not overfits:
        return best_of(results)
    return float(lowest_point(results) / squeeze ** (1 if overfits else _DRIFT))


def overfits(results: Results, longer_trial: Callable[[float], Result]) -> bool:
    """Say whether, with more steps, a lower peak fits the training data less well and yet scores better."""
    high, low = longer_trial(lowest_point(results)), longer_trial(lowest_point(results) / 3)
    return low.score < high.score < math.inf and low.train_loss > high.train_loss + _FITS_LESS * abs(high.train_loss)


def doubts(results: Results) -> list[str]:
    best = best_of(results)
    score, scores = results[best].score, [results[peak].score for peak in sorted(results)]
    margin = _FLAT * abs(score)
    found = []
    if not is_bracketed(results):
        side = "highest" if best == max(results) else "lowest"
        found.append(
            f"No bracket: the best trial had the {side} peak of those that the cost allowed, {best:.3g}. Search "
            "again from that rate, or raise cost."
        )
    if len(scores) > 1 and max(each for each in scores if each < math.inf) - score <= margin:
        found.append(f"Flat result: the trials' scores lie within {_FLAT:.1%}. Raise cost, or monitor another metric.")
    elif _has_second_valley(scores, margin):
        found.append("Noisy result: peaks far apart score about as well, with worse ones between them. Raise cost.")
    return found


def _has_second_valley(scores: list[float], margin: float) -> bool:
    """Say whether the scores have a second low point, which is deeper than its distance from the best."""
    index = scores.index(min(scores))
    sides = scores[index::-1], scores[index:]
    return any(
        ridge - valley > max(valley - scores[index], margin) for side in sides for ridge, valley in pairwise(side)
    )
