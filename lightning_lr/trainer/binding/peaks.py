"""Applies `peak=`, and the result of a peak search, to the optimizers' own peaks."""

import math
from collections.abc import Container

from lightning_lr.control.plan import Place
from lightning_lr.trainer.binding.claims import Claim
from lightning_lr.trainer.checkpoint import Saved


def set_peaks(claims: list[Claim], states: list[Saved | None], late: Container[Place], found: float | None) -> None:
    """Scale the peaks of all rules. A resume keeps the factor of a search, unless the code now gives other peaks."""
    for claim in claims:
        if claim.rule.peak is not None:
            claim.binding.set_highest_peak(claim.rule.peak, late)
    on_rate = [(claim.binding, saved) for claim, saved in zip(claims, states, strict=True) if claim.rule.sets_rate]
    for binding, _ in on_rate:
        binding.found_factor = 1.0
    groups = [group for binding, _ in on_rate for group in binding.groups() if group.place not in late]
    earlier = [saved for _, saved in on_rate if saved is not None]
    launched = {group.place: group.launched for saved in earlier for group in saved.rule.state.groups}
    unchanged = all(math.isclose(launched.get(g.place, g.launched), g.launched, rel_tol=1e-7) for g in groups)
    factor = earlier[0].loop.found_factor if earlier and unchanged else 1.0
    if found is not None and any(group.peak for group in groups):
        factor = found / max(group.peak for group in groups)
    for binding, _ in on_rate:
        binding.found_factor = factor
