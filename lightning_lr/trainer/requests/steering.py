"""A scale that the user sets during the run, by a call or through a file, alike on all ranks."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.control.controller import Controller
from lightning_lr.control.fields import Fields
from lightning_lr.trainer.reporter import announce
from lightning_lr.trainer.requests.rank_request import RankRequest
from lightning_lr.trainer.requests.scale_file import ScaleFile
from lightning_lr.trainer.trials import in_trial
from lightning_lr.upgrades import states


class Steering:
    """Sets the scale of one rule to the latest that the user has asked for. Creating one is a collective call."""

    def __init__(self, trainer: Trainer, controller: Controller, path: str | None, loop: Fields) -> None:
        self._trainer = trainer
        self._controller = controller
        step = controller.progress.step
        seen = states.scale_file_version(loop)
        self._file = None if path is None or in_trial(trainer) else ScaleFile(trainer, path, seen, step == 0)
        wish = loop.optional("scale_requested", loop.section)
        self._request = RankRequest(trainer, step, None if wish is None else (wish.positive(0), wish.count(1)))

    def save(self, batches: int, on_all_ranks: bool) -> dict[str, Any]:
        return {
            "scale_requested": self._request.waiting(batches, on_all_ranks),
            "scale_file_version": None if self._file is None else self._file.seen,
        }

    def ask_for(self, factor: float, over: int) -> None:
        """Take a call of `set_scale`. It wins over whatever the file holds now."""
        self._request.make((factor, over))
        if self._file is not None and self._trainer.is_global_zero:
            self._file.pass_over()

    def set_scale_if_due(self, batches: int, looks_at_file: bool) -> bool:
        """Return whether the scale was set. A look at the file is a collective call."""
        scale = self._request.due(batches, self._controller.progress.step)
        if self._file is not None and looks_at_file:
            factor = self._trainer.strategy.broadcast(self._file.new_factor() if self._trainer.is_global_zero else None)
            if factor is not None:
                self._request.drop_earlier()
                scale = factor, 0
        if scale is not None:
            announce(self._controller.set_scale(*scale))
        return scale is not None
