"""Turns the trials of a search into a peak, and says how far to trust it. It sees only numbers."""

import dataclasses
import math
from typing import NamedTuple

from lightning_lr.control.saved_search import Verdict
from lightning_lr.tuning import ladder, learning, search
from lightning_lr.tuning.ladder import Limits, Rung
from lightning_lr.tuning.search import Results

_PASSES_TOLD = 30
_FITS_LESS = 0.05  # As a share of the training loss.
_CAUTIOUS_DRIFT = 0.3
_AS_GOOD, _FAR_WORSE = 0.02, 0.2  # As shares of the best score.
_NEAR_ENOUGH = 3.5  # A ratio between peaks.
_NARROWEST, _WIDEST = 2.0, 2.75  # The factor by which the good range reaches to each side.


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
    results, overfits = rungs[-1].results, limits.passes >= ladder.MANY_PASSES and _overfits(rungs[-1].results)
    results = _with_ceiling(results, rungs[-2].results) if len(rungs) > 1 else results
    doubts = _doubts(all_rungs, rungs[-1].steps, results, limits, overfits)
    drift = 1 if overfits else _least_drift(rungs[-1].steps, limits)
    peak, tried = ladder.peak_for(rungs, limits.run_steps, drift), [p for rung in all_rungs for p in rung.results]
    if (best := search.best_of(results)) in (min(tried), max(tried)):
        return _edge(peak, best, tried, doubts, overfits)
    if not search.is_bracketed(results) and len(search.alike(results, _AS_GOOD)) == 1:
        doubts.append(
            "Noisy result: the longest trials do best at a peak far from that of the shorter ones, and the cost "
            "allowed no trial beyond it. Raise cost."
        )
    peak, reach = _rounded(_below_blow_ups(peak, all_rungs)), _WIDEST if doubts else _reach(results)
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
        f"learn in its {rung.steps} steps. Raise cost."
    )
    return Conclusion(
        "unstable", peak, (peak / _WIDEST, peak * _WIDEST), [warning, *_unseen_overfitting(rung.steps, limits)]
    )


def _below_blow_ups(peak: float, all_rungs: list[Rung]) -> float:
    """Keep a peak below all that were tried, if every trial of some length blew up."""
    if any(rung.results and not rung.has_a_score for rung in all_rungs):
        return min(peak, min(each for rung in all_rungs for each in rung.results) / 2)
    return peak


def _least_drift(steps: int, limits: Limits) -> float:
    """Return a steeper drift than usual, and so a lower peak, where the trials may be too short to see harm."""
    if limits.passes > _PASSES_TOLD:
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
    best, untrained = rung.results[search.best_of(rung.results)], rung.untrained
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
    good_range = (peak / _NARROWEST, peak) if is_highest else (peak, peak * _NARROWEST)
    return Conclusion("edge", peak, good_range, [warning, *doubts])


def _with_ceiling(results: Results, shorter: Results) -> Results:
    """Add a worse peak just above the best, if only shorter trials have one. It is too high for a longer run too."""
    best, earlier_best = search.best_of(results), search.best_of(shorter)
    higher = [peak for peak in shorter if max(best, earlier_best) < peak <= _NEAR_ENOUGH * best]
    if best < max(results) or not higher:
        return results
    worse, better = shorter[min(higher)].score, shorter[earlier_best].score
    score = math.inf if search.is_a_cliff(worse, better) else results[best].score + worse - better
    return results | {min(higher): search.Result(score)}


def _overfits(results: Results) -> bool:
    """Say whether a higher peak than the best fits the training data better, and yet scores worse."""
    best = search.best_of(results)
    higher = [each for peak, each in results.items() if peak > best and results[best].score < each.score < math.inf]
    return any(results[best].train_loss > each.train_loss + _FITS_LESS * abs(each.train_loss) for each in higher)


def _doubts(all_rungs: list[Rung], steps: int, results: Results, limits: Limits, overfits: bool) -> list[str]:
    warnings = []
    if steps < ladder.TRUSTED_TRIAL:
        warnings.append(
            f"Run too short: the cost allows trials of only {steps} steps, which say little of the whole run. "
            "Raise cost, or compare a few full runs."
        )
    if search.has_second_valley(results):
        warnings.append("Noisy result: peaks far apart score about as well, with worse ones between them. Raise cost.")
    if _is_on_the_brink(results) or (all_rungs[-1].results and not all_rungs[-1].has_a_score):
        warnings.append(
            "Near a blow-up: the score improves with the peak until the trials blow up, so the peak was chosen with a "
            "margin. A higher one may do better, with gradient clipping or DivergenceRecovery."
        )
    elif not overfits and _is_sensitive(results) and _lengths_disagree(all_rungs):
        warnings.append(
            "Sensitive result: short and long trials disagree on the best peak, and a peak that is a little off "
            f"scores over {_FAR_WORSE:.0%} worse. Raise cost, or compare full runs at half and at twice this peak."
        )
    if overfits:
        warnings.append(
            f"Overfitting: a higher peak fitted the training data better and scored worse. The run passes over its "
            f"data {limits.passes:.0f} times, so the peak is far below the best trial's. Fewer epochs at a higher "
            "peak may do as well."
        )
    return warnings if overfits else [*warnings, *_unseen_overfitting(steps, limits)]


def _unseen_overfitting(steps: int, limits: Limits) -> list[str]:
    if limits.passes <= _PASSES_TOLD or steps >= limits.run_steps:
        return []
    return [
        f"The run may overfit: it passes over its data {limits.passes:.0f} times, and the trials are too short to "
        "see that. If the validation loss rises during the run, use a lower peak or fewer epochs."
    ]


def _is_on_the_brink(results: Results) -> bool:
    if not search.is_bracketed(results):
        return False
    below, above = (results[peak].score for peak in search.neighbours(results))
    best = results[search.best_of(results)].score
    return search.is_a_cliff(above, best) and below - best > _AS_GOOD * abs(best)


def _is_sensitive(results: Results) -> bool:
    """Say whether a peak at the low end of the good range would score far worse than the best trial.

    Only the low end counts, because the chosen peak usually lies below that of the best trial.
    """
    best = search.best_of(results)
    if (below := max((peak for peak in results if peak < best), default=None)) is None:
        return False
    rise = (results[below].score - results[best].score) * math.log(_WIDEST) / math.log(best / below)
    return rise > _FAR_WORSE * abs(results[best].score)


def _lengths_disagree(rungs: list[Rung]) -> bool:
    """Say whether the best peak of any shorter trials lies far from that of the longest."""
    *shorter, longest = (search.lowest_point(rung.results) for rung in rungs if rung.has_a_score)
    return any(not 1 / _NARROWEST <= peak / longest <= _NARROWEST for peak in shorter)


def _reach(results: Results) -> float:
    """Return the factor by which a peak may be off before the score is 2% worse, within the limits of what we know."""
    if not search.is_bracketed(results):
        return _WIDEST
    best = search.best_of(results)
    score = results[best].score
    bend = min((results[peak].score - score) / math.log(peak / best) ** 2 for peak in search.neighbours(results))
    width = math.sqrt(_AS_GOOD * abs(score) / bend) if bend else math.inf
    return min(_NARROWEST * math.exp(min(width, 1)), _WIDEST)
