"""Watches the frozen parameters that no optimizer holds. Unfreezing one of them does not make it train."""

from lightning.pytorch import Trainer

from lightning_lr.optim.param_groups import add_left_out, was_left_out
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.reporter import warn


class FrozenParameters:
    """Adds those that `param_groups` left out to their optimizer once they are unfrozen, and warns of any others."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        named = trainer.lightning_module.named_parameters() if other_callbacks.groups_may_join(trainer) else ()
        held = other_callbacks.held_parameters(trainer)
        outside = {name: each for name, each in named if id(each) not in held}
        self._left_out = [each for each in outside.values() if was_left_out(each)]
        self._others = {
            name: each for name, each in outside.items() if not each.requires_grad and not was_left_out(each)
        }

    def add_thawed(self) -> None:
        """Call this after a backward pass: the user's hooks have had their turn, and no gradient is unscaled yet."""
        thawed = [each for each in self._left_out if each.requires_grad]
        if thawed:
            self._left_out = [each for each in self._left_out if not each.requires_grad]
            held = other_callbacks.held_parameters(self._trainer)
            for optimizer in self._trainer.optimizers:
                add_left_out(optimizer, [each for each in thawed if id(each) not in held])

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
