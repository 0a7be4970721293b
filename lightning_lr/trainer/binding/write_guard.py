"""Decides who writes a rule's values: the rule itself, or `StochasticWeightAveraging` once that has started."""

from lightning.pytorch import Trainer

from lightning_lr.control.history import first_value
from lightning_lr.optim.binding import group_labels
from lightning_lr.optim.engine import Engine
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.messages import Warner, announce


class WriteGuard:
    """Writes the values of one rule, and undoes what other code writes in their place."""

    def __init__(self, trainer: Trainer, engine: Engine, handed_to_swa: bool, warn: Warner) -> None:
        self._trainer, self._engine, self._warn = trainer, engine, warn
        self.handed_to_swa = handed_to_swa and other_callbacks.find_swa(trainer) is not None
        self.is_behind = False  # The optimizer does not hold the values of the next update yet.

    def write(self) -> None:
        self.is_behind = False
        if self.handed_to_swa:
            self._engine.binding.written = self._engine.binding.read()
        else:
            self._engine.write()

    def write_ahead(self) -> None:
        """Write the values of an update that may never come."""
        try:
            if not self.handed_to_swa:
                self._engine.write()
        except Exception:  # A user's function may fail beyond the last step. If it is needed, it fails again.
            self.is_behind = True

    def hand_over_if_swa_has_started(self) -> None:
        binding = self._engine.binding
        if binding.hyperparameter == "lr" and not self.handed_to_swa and other_callbacks.swa_has_started(self._trainer):
            self.handed_to_swa = True
            announce(self._engine.controller.record("swa", value=first_value(binding.written)))

    def undo_other_writes(self) -> None:
        binding = self._engine.binding
        if self.handed_to_swa or not (changed := binding.overwritten()):
            return
        slot = binding.slots[changed[0]]
        self._warn(
            f"Other code wrote the {binding.hyperparameter} of group {group_labels(slot.optimizer)[slot.index]!r}, "
            "and ScheduleCallback has put its own value back. To leave a group to that code, "
            "list only the others in groups=. To change the rate during the run, call set_scale().",
            topic=f"other writer of {binding.slots[0].address}",
        )
        binding.write(binding.written)
