"""Decides who writes a rule's values: the rule itself, or `StochasticWeightAveraging` once that has started."""

import math
from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.control.history import first_value
from lightning_lr.optim.binding import group_labels
from lightning_lr.optim.engine import Engine
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.checkpoint import Saved
from lightning_lr.trainer.reporter import announce, warn

_FIRST_UPDATES = 10


class WriteGuard:
    """Writes the values of one rule, and undoes what other code writes in their place."""

    def __init__(self, trainer: Trainer, engine: Engine, saved: Saved | None) -> None:
        self._trainer = trainer
        self._engine = engine
        self.handed_to_swa = saved is not None and saved.handed_to_swa and other_callbacks.find_swa(trainer) is not None
        self.is_behind = False  # The optimizer does not hold the values of the next update yet.
        self._updates = 0  # In this fit.
        self._overruled_at: int | None = None  # The count of updates when another value was last undone.
        self._warning: str | None = None  # In the first updates it waits, since a second write would be an error.

    def save(self) -> dict[str, Any]:
        return {"handed_to_swa": self.handed_to_swa}

    def count_update(self) -> None:
        self._updates += 1
        if self._warning is not None and self._updates > (self._overruled_at or 0) + 1:
            self.give_warning()

    def give_warning(self) -> None:
        """Warn of another writer, if that is still to be done."""
        warning = self._warning
        self._warning = None
        if warning is not None:
            warn(self._trainer, warning, topic=f"other writer of {self._engine.binding.slots[0].address}")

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
        cause = f"Other code wrote the {binding.hyperparameter} of group {group_labels(slot.optimizer)[slot.index]!r}"
        remedy = (
            "Remove that code, and give the schedule its warmup= if it is one. To leave a group to that code, list "
            "only the others in groups=. To change the rate during the run, call set_scale()."
        )
        if self._is_a_second_schedule(changed):
            raise ValueError(f"{cause} in the first updates, which ScheduleCallback would overrule. {remedy}")
        self._warning = f"{cause}, and ScheduleCallback has put its own value back. {remedy}"
        if self._updates >= _FIRST_UPDATES:
            self.give_warning()
        binding.write(binding.written)

    def _is_a_second_schedule(self, changed: list[int]) -> bool:
        """Say whether other values have been written at the first update, or at two early ones in a row."""
        binding = self._engine.binding
        if self._updates >= _FIRST_UPDATES:
            return False
        held = binding.read()
        if all(math.isclose(held[index], binding.written[index], rel_tol=1e-6) for index in changed):
            return False
        earlier = self._overruled_at
        self._overruled_at = self._updates
        return self._updates == 0 or earlier == self._updates - 1
