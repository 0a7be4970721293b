"""What ends a search early: a SIGTERM, or its share of `max_time`. All ranks notice either at the same step."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_lr.trainer.adapters import internals, other_callbacks, ranks

_SHARE_OF_THE_TIME = 0.5


class Interruptions:
    """Watches the real Trainer through one search."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._timer = other_callbacks.find(trainer, Timer)
        self._began = time.monotonic()
        self._was_terminated = False
        self._earlier_handler: Any = None
        left = None if self._timer is None else self._timer.time_remaining()
        self.seconds_allowed = None if left is None else _SHARE_OF_THE_TIME * left
        self.is_out_of_time = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch for the search's duration. Within a fit, that counts towards `max_time`."""
        with contextlib.ExitStack() as stack:
            if self._trainer.state.status == "running":
                stack.callback(self._charge_the_timer)
            if threading.current_thread() is threading.main_thread():
                self._earlier_handler = signal.signal(signal.SIGTERM, self._note_sigterm)
                stack.callback(signal.signal, signal.SIGTERM, self._earlier_handler)
            yield
            self.check(self._trainer)

    def _note_sigterm(self, *args: Any) -> None:
        """Leave Lightning's own handler out, since it makes a collective call that the other ranks do not expect."""
        self._was_terminated = True
        for handler in getattr(self._earlier_handler, "signal_handlers", [self._earlier_handler]):
            if callable(handler) and not internals.is_lightnings(handler):
                handler(*args)

    def _charge_the_timer(self) -> None:
        timer = self._timer
        if timer is not None and timer.start_time() is None:  # Once it has started, it counts by itself.
            timer.load_state_dict({"time_elapsed": {"train": timer.time_elapsed() + time.monotonic() - self._began}})

    def check(self, trial: Trainer) -> None:
        """Raise as a fit does if any rank has been told to end. This is a collective call."""
        is_late = self.seconds_allowed is not None and time.monotonic() - self._began > self.seconds_allowed
        terminated, late = ranks.sums(trial, [self._was_terminated or self._trainer.received_sigterm, is_late])
        if terminated:
            raise SIGTERMException
        self.is_out_of_time = late > 0
