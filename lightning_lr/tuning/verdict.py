"""Turns the trials of a search into a peak, and says how far to trust it. It sees only numbers."""

import dataclasses
import math
from typing import NamedTuple

from lightning_lr.control.saved_search import Verdict
from lightning_lr.tuning import ladder, learning, search
from lightning_lr.tuning.doubts import PASSES_TOLD, doubts_about, unseen_overfitting
from lightning_lr.tuning.ladder import Limits, Rung
from lightning_lr.tuning.search import Results

_FITS_LESS = 0.05  # As a share of the training loss.
_CAUTIOUS_DRIFT = 0.3
_NEAR_ENOUGH = 3.5  # A ratio between peaks.


class Conclusion(NamedTuple):
    verdict: Verdict
    peak: float | None  # None if the user's rate should stay.
    good_range: tuple[float, float]
    warnings: list[str]


def without_a_result(start: float, why: str, verdict: Verdict = "unstable") -> Conclusion:
    return Conclusion(verdict, None, (start, start), [f"No result, so the peak stays as it was: {why}."])


def conclude(all_rungs: list[Rung], limits: Limits, start: float) -> Conclusion:
    rungs = [rung for rung in all_rungs if rung.has_a_score]
    if not rungs:
        ran = any(rung.results for rung in all_rungs)
        why = "every trial blew up. Check the data and the loss" if ran else "the cost allows no trial"
        return without_a_result(start, why)
    has_learnt = any(rung.learnt for rung in rungs)
    if _is_flat(rungs) and (has_learnt or _learns_unseen(rungs[0])):
        return _flat(rungs, start)
    if not has_learnt:
        return _no_learning(rungs[-1], start)
    if not any(rung.best_has_learnt for rung in rungs):
        return _from_those_that_learnt(all_rungs, limits)
    results = rungs[-1].results
    overfits = limits.passes >= ladder.MANY_PASSES and _overfits(rungs[-1].results)
    results = _with_ceiling(results, rungs[-2].results) if len(rungs) > 1 else results
    doubts = doubts_about(all_rungs, rungs[-1].steps, results, limits, overfits)
    drift = 1 if overfits else _least_drift(rungs[-1].steps, limits)
    peak = ladder.peak_for(rungs, limits.run_steps, drift)
    tried = [p for rung in all_rungs for p in rung.results]
    if (best := search.best_of(results)) in (min(tried), max(tried)):
        return _edge(peak, best, tried, doubts, overfits)
    if not search.is_bracketed(results) and len(search.alike(results, search.AS_GOOD)) == 1:
        doubts.append(
            "Noisy result: the longest trials do best at a peak far from that of the shorter ones, and the cost "
            "allowed no trial beyond it. Raise cost."
        )
    peak = _rounded(_below_blow_ups(peak, all_rungs))
    reach = search.WIDEST if doubts else _reach(results)
    return Conclusion("unstable" if doubts else "clear", peak, (peak / reach, peak * reach), doubts)


def _no_learning(longest: Rung, start: float) -> Conclusion:
    why = (
        f"no trial did better than the untrained model, by {learning.BETTER_SCORE:.0%} in its score and with a lower "
        f"training loss. The longest had {longest.steps} steps. If that is too few to learn in, raise cost. Otherwise "
        "check the labels, and that the loss depends on the weights"
    )
    best = search.best_of(longest.results)
    if longest.untrained is not None and learning.scores_better(longest.results[best], longest.untrained):
        why += (
            f". The trial at {best:.3g} did score better, which may be chance. If your training loss does not show "
            "progress, as in a GAN, choose a peak from the scores and give it as a number"
        )
    return without_a_result(start, why, "no learning")


def _from_those_that_learnt(all_rungs: list[Rung], limits: Limits) -> Conclusion:
    """Choose a peak although the best score may be chance, since its trial did not learn."""
    rung = next(each for each in reversed(all_rungs) if each.learnt)
    drift = max(_least_drift(rung.steps, limits), _CAUTIOUS_DRIFT)
    peak = ladder.peak_for([dataclasses.replace(rung, results=rung.learnt)], limits.run_steps, drift)
    peak = _rounded(_below_blow_ups(peak, all_rungs))
    warning = (
        f"Noisy result: the trial at {search.best_of(rung.results):.3g} scored best, but its training loss does not "
        f"bear that out. The peak is a cautious one, from the trial at {search.best_of(rung.learnt):.3g}, which did "
        f"learn in its {rung.steps} steps. Raise cost, and if this warning stays, check the labels."
    )
    good_range = (peak / search.WIDEST, peak * search.WIDEST)
    return Conclusion("unstable", peak, good_range, [warning, *unseen_overfitting(rung.steps, limits)])


