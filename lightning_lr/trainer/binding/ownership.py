"""Finds the groups that a saved rule owned and no rule owns now. A checkpoint would leave them at a scheduled value."""

import math
from typing import Any, NamedTuple

from lightning_lr.control.plan import Place
from lightning_lr.control.resume import a_few
from lightning_lr.control.state import SavedRule
from lightning_lr.optim.slots import Slot, held
from lightning_lr.trainer import checkpoint
from lightning_lr.trainer.binding.launch import Launch
from lightning_lr.trainer.workarounds import late_groups


class GivenUp(NamedTuple):
    slot: Slot
    hyperparameter: str
    launched: float
    description: str

    def was_in(self, saved: SavedRule | None) -> bool:
        owned = [group.place for group in saved.state.groups] if saved else []
        return saved is not None and saved.state.hyperparameter == self.hyperparameter and self.slot.place in owned


def given_up(launch: Launch, states: dict[str, Any]) -> list[GivenUp]:
    owned = {slot.address for claim in launch.claims for slot in claim.binding.slots}
    found = []
    for saved in map(checkpoint.decode, states.values()):
        hyperparameter = saved.rule.state.hyperparameter
        for group in () if saved.handed_to_swa else saved.rule.state.groups:
            slot = _slot_at(launch, group.place, hyperparameter)
            if slot is None or slot.address in owned:
                continue
            was = saved.rule.values[group.place]
            launched = group.peak / (slot.scale or 1)
            if group.place in launch.groups and group.place not in late_groups.load(saved.loop):
                now = float(held(launch.groups[group.place], hyperparameter))
                # An optimizer that is used for a second fit still holds the scheduled value.
                launched = launched if math.isclose(now, was, rel_tol=1e-6) and not launch.resumed else now
            words = f"{group.name} is no longer scheduled, and returns from {was:.4g} to its launched {launched:.4g}"
            found.append(GivenUp(slot, hyperparameter, launched, words))
    return found


def _slot_at(launch: Launch, place: Place, hyperparameter: str) -> Slot | None:
    try:
        return Slot(launch.optimizers[place[0]], place, hyperparameter)
    except (IndexError, ValueError):  # The optimizer is another one now.
        return None


def hand_back(groups: list[GivenUp], continued: list[SavedRule | None]) -> str | None:
    """Put these groups back to their launched values. Return a message on those that no continued rule tells of."""
    for group in groups:
        if group.slot.tensor is None:
            group.slot.put(group.launched)
        else:
            group.slot.put(group.slot.tensor.clone().fill_(group.launched))
    orphans = [group.description for group in groups if not any(map(group.was_in, continued))]
    if not orphans:
        return None
    return f"The plan differs from the saved one, which had a further rule: {'; '.join(a_few(orphans))}."
