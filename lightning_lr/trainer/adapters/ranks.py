"""Lets the processes of a run agree with each other."""

import time
import uuid
from typing import TypeVar

import torch
from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters import internals

T = TypeVar("T")

POLL_EVERY = 10  # Batches.
_WAIT_FOR_RANKS = 3.0  # Seconds.


def sums(trainer: Trainer, own: list[float]) -> list[float]:
    """Add each number up over the ranks. This is a collective call."""
    if trainer.world_size == 1:
        return own
    tensor = torch.tensor(own, dtype=torch.float64, device=trainer.strategy.root_device)
    return list(trainer.strategy.reduce(tensor, reduce_op="sum").tolist())


def gather(trainer: Trainer, own: T) -> list[T]:
    """Return each rank's object, on every rank. This is a collective call."""
    everyone = [own] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(everyone, own)
    return everyone


class Meeting:
    """Lets ranks exchange messages through the key-value store. Unlike a collective call, it never hangs."""

    def __init__(self, trainer: Trainer) -> None:
        self._size = trainer.world_size
        self._prefix = f"lightning_lr/{trainer.strategy.broadcast(uuid.uuid4().hex)}"

    def all_come(self, topic: str) -> bool:
        """Say whether every rank comes with this topic within a few seconds. All ranks get the same answer."""
        store = internals.key_value_store()
        key = f"{self._prefix}/{topic}"
        give_up = time.monotonic() + _WAIT_FOR_RANKS
        present = store.add(key, 1)
        while present < self._size and time.monotonic() < give_up:
            time.sleep(0.005)
            present = store.add(key, 0)
        return bool(store.compare_set(f"{key}/verdict", "", "all" if present == self._size else "some") == b"all")

    def post(self, topic: str, message: str) -> None:
        """Leave a message for all ranks. It replaces an earlier message on that topic."""
        internals.key_value_store().set(f"{self._prefix}/{topic}", message)

    def posted(self, topic: str) -> str | None:
        """Return the latest message that any rank has left on a topic, without waiting for one."""
        store = internals.key_value_store()
        key = f"{self._prefix}/{topic}"
        return store.get(key).decode() if store.check([key]) else None
