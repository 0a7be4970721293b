"""Copies the data for one trial. The copies share the samples, but no position or random state."""

import copy
import random
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import _pytree as pytree
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, Sampler

from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.other_callbacks import is_a

_MOST_ITEMS_SEARCHED = 100  # A longer list is data, and not a collection of loaders.


def of_data(item: Any, copies: dict[int, Any] | None = None, *, is_read: bool = False) -> Any:
    """Copy data so that it has its own position and random state. `is_read` says that training iterates over it."""
    copies = {} if copies is None else copies
    if id(item) in copies:
        return copies[id(item)]
    if isinstance(item, torch.Generator | random.Random) or type(item).__module__.startswith("numpy.random"):
        return copy.deepcopy(item, copies)
    if type(item) in (list, tuple, dict):
        return _of_collection(item, copies)
    if (
        isinstance(item, Dataset | DataLoader | Sampler)
        or is_a(item, LightningDataModule)
        or is_a(item, CombinedLoader)
    ):
        return _with_own_attributes(item, copies)
    if is_read and isinstance(item, Iterator):
        return _of_iterator(item)
    return _with_own_attributes(item, copies) if is_read and hasattr(item, "__dict__") else item


def _of_collection(collection: Any, copies: dict[int, Any]) -> Any:
    if len(collection) > _MOST_ITEMS_SEARCHED:
        return copy.copy(collection)
    return pytree.tree_map(
        lambda inner: of_data(inner, copies), collection, is_leaf=lambda each: each is not collection
    )


def _with_own_attributes(item: Any, copies: dict[int, Any]) -> Any:
    twin = copies[id(item)] = copy.copy(item)
    is_stream = isinstance(item, IterableDataset | Sampler)
    for name, inner in list(vars(twin).items()):
        holds_position = (is_stream and isinstance(inner, Iterator)) or name in ("sampler", "batch_sampler")
        vars(twin)[name] = of_data(inner, copies, is_read=holds_position)
    if isinstance(twin, DataLoader) or is_a(twin, CombinedLoader):
        internals.forget_workers(twin)
    return twin


def _of_iterator(iterator: Iterator[Any]) -> Iterator[Any]:
    try:
        return copy.deepcopy(iterator)
    except (NotImplementedError, TypeError):
        raise ValueError(
            f"The data comes from a {type(iterator).__name__} that can be read only once, so the trials would use it "
            "up. Give a DataLoader, or an iterable that starts again in each __iter__."
        ) from None


def spread(loader: Any) -> None:
    """Put a copied loader into one fixed, shuffled order. The first batches of a sorted set would be of one class."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is BatchSampler:
        order = list(batches.sampler)
        random.Random(0).shuffle(order)
        batches.sampler = order
