"""Watches the frozen parameters that no optimizer holds. Unfreezing one of them does not make it train."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.control.fields import Fields
from lightning_lr.optim.engine import Engine
from lightning_lr.optim.param_groups import add_left_out, was_left_out
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.reporter import warn


class FrozenParameters:
    """Adds those that `param_groups` left out to their optimizer once they are unfrozen, and warns of any others."""

    def __init__(self, trainer: Trainer, engines: list[Engine], loop: Fields) -> None:
        self._trainer = trainer
        self._engines = engines
        named = trainer.lightning_module.named_parameters() if other_callbacks.groups_may_join(trainer) else ()
        held = other_callbacks.held_parameters(trainer)
        outside = {name: each for name, each in named if id(each) not in held}
        self._left_out = {name: each for name, each in outside.items() if was_left_out(each)}
        self._others = {
            name: each for name, each in outside.items() if not each.requires_grad and not was_left_out(each)
        }
        self._thawed_before = loop.optional("unfrozen", loop.items) or []

    def thaw_again(self) -> None:
        """Unfreeze what the saved run had unfrozen, but not yet trained. The hook that did so will not run again."""
        for name in self._left_out.keys() & self._thawed_before:
            self._left_out[name].requires_grad_(True)

    def save(self) -> dict[str, Any]:
        return {"unfrozen": self._thawed() or None}

    def _thawed(self) -> list[str]:
        return [name for name, each in self._left_out.items() if each.requires_grad]

    def add_thawed(self) -> None:
        """Call this after a backward pass: the user's hooks have had their turn, and no gradient is unscaled yet."""
        if not (thawed := [self._left_out.pop(name) for name in self._thawed()]):
            return
        held = other_callbacks.held_parameters(self._trainer)
        peaks = [pair for engine in self._engines for pair in engine.launched_peaks().items()]
        for number, optimizer in enumerate(self._trainer.optimizers):
            own_peaks = {index: peak for (owner, index), peak in peaks if owner == number}
            add_left_out(optimizer, [each for each in thawed if id(each) not in held], own_peaks)

    def check(self) -> None:
        thawed = {name: self._others.pop(name) for name, each in list(self._others.items()) if each.grad is not None}
        held = other_callbacks.held_parameters(self._trainer) if thawed else set()
        if left_out := [name for name, each in thawed.items() if id(each) not in held]:
            warn(
                self._trainer,
                f"The parameter {left_out[0]} was unfrozen, but no optimizer holds it, so it does not train. Add it "
                "with add_param_group, or build the optimizer from param_groups(...).",
                topic="unfrozen",
            )
