"""Applies `peak=`, and the result of a peak search, to the optimizers' own peaks."""

import math
from collections.abc import Container
from dataclasses import replace

from lightning_lr.control.plan import Place
from lightning_lr.trainer.binding.claims import Claim
from lightning_lr.trainer.checkpoint import Saved
from lightning_lr.trainer.rule import searched_among


def set_peaks(claims: list[Claim], states: list[Saved | None], late: Container[Place], found: float | None) -> None:
    """Scale the peaks of all rules. A resume keeps the peak of a search, unless the code now gives another."""
    for claim in claims:
        claim.binding.found_factor = 1.0
        if claim.rule.peak is not None:
            claim.binding.set_highest_peak(claim.rule.peak, late)
    triples = zip(claims, states, searched_among([claim.rule for claim in claims]), strict=True)
    searched = [(claim, saved) for claim, saved, is_searched in triples if is_searched]
    groups = [group for claim, _ in searched for group in claim.binding.groups() if group.place not in late]
    earlier = [saved for _, saved in searched if saved is not None]
    before = {group.place: group for saved in earlier for group in saved.rule.state.groups}
    unchanged = all(math.isclose(before.get(g.place, g).launched, g.launched, rel_tol=1e-7) for g in groups)
    factor = earlier[0].loop.found_factor if earlier and unchanged else 1.0
    if earlier and not unchanged and searched[0][0].rule.auto_peak:  # The optimizer's own rate was only a start.
        found = max(before.get(group.place, group).peak for group in groups)
    if found is not None and any(group.peak for group in groups):
        factor = found / max(group.peak for group in groups)
    for claim, saved in searched:
        if saved is not None and _now_gives_a_peak(claim, saved):
            # Otherwise the resume would take the saved peaks for those of a finder, and keep them.
            saved.rule.state.groups = [replace(group, launched=group.peak) for group in saved.rule.state.groups]
        else:
            claim.binding.found_factor = factor


def _now_gives_a_peak(claim: Claim, saved: Saved) -> bool:
    """Say whether `peak=` has been given a number since a search set the saved run's peak."""
    if claim.rule.peak is None or saved.loop.found_factor == 1:
        return False
    if saved.loop.search is not None:
        return saved.loop.given_peak != claim.rule.peak
    # Release 0.2.0 did not save that. Any peak but the optimizer's own shows as a change of the launched ones.
    return any(slot.peak * slot.scale == claim.rule.peak for slot in claim.binding.slots)
