"""`PeakChoice`: which peak a fit uses in place of the optimizers' own."""

import math
import weakref
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning_lr.control import saved_search
from lightning_lr.control.plan import Place
from lightning_lr.control.saved_search import SavedSearch
from lightning_lr.optim.binding import Part, part_of
from lightning_lr.optim.slots import Slot
from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.binding.claims import Claim
from lightning_lr.trainer.checkpoint import Saved
from lightning_lr.trainer.rule import searched_among
from lightning_lr.upgrades import states


@dataclass(frozen=True)
class PeakChoice:
    """Holds the peak, where it came from, and the model that it is for."""

    source: Literal["code", "search", "rehearsal", "checkpoint"] = "code"
    peak: float | None = None  # With None, the rules' own `peak=` or the checkpoint decides.
    search: SavedSearch | None = None
    model: Callable[[], object] | None = None  # A weak reference. With None, any model will do.
    first_step: Any = None  # That of the trials, to compare with the run's.
    factors: Mapping[str, float] = field(default_factory=dict)  # On top of the peak, by `key_of` a part.

    @classmethod
    def of_search(cls, search: SavedSearch, model: object, first_step: Any = None) -> "PeakChoice":
        return cls("search", search.peak if search.applied else None, search, weakref.ref(model), first_step)

    def is_for(self, model: object) -> bool:
        return self.model is None or self.model() is internals.uncompiled(model)

    def or_saved(self, found: list[Saved | None]) -> "PeakChoice":
        """Return the choice of the saved run, if that had a search and nothing newer has been chosen."""
        search = next((each.search for each in found if each and each.search), None)
        return PeakChoice("checkpoint", search=search) if search and self.source == "code" else self

    def apply(self, claims: list[Claim], found: list[Saved | None], late: Container[Place]) -> None:
        """Scale the peaks of all rules. A resume keeps the peak of a search, unless the code now gives another."""
        for claim in claims:
            claim.binding.found_factor = 1.0
            claim.binding.part_factors = {}
            if claim.rule.peak is not None:
                claim.binding.set_highest_peak(claim.rule.peak, late)
        triples = zip(claims, found, searched_among([claim.rule for claim in claims]), strict=True)
        searched = [(claim, saved) for claim, saved, is_searched in triples if is_searched]
        factor = self._factor(searched, late)
        for claim, saved in searched:
            if saved is not None and _now_gives_a_peak(claim, saved):
                # Otherwise the resume would take the saved peaks for those of a finder, and keep them.
                saved.rule.state.groups = [replace(group, launched=group.peak) for group in saved.rule.state.groups]
            else:
                claim.binding.found_factor = factor
                claim.binding.part_factors = self._part_factors(claim, saved, late)

    def _part_factors(self, claim: Claim, saved: Saved | None, late: Container[Place]) -> dict[Part, float]:
        """Return the factors of this choice, or those that give each part the peak that a search once gave it."""
        slots = claim.binding.slots
        if saved is None or saved.search is None or not saved.search.peaks or self.peak is not None:
            return {part_of(each): self.factors.get(key_of(claim, each), 1.0) for each in slots} if self.factors else {}
        earlier = {group.place: group for group in saved.rule.state.groups}
        factors = {}
        for slot, group in zip(slots, claim.binding.groups(), strict=True):
            then = earlier.get(slot.place)
            is_kept = then is not None and (
                claim.rule.auto_peak or math.isclose(then.launched, group.launched, rel_tol=1e-7)
            )
            if then is not None and is_kept and group.peak and slot.place not in late:
                factors[part_of(slot)] = then.peak / group.peak
        return factors

    def _factor(self, searched: list[tuple[Claim, Saved | None]], late: Container[Place]) -> float:
        """Return the factor on the launched peaks of the rules that a search serves."""
        groups = [group for claim, _ in searched for group in claim.binding.groups() if group.place not in late]
        earlier = [saved for _, saved in searched if saved is not None]
        before = {group.place: group for saved in earlier for group in saved.rule.state.groups}
        is_unchanged = all(math.isclose(before.get(g.place, g).launched, g.launched, rel_tol=1e-7) for g in groups)
        peak = self.peak
        if earlier and not is_unchanged and searched[0][0].rule.auto_peak:  # The optimizer's rate was only a start.
            peak = max(before.get(group.place, group).peak for group in groups)
        if peak is not None and any(group.peak for group in groups):
            return peak / max(group.peak for group in groups)
        return _saved_factor(earlier[0]) if earlier and is_unchanged else 1.0

    def save(self, claim: Claim) -> dict[str, Any]:
        factor = claim.binding.found_factor
        return {
            "found_factor": None if factor == 1 else factor,
            "search": saved_search.encode(self.search) if self.search and claim.rule.sets_rate else None,
            "given_peak": claim.rule.peak if self.search else None,
        }


def key_of(claim: Claim, slot: Slot) -> str:
    """Name what gets a factor of its own: each optimizer, each of its parts, and each rule that asks for a search."""
    return repr((claim.key if claim.rule.auto_peak else None, *part_of(slot)))


def _saved_factor(saved: Saved) -> float:
    return saved.loop.optional("found_factor", saved.loop.positive) or 1.0


def _now_gives_a_peak(claim: Claim, saved: Saved) -> bool:
    """Say whether `peak=` has been given a number since a search set the saved run's peak."""
    if claim.rule.peak is None or (_saved_factor(saved) == 1 and not (saved.search and saved.search.peaks)):
        return False
    own_peaks = [slot.peak * slot.scale for slot in claim.binding.slots]
    return states.given_peak(saved.loop, claim.rule.peak, own_peaks) != claim.rule.peak
