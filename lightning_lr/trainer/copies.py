"""Hands the outcome of a fit back to the user's callback, if a framework has trained with a deep copy of it."""

import copy
import weakref
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_lr.trainer.trials import in_trial


class Outcome(NamedTuple):
    peak_search: Any
    events: Any


class Copies:
    """A base for a callback that has `peak_search` and `events`. Its `__getstate__` leaves `ATTRIBUTES` out."""

    ATTRIBUTES = ("_originals", "_outcome")

    _originals: tuple[weakref.ref["Copies"], ...] = ()
    _outcome = Outcome(None, [])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin: Any = type(self).__new__(type(self))
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[attr-defined, unused-ignore]
        twin._originals = (*(each for each in self._originals if each() is not None), weakref.ref(self))
        return twin

    @property
    def _outcome_of_a_copy(self) -> Outcome:
        return copy.deepcopy(self._outcome)

    def _tell_the_originals(self: Any, trainer: Trainer) -> None:
        if self._originals and trainer.state.fn == "fit" and not in_trial(trainer) and trainer.global_step:
            for original in filter(None, (each() for each in self._originals)):
                original._outcome = Outcome(self.peak_search, self.events)
