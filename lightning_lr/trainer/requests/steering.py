"""A scale that the user sets during the run, by a call or through a file, alike on all ranks."""

import time

from lightning.pytorch import Trainer

from lightning_lr.schedules import checks
from lightning_lr.trainer.checkpoint import SavedLoop
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.requests import files
from lightning_lr.trainer.requests.rank_request import RankRequest

Scale = tuple[float, int]
"""A factor, and the steps in which to get there."""

_LONGEST_TEXT = 100
_TIME_TO_FINISH_WRITING = 0.05  # Seconds.


class Steering:
    """Collects the scales that the user asks one rule for. Creating one is a collective call."""

    def __init__(self, trainer: Trainer, scale_file: str | None, step: float, loop: SavedLoop, warn: Warner) -> None:
        self._trainer, self._file, self._warn = trainer, scale_file, warn
        self.request = RankRequest(trainer, step, loop.scale_requested)
        self._text = ""

    def due(self, batches: int, step: float, looks_at_file: bool) -> Scale | None:
        """Return the scale to set now, or None. A look at the file is a collective call."""
        scale: Scale | None = self.request.due(batches, step)
        if self._file is not None and looks_at_file:
            factor = self._trainer.strategy.broadcast(self._read() if self._trainer.is_global_zero else None)
            if factor is not None:
                self.request.drop_earlier()
                return factor, 0
        return scale

    def _read(self) -> float | None:
        """Return the number in the file, or None if the file has not changed."""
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
