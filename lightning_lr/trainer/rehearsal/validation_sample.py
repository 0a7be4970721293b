"""Chooses the part of a large validation set that scores a trial."""

import copy
import dis
import inspect
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler, IterableDataset

from lightning_lr.trainer.adapters import other_callbacks

_GATHERING = ("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end")


def spread(trainer: Trainer, loader: Any, batches: int) -> Any:
    """Return a loader whose first batches span the whole set, since those of a sorted set would be of one class.

    A module that can tell where a sample lies in the set gets the first batches as they are.
    """
    sampler = getattr(loader, "batch_sampler", None)
    if type(sampler) is not BatchSampler or isinstance(loader.dataset, IterableDataset) or _follows_the_order(trainer):
        return loader
    if not isinstance(sampler.sampler, Sized) or len(sampler) < 2 * batches:
        return loader
    twin = copy.copy(loader)
    vars(twin)["batch_sampler"] = copy.copy(sampler)
    twin.batch_sampler.sampler = _EveryNth(sampler.sampler, len(sampler) // batches)
    return twin


def _follows_the_order(trainer: Trainer) -> bool:
    if any(other_callbacks.user_has_hook(trainer, hook) for hook in _GATHERING):
        return True
    step = inspect.unwrap(trainer.lightning_module.validation_step)
    used = [each.argval for each in dis.get_instructions(step)] if hasattr(step, "__code__") else []
    return any(each == "batch_idx" or (isinstance(each, tuple) and "batch_idx" in each) for each in used)


class _EveryNth:
    def __init__(self, sampler: Any, stride: int) -> None:
        self._sampler = sampler
        self._stride = stride

    def __iter__(self) -> Iterator[Any]:
        return islice(self._sampler, 0, None, self._stride)

    def __len__(self) -> int:
        return len(range(0, len(self._sampler), self._stride))
