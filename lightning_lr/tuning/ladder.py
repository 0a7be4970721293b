"""Chooses the trials of a search, from short to long, and stops when more would not change its answer."""

import math
from collections.abc import Callable

from lightning_lr.tuning.evidence import LEARNT, MANY_PASSES, Evidence
from lightning_lr.tuning.rungs import TIE, Result, Rung, planned_rungs

_FIRST_STRIDE = 4  # The ratio between the first two peaks.
_STRIDE = 8
_LONGEST_WALK = 10  # Trials.
_FURTHEST_TIE = 256  # How far from the start peaks are tried, while their scores do not differ.
_SETTLED = 3  # A start that is further below the estimate is worth longer trials.
_MOST_OF_A_RUNG = 5
_NO_RATE = 1e-6  # Times the lowest peak. A trial at that rate stands for the untrained model.

RunTrial = Callable[[float, Rung, bool], tuple[Result, float]]
"""Takes a peak, the rung and whether the trial is one of the search's own. Returns its result and its real cost."""


class Ladder:
    """Gathers `evidence`. Every peak that it tries is the user's times a power of 2, or a bound."""

    def __init__(self, evidence: Evidence, run_trial: RunTrial) -> None:
        self._evidence = evidence
        self._run_trial = run_trial
        self._first = evidence.within_bounds(evidence.start)
        self.left = evidence.limits.allowed

    def climb(self) -> None:
        evidence = self._evidence
        first, *longer = planned_rungs(evidence.limits)
        evidence.rungs.append(first)
        self._walk(first, closest=_FIRST_STRIDE if longer else 2)
        if longer and first.has_a_score and not evidence.learnt:
            self._look_longer(longer[-1])
            longer = longer[-1:]
        for rung in longer:
            if not evidence.learnt or self._keeps_the_start():
                return
            self._bracket(rung)

    def _keeps_the_start(self) -> bool:
        """Say whether two lengths leave the user's peak within the range."""
        evidence = self._evidence
        peak, low, high = evidence.estimate()
        if evidence.limits.passes >= MANY_PASSES and not evidence.overfits:  # The steep drift is only a precaution.
            peak = evidence.learnt[-1].best
        return len(evidence.learnt) > 1 and max(low, peak / _SETTLED) <= evidence.start <= high

    def _try(self, rung: Rung, wanted: float | None, kept_back: float = 0) -> bool:
        """Run a trial, unless it has been run or the cost does not allow it."""
        if wanted is None or self.left < rung.cost + kept_back - 1e-9:
            return False
        peak = self._on_the_grid(wanted)
        if peak in rung.results:
            return False
        if not any(rung is each for each in self._evidence.rungs):
            self._evidence.rungs.append(rung)
        rung.results[peak], cost = self._run_trial(peak, rung, True)
        self.left -= cost
        return True

    def _on_the_grid(self, peak: float) -> float:
        power = round(math.log2(peak / self._first))
        return self._evidence.within_bounds(float(f"{self._first * 2**power:.3g}") if power else self._first)

    def _walk(self, rung: Rung, closest: float) -> None:
        """Move until the best peak has a worse one on each side, at most `closest` times away."""
        evidence = self._evidence
        self._try(rung, self._first)
        while 0 < len(rung.results) < _LONGEST_WALK:
            if len(rung.results) > 1:
                self._score_untrained(rung, rung)
            kept_back = 0 if evidence.learnt or rung.untrained else rung.cost  # For the untrained model.
            if not any(self._try(rung, peak, kept_back) for peak in self._next_peaks(rung, closest)):
                break
        self._score_untrained(rung, rung)

    def _score_untrained(self, rung: Rung, trial: Rung) -> None:
        is_needed = rung.has_a_score and rung.untrained is None and not self._evidence.learnt
        if is_needed and self.left >= trial.cost - 1e-9:
            rung.untrained, cost = self._run_trial(min(rung.results) * _NO_RATE, trial, False)
            self.left -= cost

    def _next_peaks(self, rung: Rung, closest: float) -> list[float]:
        """Return the peaks that are worth a trial, the most promising first. A tie is no bracket."""
        lowest, highest = min(rung.results), max(rung.results)
        if not rung.has_a_score:
            return [lowest / _STRIDE]
        higher = highest * (_FIRST_STRIDE if highest == self._first else _STRIDE)
        lower = lowest / (_FIRST_STRIDE if lowest == self._first else _STRIDE)
        is_learning = bool(self._evidence.learnt)
        peaks = []
        if rung.excess(highest) <= LEARNT and self._is_worth_passing(rung, highest, is_learning):
            peaks.append(higher)
        ties_below = rung.excess(lowest) <= LEARNT and self._is_worth_passing(rung, lowest, is_learning)
        may_all_be_chance = not is_learning and not any(each.loss_fell for each in rung.results.values())
        is_worth_descending = ties_below or (may_all_be_chance and lowest > self._first / _FURTHEST_TIE)
        if is_worth_descending and not rung.has_hardly_moved(lowest):
            peaks.append(lower)
        gaps = [
            each for each in rung.neighbours() if each and abs(math.log(each / rung.best)) > math.log(closest * 1.1)
        ]
        return [*peaks, *(math.sqrt(each * rung.best) for each in sorted(gaps, key=rung.excess))]

    def _is_worth_passing(self, rung: Rung, end: float, is_learning: bool) -> bool:
        """Say whether to go beyond a peak at one end that scores about as well as the best."""
        ties = [each for each in rung.results if rung.excess(each) <= LEARNT]
        if len(ties) == 1:
            return True
        if is_learning or (all(rung.results[each].loss_fell for each in ties) and len(ties) > 2):
            return end == rung.best and len(ties) < 3
        return 1 / _FURTHEST_TIE < end / self._first < _FURTHEST_TIE or rung.has_hardly_moved(end)

    def _look_longer(self, rung: Rung) -> None:
        """Give a model that has learnt nothing in short trials one long one, near the highest harmless peak."""
        first = self._evidence.rungs[0]
        harmless = max(each for each in first.results if first.excess(each) <= LEARNT)
        margin = _FIRST_STRIDE if harmless < max(first.results) else 1
        self._try(rung, max(harmless / margin, min(harmless, self._first)))
        steps = math.ceil(self._evidence.limits.steps_per_batch)
        self._score_untrained(rung, Rung(steps, rung.val_batches, rung.cost - rung.steps + steps))
        has_a_hint = rung.gain() > 0 or (rung.has_a_score and rung.results[rung.best].loss_fell)
        if has_a_hint and not self._evidence.learnt:  # A higher peak may bear it out.
            self._try(rung, rung.best * _FIRST_STRIDE)

    def _bracket(self, rung: Rung) -> None:
        """Try the likely best peak of that length, and then its neighbours until both are worse."""
        if not rung.results and (self.left < 2 * rung.cost or not self._try(rung, self._evidence.peak_for(rung.steps))):
            return
        while len(rung.results) < _MOST_OF_A_RUNG:
            if not any(self._try(rung, peak) for peak in self._around_the_best(rung)):
                return

    def _around_the_best(self, rung: Rung) -> list[float]:
        evidence = self._evidence
        if not rung.has_a_score:
            return [min(rung.results) / _FIRST_STRIDE]
        best = rung.best
        below, above = rung.neighbours()
        peaks = [best / 2] * (below is None) + [best * 2] * (above is None)
        ties_needed = 2 if evidence.rungs[0].excess(self._first) <= LEARNT else 3
        is_flat = len(rung.results) >= ties_needed and max(map(rung.excess, rung.results)) < TIE
        if is_flat:  # Perhaps the user's peak is as good.
            return [evidence.start * best / evidence.peak_for(evidence.limits.run_steps), *peaks]
        return peaks
