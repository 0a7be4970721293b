"""A scale that the user sets during the run, by a call or through a file, alike on all ranks."""

import json
import math
import time

from lightning.pytorch import Trainer

from lightning_lr.schedules import checks
from lightning_lr.trainer import files, ranks
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.ranks import POLL_EVERY

Request = tuple[float, int]
"""A factor, and the steps in which to get there."""

_LONGEST_TEXT = 100
_TIME_TO_FINISH_WRITING = 0.05  # Seconds.


class Steering:
    def __init__(self, trainer: Trainer, scale_file: str | None, saved: Request | None, warn: Warner) -> None:
        self._trainer, self._file, self._warn = trainer, scale_file, warn
        self._meeting, self._alone = ranks.Meeting(trainer), trainer.world_size == 1
        self._requested, self._text, self._polled_step = saved, "", -1.0

    def request(self, request: Request) -> None:
        self._requested = request

    def due(self, batches: int, step: float, first: bool = False) -> Request | None:
        """Call before each batch. With a file, every tenth call is a collective one."""
        request, self._requested = self._requested, None
        if not self._alone:
            request = self._agreed(request, batches, step)
        if self._file is not None and (first or batches % POLL_EVERY == 0):
            factor = self._trainer.strategy.broadcast(self._read() if self._trainer.is_global_zero else None)
            request = request if factor is None else (factor, 0)
        return request

    def _agreed(self, request: Request | None, batches: int, step: float) -> Request | None:
        """One that not all ranks make is posted for a later step. The update before it ensures that all see it."""
        if request is not None and not self._meeting.all_come(f"scale/{batches}/{request}"):
            request = None if self._meeting.post(f"scale/{_next_poll(step + 2)}", json.dumps(request)) else request
        if step // POLL_EVERY != self._polled_step // POLL_EVERY:
            self._polled_step = step
            request = request or self._posted_for(step // POLL_EVERY * POLL_EVERY)
        return request

    def _posted_for(self, step: float) -> Request | None:
        posted = self._meeting.posted(f"scale/{int(step)}")
        return None if posted is None else tuple(json.loads(posted))

    def to_save(self, step: float) -> Request | None:
        """A request that has not taken effect yet."""
        if self._alone or self._requested is not None:
            return self._requested
        waiting = sorted({_next_poll(step), _next_poll(step + 2)} - {self._polled_step}, reverse=True)
        return next(filter(None, map(self._posted_for, waiting)), None)

    def _read(self) -> float | None:
        """The file's number, if it has changed."""
        assert self._file is not None
        text = files.read(self._file, _LONGEST_TEXT + 1)
        if text == self._text or not text.strip():
            return None
        if not text.endswith("\n"):  # It may be half written.
            time.sleep(_TIME_TO_FINISH_WRITING)
            if files.read(self._file, _LONGEST_TEXT + 1) != text:
                return None
        self._text = text
        try:
            return checks.number("scale", text if len(text) <= _LONGEST_TEXT else None, above=0)
        except ValueError:
            self._warn(
                f"The scale file {self._file} holds {checks.brief(text.strip())}, which is no positive finite "
                "number, so the scale stays as it is. Write one number into it, such as 0.5."
            )
            return None


def _next_poll(step: float) -> int:
    return math.ceil(step / POLL_EVERY) * POLL_EVERY
