"""Agreement between processes."""

import time
import uuid

import torch
from lightning.pytorch import Trainer

from lightning_lr.trainer import internals

POLL_EVERY = 10  # Batches.
_WAIT_FOR_RANKS = 3.0  # Seconds.


def sums(trainer: Trainer, own: list[float]) -> list[float]:
    """A collective call."""
    if trainer.world_size == 1:
        return own
    tensor = torch.tensor(own, dtype=torch.float64, device=trainer.strategy.root_device)
    return list(trainer.strategy.reduce(tensor, reduce_op="sum").tolist())


class Meeting:
    """For what only some ranks may ask. A collective call would hang then, so they meet in the key-value store."""

    def __init__(self, trainer: Trainer) -> None:
        self._size = trainer.world_size
        self._prefix = f"lightning_lr/{trainer.strategy.broadcast(uuid.uuid4().hex)}"

    def all_come(self, topic: str) -> bool:
        """Whether every rank comes with that topic within a few seconds. The first verdict stored binds all."""
        if not torch.distributed.is_initialized():
            return False
        store, key = internals.key_value_store(), f"{self._prefix}/{topic}"
        give_up, present = time.monotonic() + _WAIT_FOR_RANKS, store.add(key, 1)
        while present < self._size and time.monotonic() < give_up:
            time.sleep(0.005)
            present = store.add(key, 0)
        return bool(store.compare_set(f"{key}/verdict", "", "all" if present == self._size else "some") == b"all")

    def post(self, topic: str, message: str = "yes") -> bool:
        """The first message on a topic stands. Says whether there is a store to post to."""
        if has_store := self._size > 1 and torch.distributed.is_initialized():
            internals.key_value_store().compare_set(f"{self._prefix}/{topic}", "", message)
        return has_store

    def posted(self, topic: str) -> str | None:
        """By any rank. It waits for none."""
        if not torch.distributed.is_initialized():
            return None
        store, key = internals.key_value_store(), f"{self._prefix}/{topic}"
        return store.get(key).decode() if store.check([key]) else None
