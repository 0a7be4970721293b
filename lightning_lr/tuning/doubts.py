"""Finds the reasons not to trust the best peak of a search, and puts them into words. It sees only numbers."""

import math

from lightning_lr.tuning import ladder, search
from lightning_lr.tuning.ladder import Limits, Rung
from lightning_lr.tuning.search import Results

PASSES_TOLD = 30  # Over the training data. A run with more is warned that it may overfit.

_FAR_WORSE = 0.2  # As a share of the best score.


def doubts_about(all_rungs: list[Rung], steps: int, results: Results, limits: Limits, overfits: bool) -> list[str]:
    """Return a warning for each doubt. `steps` and `results` are those of the longest trials."""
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
    else:
        warnings += unseen_overfitting(steps, limits)
    return warnings


def unseen_overfitting(steps: int, limits: Limits) -> list[str]:
    """Return a warning if the run may overfit later than trials of this many steps can show."""
    if limits.passes <= PASSES_TOLD or steps >= limits.run_steps:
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
    return search.is_a_cliff(above, best) and below - best > search.AS_GOOD * abs(best)


def _is_sensitive(results: Results) -> bool:
    """Say whether a peak at the low end of the good range would score far worse than the best trial.

    Only the low end counts, because the chosen peak usually lies below that of the best trial.
    """
    best = search.best_of(results)
    if (below := max((peak for peak in results if peak < best), default=None)) is None:
        return False
    rise = (results[below].score - results[best].score) * math.log(search.WIDEST) / math.log(best / below)
    return rise > _FAR_WORSE * abs(results[best].score)


def _lengths_disagree(rungs: list[Rung]) -> bool:
    """Say whether the best peak of any shorter trials lies far from that of the longest."""
    *shorter, longest = (search.lowest_point(rung.results) for rung in rungs if rung.has_a_score)
    return any(not 1 / search.NARROWEST <= peak / longest <= search.NARROWEST for peak in shorter)
