"""The little that reading data changes: positions, orders and random states. Trials share the data itself."""

import contextlib
import copy
import functools
import itertools
import mmap
import operator
from collections.abc import Iterator
from io import IOBase
from types import FunctionType
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.rehearsal.references import held_by, reachable
from lightning_lr.trainer.state.attributes import Contents, is_a_generator

_LONGEST_ORDER = 2**24  # Entries of a list or a row of numbers, which may be shuffled in place.
_READING = ("__getitem__", "__getitems__", "__iter__")
_SMALL = 2**14  # Elements of any other array, or entries of a dict. More than that is data.


def is_data(item: object) -> bool:
    """Say whether an object holds or serves samples."""
    kinds = Dataset, DataLoader, Sampler, LightningDataModule, CombinedLoader
    return any(is_a(item, cls) for cls in kinds) or _is_mapped(item)


def _is_mapped(item: Any) -> bool:
    while hasattr(type(item), "__array_interface__"):
        item = getattr(item, "base", None)
    return isinstance(item, mmap.mmap)


def named_by_loader_hooks(model: LightningModule) -> list[Any]:
    """Return the large attributes from which a module builds its loaders, unless its training step uses them too."""
    names = (_names_in(model.train_dataloader) | _names_in(model.val_dataloader)) - _names_in(model.training_step)
    held = [vars(model).get(name) for name in sorted(names)]
    return [each for each in held if _size_of(each) > _SMALL]


def _names_in(method: Any) -> set[str]:
    return set(method.__code__.co_names) if hasattr(method, "__code__") else set()


def _size_of(item: Any) -> int:
    if isinstance(item, list | dict):
        return len(item)
    size = item.numel() if isinstance(item, Tensor) else getattr(item, "size", 0)
    return size if isinstance(size, int) else 0


class DataState:
    """The state of some loaders, data sets and datamodules, as a part."""

    def __init__(self, *data: object) -> None:
        self._data = data

    def take(self) -> Contents:
        return _DataContents(self._data, set())

    def restore(self, saved: Contents) -> None:
        saved.put_back()


class _DataContents(Contents):
    DEPTH = 16
    MOST_ITEMS = 100

    def _remember(self, item: Any) -> list[Any]:
        if is_a(item, Trainer) or is_a(item, LightningModule) or _is_mapped(item):
            return []
        if isinstance(item, IOBase):
            with contextlib.suppress(OSError, ValueError):
                self.undo.append(functools.partial(_seek, item, item.tell()))
            return []
        if isinstance(item, Tensor) or type(item).__name__ == "ndarray":
            self._remember_array(item)
            return []
        if _size_of(item) > (_LONGEST_ORDER if isinstance(item, list) else _SMALL):
            return []
        if is_data(item) or _is_plain_iterator(item):
            inner = super()._remember(vars(item))
            self._remember_iterators(item)
            methods = (getattr(type(item), name, None) for name in _READING)
            return [*inner, *filter(None, methods)]
        if isinstance(item, FunctionType):
            return list(filter(is_a_generator, _used_by(item)))
        return super()._remember(item)

    def _remember_array(self, array: Any) -> None:
        is_tensor = isinstance(array, Tensor)
        if is_tensor and (type(array) is not Tensor or array.is_sparse or array.requires_grad):
            return
        is_order = array.ndim == 1 and "int" in str(array.dtype) and "8" not in str(array.dtype)
        if _size_of(array) <= (_LONGEST_ORDER if is_order else _SMALL) and "object" not in str(array.dtype):
            self.undo.append(functools.partial(_refill_array, array, array.clone() if is_tensor else array.copy()))

    def _remember_iterators(self, holder: object) -> None:
        """Let a stream get a new iterator at the present position, since none can be wound back."""
        for name, held in vars(holder).items() if isinstance(holder, IterableDataset | Sampler) else ():
            if isinstance(held, Iterator) and not isinstance(held, IOBase) and not _is_plain_iterator(held):
                self.undo.append(functools.partial(_renew, holder, name, at_same_position(held)))


def _used_by(function: FunctionType) -> list[Any]:
    """Return what a function closes over, and the globals that it names."""
    closed_over = [each for cell in function.__closure__ or () for each in held_by(cell)]
    return [*closed_over, *map(function.__globals__.get, function.__code__.co_names)]


def _is_plain_iterator(item: object) -> bool:
    """Say whether this is an iterator of the user's, whose position lies in its attributes."""
    is_torchs = type(item).__module__.startswith("torch")
    return isinstance(item, Iterator) and hasattr(item, "__dict__") and not is_torchs


def _seek(file: IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _refill_array(live: Any, saved: Any) -> None:
    is_changed = live.shape == saved.shape and bool(((live != saved) & (saved == saved)).any())
    if is_changed:  # Writing to memory that is mapped for reading would end the process.
        operator.setitem(live, ..., saved)


def _renew(holder: object, name: str, saved: Iterator[Any]) -> None:
    vars(holder)[name] = at_same_position(saved)


def at_same_position(source: Any) -> Any:
    """Return a second iterator over the same samples. Anything that starts again in `__iter__` is returned itself."""
    if not isinstance(source, Iterator) or _is_plain_iterator(source):
        return source
    within = list(reachable(source, lambda each: not isinstance(each, Iterator | tuple)))
    memo = {id(each): each for each in within if not isinstance(each, Iterator | tuple)}
    for cycle in (each for each in within if isinstance(each, itertools.cycle)):  # It adds to a list as it goes.
        memo |= {id(each): list(each) for each in held_by(cycle) if isinstance(each, list)}
    try:
        return copy.deepcopy(source, memo)
    except (NotImplementedError, TypeError):
        raise ValueError(
            f"The data comes from a {type(source).__name__} that can be read only once, so the trials would use it "
            "up. Give a DataLoader, or an iterable that starts again in each __iter__."
        ) from None
