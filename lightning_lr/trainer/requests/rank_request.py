"""A wish that was made on any rank, until all ranks act on it at the same step."""

import json
import math
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters.ranks import POLL_EVERY, Meeting


class RankRequest:
    """Holds the latest wish, which is any value that JSON can hold. Creating one is a collective call.

    A wish that all ranks make is due at once. A wish that only some make is posted for a later step, at which every
    rank looks for it. An update lies in between, so all ranks are sure to see it. No step needs a collective call.
    """

    def __init__(self, trainer: Trainer, step: float, saved: Any = None) -> None:
        self._trainer = trainer
        self._own = saved
        self._meeting = Meeting(trainer) if trainer.world_size > 1 and torch.distributed.is_initialized() else None
        self._round = 0  # It goes up when all ranks act on something newer than whatever has been posted.
        self._step = step
        self._updates = int(step)  # The clock of the posts. Unlike the step, it never moves by more than one.

    def make(self, wish: Any) -> None:
        self._own = wish
        if self._meeting is not None:
            self._meeting.post(self._topic(self._updates + 2), json.dumps(wish))

    def drop_earlier(self) -> None:
        """Forget every wish so far. Call it on all ranks."""
        self._own = None
        self._round += 1

    def due(self, batches: int, step: float) -> Any:
        """Return the wish that all ranks act on now, or None. Call it on all ranks before each batch."""
        wish = self._own
        self._own = None
        if self._meeting is None:
            return wish
        moved = step != self._step
        self._step = step
        self._updates += moved
        posted = self._posted(self._updates) if moved and self._updates % POLL_EVERY == 0 else None
        if wish is not None and self._meeting.all_come(f"{self._round}/{batches}/{self._trainer.global_step}/{wish}"):
            self.drop_earlier()
            return wish
        return posted

    def waiting(self, batches: int, on_all_ranks: bool) -> Any:
        """Return the latest wish of any rank that is not due yet, for a checkpoint. It changes nothing."""
        if self._meeting is None:
            return self._own
        if on_all_ranks:  # Rank zero writes the checkpoint, so it waits for what the others may still post.
            self._meeting.all_come(f"save/{batches}")
        return self._posted(self._updates + 2) or self._posted(self._updates + 1) or self._own

    def _topic(self, updates: int) -> str:
        """Name the first poll at or after that count of updates."""
        return f"{self._round}/{math.ceil(updates / POLL_EVERY)}"

    def _posted(self, updates: int) -> Any:
        return json.loads((self._meeting and self._meeting.posted(self._topic(updates))) or "null")
