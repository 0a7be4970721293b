"""A scale that the user sets during the run, by a call or through a file, alike on all ranks."""

import time

from lightning.pytorch import Trainer

from lightning_lr.control.controller import Controller
from lightning_lr.control.history import first_value
from lightning_lr.schedules import checks
from lightning_lr.trainer.checkpoint import SavedLoop
from lightning_lr.trainer.messages import Warner, announce
from lightning_lr.trainer.requests.files import SteeringFile
from lightning_lr.trainer.requests.rank_request import RankRequest

_LONGEST_TEXT = 100
_TIME_TO_FINISH_WRITING = 0.05  # Seconds.
_LOWEST_USUAL, _HIGHEST_USUAL = 0.01, 10  # A factor beyond these may have been meant as a rate, or as a percentage.


class Steering:
    """Sets the scale of one rule to the latest that the user has asked for. Creating one is a collective call."""

    def __init__(
        self, trainer: Trainer, controller: Controller, path: str | None, loop: SavedLoop, warn: Warner
    ) -> None:
        self._trainer, self._controller, self._warn = trainer, controller, warn
        self._file = None if path is None else SteeringFile(path, warn)
        self.request = RankRequest(trainer, controller.progress.step, loop.scale_requested)
        self.file_seen = loop.scale_file_seen  # The version of the file that has been dealt with, on rank zero.

    def ask_for(self, factor: float, over: int) -> None:
        """Take a call of `set_scale`. It wins over whatever the file holds now."""
        self.request.make((factor, over))
        if self._file is not None and self._trainer.is_global_zero and (seen := self._file.look(_LONGEST_TEXT + 1)):
            self.file_seen = " ".join(seen)

    def set_scale_if_due(self, batches: int, looks_at_file: bool) -> bool:
        """Return whether the scale was set. A look at the file is a collective call."""
        scale, factor = self.request.due(batches, self._controller.progress.step), None
        if self._file is not None and looks_at_file:
            factor = self._trainer.strategy.broadcast(self._read(self._file) if self._trainer.is_global_zero else None)
        if factor is not None:
            self.request.drop_earlier()
            scale = factor, 0
        if scale is not None:
            announce(self._controller.set_scale(*scale))
        if self._file is not None and factor is not None and not _LOWEST_USUAL < factor <= _HIGHEST_USUAL:
            self._warn(
                f"The scale file {self._file.path} holds {factor:g}, which multiplies the value and so makes it "
                f"{first_value(self._controller.values()):.4g}. The file takes a factor, such as 0.5, not a value."
            )
        return scale is not None

    def _read(self, file: SteeringFile) -> float | None:
        """Return the number in the file, or None if the file has not been written since the last look."""
        seen = file.look(_LONGEST_TEXT + 1)
        if seen is None or " ".join(seen) == self.file_seen or not seen.text.strip():
            return None
        if not seen.text.endswith("\n"):  # It may be half written.
            time.sleep(_TIME_TO_FINISH_WRITING)
            if file.look(_LONGEST_TEXT + 1) != seen:
                return None
        self.file_seen = " ".join(seen)
        try:
            return checks.number("scale", seen.text if len(seen.text) <= _LONGEST_TEXT else None, above=0)
        except ValueError:
            self._warn(
                f"The scale file {file.path} holds {checks.brief(seen.text.strip())}, which is no positive finite "
                "number, so the scale stays as it is. Write one number into it, such as 0.5."
            )
            return None
