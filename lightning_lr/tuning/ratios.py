"""Tunes each optimizer's rate against the others, once one factor for all has been found. It sees only numbers."""

from collections.abc import Callable

from lightning_lr.tuning.evidence import LEARNT, Evidence
from lightning_lr.tuning.rungs import TRUSTED_TRIAL, Limits, Result, Rung, rung_of

SHARE = 0.45  # Of the cost.

_STRIDE = 4
_TRIALS_PER_PART = 3
_FEWEST_STEPS = 32  # Of a trial. Shorter ones favour whichever part moves the loss first.

RunTrial = Callable[[float, Rung, dict[str, float]], tuple[Result, float]]
"""Takes a peak, the rung and a factor for some parts. Returns its result and its real cost."""


def _rung_for(limits: Limits, parts: int, allowed: float) -> Rung:
    return rung_of(limits, allowed / (_TRIALS_PER_PART * parts + 1))


def can_be_afforded(limits: Limits, parts: int) -> bool:
    steps = _rung_for(limits, parts, SHARE * limits.allowed).steps
    return parts > 1 and steps >= max(min(_FEWEST_STEPS, limits.run_steps), TRUSTED_TRIAL)


def search(evidence: Evidence, peak: float, parts: list[str], allowed: float, run_trial: RunTrial) -> dict[str, float]:
    """Return the factors on `peak` of the parts that have clearly gained by one. Each moves for as long as it gains."""
    rung = _rung_for(evidence.limits, len(parts), allowed)
    carried = peak * (evidence.limits.run_steps / rung.steps) ** evidence.drift()
    factors: dict[str, float] = {}
    best, cost = run_trial(float(f"{carried:.3g}"), rung, factors)
    left = allowed - cost
    for part in parts:
        for stride in (_STRIDE, 1 / _STRIDE):
            while left >= rung.cost - 1e-9:
                moved = factors | {part: factors.get(part, 1) * stride}
                result, cost = run_trial(float(f"{carried:.3g}"), rung, moved)
                left -= cost
                if not result.score < best.score - LEARNT * abs(result.score):
                    break
                best = result
                factors = moved
            if part in factors:
                break
    return factors