def _below_blow_ups(peak: float, all_rungs: list[Rung]) -> float:
    """Keep a peak below all that were tried, if every trial of some length blew up."""
    if any(rung.results and not rung.has_a_score for rung in all_rungs):
        return min(peak, min(each for rung in all_rungs for each in rung.results) / 2)
    return peak


def _least_drift(steps: int, limits: Limits) -> float:
    """Return a steeper drift than usual, and so a lower peak, where the trials may be too short to see harm."""
    if limits.passes > PASSES_TOLD:
        return 2 * _CAUTIOUS_DRIFT if 10 * steps < limits.run_steps else _CAUTIOUS_DRIFT
    return _CAUTIOUS_DRIFT if steps < ladder.TRUSTED_TRIAL else ladder.USUAL_DRIFT


def _rounded(peak: float) -> float:
    return float(f"{peak:.2g}")


def _is_flat(rungs: list[Rung]) -> bool:
    """Say whether the longest trials all score alike, and the first walk saw no difference over a wide range either."""
    finished = [peak for peak, each in rungs[-1].results.items() if each.score < math.inf]
    first = search.alike(rungs[0].results)
    is_wide = first[-1] / first[0] > 7.9 or (len(rungs) == 1 and len(finished) > 1)
    return is_wide and (len(search.alike(rungs[-1].results)) == len(finished) or (len(rungs) == 1 and len(first) > 2))


def _learns_unseen(rung: Rung) -> bool:
    """Say whether the training loss falls while the score is blind to it, as an accuracy that is perfect may be."""
    best = rung.results[search.best_of(rung.results)]
    untrained = rung.untrained
    if untrained is None or best.score != untrained.score:
        return False
    return best.has_learnt and untrained.train_loss - best.train_loss > _FITS_LESS * abs(untrained.train_loss)


def _flat(rungs: list[Rung], start: float) -> Conclusion:
    peaks = [peak for rung in (rungs[0], rungs[-1]) for peak in search.alike(rung.results)]
    low, high = min(peaks), max(peaks)
    peak = None if low <= start <= high else min(max(_rounded(math.sqrt(low * high)), low), high)
    warning = (
        f"Flat result: the scores from {low:.3g} to {high:.3g} lie within {search.FLAT:.1%} of each other. To tell "
        "those peaks apart, raise cost, or monitor another metric."
    )
    return Conclusion("flat", peak, (low, high), [warning])


def _edge(estimate: float, best: float, tried: list[float], doubts: list[str], overfits: bool) -> Conclusion:
    is_highest = best == max(tried)
    peak = best if is_highest and not overfits else estimate
    peak = min(max(_rounded(peak), min(tried)), max(tried))
    warning = (
        f"No bracket: the best trial had the {'highest' if is_highest else 'lowest'} peak of those that the cost "
        f"allowed, {best:.3g}. Search again from that rate, or raise cost."
    )
    good_range = (peak / search.NARROWEST, peak) if is_highest else (peak, peak * search.NARROWEST)
    return Conclusion("edge", peak, good_range, [warning, *doubts])


def _with_ceiling(results: Results, shorter: Results) -> Results:
    """Add a worse peak just above the best, if only shorter trials have one. It is too high for a longer run too."""
    best = search.best_of(results)
    earlier_best = search.best_of(shorter)
    higher = [peak for peak in shorter if max(best, earlier_best) < peak <= _NEAR_ENOUGH * best]
    if best < max(results) or not higher:
        return results
    worse = shorter[min(higher)].score
    better = shorter[earlier_best].score
    score = math.inf if search.is_a_cliff(worse, better) else results[best].score + worse - better
    return results | {min(higher): search.Result(score)}


def _overfits(results: Results) -> bool:
    """Say whether a higher peak than the best fits the training data better, and yet scores worse."""
    best = search.best_of(results)
    higher = [each for peak, each in results.items() if peak > best and results[best].score < each.score < math.inf]
    return any(results[best].train_loss > each.train_loss + _FITS_LESS * abs(each.train_loss) for each in higher)


def _reach(results: Results) -> float:
    """Return the factor by which a peak may be off before the score is 2% worse, within the limits of what we know."""
    if not search.is_bracketed(results):
        return search.WIDEST
    best = search.best_of(results)
    score = results[best].score
    bend = min((results[peak].score - score) / math.log(peak / best) ** 2 for peak in search.neighbours(results))
    width = math.sqrt(search.AS_GOOD * abs(score) / bend) if bend else math.inf
    return min(search.NARROWEST * math.exp(min(width, 1)), search.WIDEST)
