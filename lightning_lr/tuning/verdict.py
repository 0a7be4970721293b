"""Decides between the user's peak and the estimate, and names the doubts. It sees only numbers."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lightning_lr.control.saved_search import Verdict
from lightning_lr.tuning.evidence import LEARNT, MANY_PASSES, Evidence
from lightning_lr.tuning.rungs import TIE, TRUSTED_TRIAL, Rung

_DOUBTFUL_REACH = 1.5  # The factor by which any doubt widens the range.
_WIDE = 7.9  # A ratio between peaks.


class Conclusion(NamedTuple):
    verdict: Verdict
    peak: float | None  # None if the user's rate stays.
    good_range: tuple[float, float]
    warnings: list[str]


class Doubt(NamedTuple):
    verdict: Verdict
    holds: Callable[[Evidence], bool]
    words: str  # It may name the `best` peak and the `steps` of the longest trials, and the run's `passes`.


def _is_at_an_edge(evidence: Evidence) -> bool:
    best = evidence.learnt[-1].best
    tried = [peak for rung in evidence.rungs for peak in rung.results]
    return best in (min(tried), max(tried)) and best not in evidence.bounds


def _is_flat(evidence: Evidence) -> bool:
    first = evidence.rungs[0]
    alike = [peak for peak in first.results if first.excess(peak) < TIE / 2]
    longest = evidence.learnt[-1]
    return max(alike) / min(alike) > _WIDE and (longest is first or max(map(longest.excess, longest.results)) < TIE / 2)


def _is_on_the_brink(evidence: Evidence) -> bool:
    rung = evidence.learnt[-1]
    below, _ = rung.neighbours()
    still_improves = below is not None and rung.excess(below) > LEARNT
    return not evidence.rungs[-1].has_a_score or (evidence.cliff() is not None and still_improves)


def _may_overfit_unseen(evidence: Evidence) -> bool:
    is_short = evidence.learnt[-1].steps < evidence.limits.run_steps
    return evidence.limits.passes > 1.5 * MANY_PASSES and is_short and not evidence.overfits


DOUBTS = (
    Doubt(
        "flat",
        _is_flat,
        "Flat result: peaks far apart score alike. To tell them apart, raise cost, or monitor another metric.",
    ),
    Doubt(
        "edge",
        lambda evidence: _is_at_an_edge(evidence) and not _is_flat(evidence),
        "No bracket: the best trial had the {end} peak of those that the cost allowed, {best:.3g}. Search again from "
        "that rate, or raise cost.",
    ),
    Doubt(
        "unstable",
        lambda evidence: evidence.learnt[-1].steps < TRUSTED_TRIAL,
        "Run too short: the cost allows trials of only {steps} steps, which say little of the whole run. Raise cost, "
        "or compare a few full runs.",
    ),
    Doubt(
        "unstable",
        lambda evidence: evidence.learnt[-1].has_second_valley(),
        "Noisy result: peaks far apart score about as well, with worse ones between them. Raise cost.",
    ),
    Doubt(
        "unstable",
        _is_on_the_brink,
        "Near a blow-up: the score improves with the peak until the trials blow up, so the peak was chosen with a "
        "margin. A higher one may do better, with gradient clipping or DivergenceRecovery.",
    ),
    Doubt(
        "unstable",
        lambda evidence: evidence.overfits,
        "Overfitting: a higher peak fitted the training data better and scored worse. The run passes over its data "
        "{passes:.0f} times, so the peak is far below the best trial's. Fewer epochs at a higher peak may do as well.",
    ),
    Doubt(
        "unstable",
        _may_overfit_unseen,
        "The run may overfit: it passes over its data {passes:.0f} times, and the trials are too short to see that. "
        "If the validation loss rises during the run, use a lower peak or fewer epochs.",
    ),
)


def without_a_result(evidence: Evidence, why: str, verdict: Verdict = "unstable") -> Conclusion:
    peak = evidence.within_bounds(evidence.start)
    if peak == evidence.start:
        return Conclusion(verdict, None, (peak, peak), [f"No result, so the peak stays as it was: {why}."])
    return Conclusion(verdict, peak, (peak, peak), [f"No result, so the peak is the nearest bound: {why}."])


def conclude(evidence: Evidence) -> Conclusion:
    if not evidence.scored:
        ran = any(rung.results for rung in evidence.rungs)
        return without_a_result(
            evidence, "every trial blew up. Check the data and the loss" if ran else "the cost allows no trial"
        )
    if not evidence.learnt:
        return without_a_result(evidence, _what_was_seen(evidence), "no learning")
    rung = evidence.learnt[-1]
    doubts = [doubt for doubt in DOUBTS if doubt.holds(evidence)]
    peak, low, high = evidence.estimate()
    end = "highest" if rung.best == max(rung.results) else "lowest"
    sides = {side for doubt in doubts for side in ([end] if doubt.verdict == "edge" else ["lowest", "highest"])}
    low = evidence.within_bounds(low / _DOUBTFUL_REACH) if "lowest" in sides else low
    high = evidence.within_bounds(high * _DOUBTFUL_REACH) if "highest" in sides else high
    high = evidence.within_bounds(evidence.below_the_cliff(high))
    verdict = doubts[0].verdict if doubts else "clear"
    words = {"best": rung.best, "steps": rung.steps, "passes": evidence.limits.passes, "end": end}
    warnings = [doubt.words.format(**words) for doubt in doubts]
    if low <= evidence.start <= high:
        return Conclusion(verdict, None, (low, high), warnings)
    rounded = float(f"{_below_blow_ups(peak, evidence):.2g}")
    return Conclusion(verdict, min(max(rounded, low), high), (low, high), warnings)


def _below_blow_ups(peak: float, evidence: Evidence) -> float:
    """Keep a peak below all that were tried, if every trial of the greatest length blew up."""
    longest = evidence.rungs[-1]
    return peak if longest.has_a_score else min(peak, min(longest.results) / 2)


def _what_was_seen(evidence: Evidence) -> str:
    rung = min(evidence.scored, key=lambda each: each.results[each.best].score)
    untrained = rung.untrained
    score = abs(rung.results[rung.best].score)
    before = "" if untrained is None or untrained.score == math.inf else f", against {abs(untrained.score):.4g} before"
    return (
        "no trial did clearly better than the untrained model, which is the model as this fit got it. The best scored "
        f"{score:.4g}{before}. {_likely_cause(evidence, rung)}"
    )


def _likely_cause(evidence: Evidence, rung: Rung) -> str:
    first = evidence.rungs[0]
    steps = evidence.scored[-1].steps
    own = first.results.get(evidence.start)
    if rung.gain() < -LEARNT:
        return "Every peak that was tried did harm, so try a lower one"
    if steps < TRUSTED_TRIAL:
        return f"The cost left each trial only {steps} steps beside its validation, so raise cost"
    if rung.gain() > LEARNT:
        return "The training loss does not bear that gain out, so it may be chance"
    if own and first.untrained and own.score - first.untrained.score > LEARNT * abs(first.untrained.score):
        return f"The model may be trained already. Your own rate scored {abs(own.score):.4g}, so lower it"
    return f"The model may be trained already, or need more than {steps} steps to show progress: then raise cost"
