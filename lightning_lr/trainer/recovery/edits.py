"""Notices when the user's own code changes the model between two updates, as pruning does."""

from collections import deque

import torch
from torch import Tensor

from lightning_lr.control.divergence import WINDOW
from lightning_lr.optim.tensors import flattened
from lightning_lr.trainer.recovery import health

_ROUNDING = 1e-5  # As a share of the weights' norm.
_ABOVE_ROUTINE = 10  # An edit that comes at every step, such as a clamp, is a part of the update.


class Edits:
    """Compares the norms of the weights before each update with those just after the last one."""

    def __init__(self) -> None:
        self._after_update: list[Tensor] = []
        self._count = 0
        self.last_step = -1  # At which the weights were edited at all.
        self._recent: deque[float] = deque([0.0], maxlen=WINDOW)
        self._buffers_edited: deque[bool] = deque(maxlen=WINDOW)

    def note(self, weights: list[Tensor]) -> None:
        """Note the weights that an update has left. With none, the next change is no edit."""
        self._after_update = health.norms(weights)
        self._count = len(weights)

    @torch.no_grad()
    def changes(self, norms: list[Tensor], count: int) -> tuple[list[Tensor], list[Tensor]]:
        """Return by how much the norms of so many weights have moved, and grown. It does not wait."""
        before = self._after_update
        is_same = count == self._count and len(before) == len(norms)  # Or a layer was frozen, or has joined.
        self._after_update = norms
        self._count = count
        if not is_same or len({each.device for each in (*before, *norms)}) != 1:
            return [], []
        change = _in_a_row(norms) - _in_a_row(before)
        return [change.abs()], [change]

    def is_news(self, step: int, moved: float, size: float, has_new_buffers: bool) -> bool:
        """Count what has happened between two steps. Say whether it is more than what happens at every step."""
        weights = moved > max(_ROUNDING * size, _ABOVE_ROUTINE * max(self._recent))
        buffers = has_new_buffers and not any(self._buffers_edited)
        self.last_step = step if moved > 0 else self.last_step
        self._recent.append(moved)
        self._buffers_edited.append(has_new_buffers)
        return weights or buffers


def _in_a_row(norms: list[Tensor]) -> Tensor:
    return norms[0] if len(norms) == 1 else flattened([each.float() for each in norms])
