"""Lets the processes of a run agree with each other."""

import time
import uuid
from datetime import timedelta
from typing import TypeVar

import torch
from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters import internals

T = TypeVar("T")

POLL_EVERY = 10  # Batches.
WAIT_AFTER_FAILURE = timedelta(seconds=30)
_WAIT_FOR_RANKS = 3.0  # Seconds.


def sums(trainer: Trainer, own: list[float]) -> list[float]:
    """Add each number up over the ranks. This is a collective call."""
    if trainer.world_size == 1 or not own:
        return own
    # The bits travel as integers, each rank's in a row of its own. Not every device has float64.
    rows = torch.zeros(trainer.world_size, len(own), dtype=torch.float64, device="cpu")
    rows[trainer.global_rank] = torch.tensor(own, dtype=torch.float64, device="cpu")
    bits = rows.view(torch.int32).to(trainer.strategy.root_device)
    return list(trainer.strategy.reduce(bits, reduce_op="sum").cpu().view(torch.float64).sum(0).tolist())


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
        self._rounds = 0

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

    def first_failure(self, own: str | None) -> str | None:
        """Return why a rank has failed at some work that all have done, or None if none has.

        Raises:
            RuntimeError: If this rank has failed and the others do not come. They wait for it in a collective call.
        """
        if self._size == 1:
            return own
        self._rounds += 1
        store = internals.key_value_store()
        key = f"{self._prefix}/outcome/{self._rounds}"
        if own is not None:
            store.compare_set(f"{key}/failure", "", own)
        if store.add(key, 1) == self._size:
            store.set(f"{key}/all", "here")
        try:
            store.wait([f"{key}/all"], store.timeout if own is None else WAIT_AFTER_FAILURE)
        except RuntimeError:
            if own is None:
                raise
            raise RuntimeError(f"The other ranks wait for this one in a collective call, since {own}.") from None
        return store.get(f"{key}/failure").decode() if store.check([f"{key}/failure"]) else None

    def post(self, topic: str, message: str) -> None:
        """Leave a message for all ranks. It replaces an earlier message on that topic."""
        internals.key_value_store().set(f"{self._prefix}/{topic}", message)

    def posted(self, topic: str) -> str | None:
        """Return the latest message that any rank has left on a topic, without waiting for one."""
        store = internals.key_value_store()
        key = f"{self._prefix}/{topic}"
        return store.get(key).decode() if store.check([key]) else None
