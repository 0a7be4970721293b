"""Finds the samples and the tokens in the batches of one loader, and refuses to guess."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

Path = tuple[Any, ...]
"""The keys, indices and attribute names that lead to a part of a batch."""

_MOST_FIELDS = 4  # A list of more images than this is a list of samples, and not of fields such as (input, target).
_CHANNELS = (1, 3, 4)
_DEEPEST = 8  # Levels of nesting that are searched.


class UnclearCountError(Exception):
    pass


class _Size(NamedTuple):
    """One way to read the size of a batch."""

    path: Path
    size: int
    is_plain: bool  # False for the length of a list that may as well hold fields.


class BatchReader:
    """Reads the size of each batch. Where the loader has a batch size, that decides between several readings."""

    def __init__(self, loader: Any, path: Path) -> None:
        self._prefix = path
        size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or getattr(
            loader, "batch_size", None
        )
        self._batch_size = size if isinstance(size, int) else None
        self._stacks = self._batch_size is not None and getattr(loader, "collate_fn", None) is default_collate
        self._confirmed: Path | None = None  # The part whose length was the loader's batch size.
        self.explanation = ""

    def samples(self, batch: Any) -> int:
        if self._confirmed is not None:
            with contextlib.suppress(AttributeError, LookupError, TypeError):  # This batch is of another kind.
                return _length(_part(batch, self._confirmed))
        found = self._choose(batch)
        name = self._name(found.path)
        self.explanation = name if found.path[-1:] == ("num_graphs",) else f"the length of {name}"
        return found.size

    def _choose(self, batch: Any) -> _Size:
        sizes = list(self._sizes(batch, ()))
        plain = [each for each in sizes if each.is_plain]
        for found in (*plain, *sizes):
            if found.size == self._batch_size:
                self._confirmed = found.path
                return found
        if not plain:
            raise UnclearCountError("it holds no tensor")
        if other := next((each for each in plain if each.size != plain[0].size), None):
            first = self._name(plain[0].path)
            second = self._name(other.path)
            raise UnclearCountError(f"{first} has {plain[0].size} entries, and {second} has {other.size}")
        if any(each.size > _MOST_FIELDS and _are_alike(_part(batch, each.path)) for each in sizes if not each.is_plain):
            raise UnclearCountError("it has a list of like tensors, which may be samples or fields")
        return plain[0]

    def _sizes(self, item: Any, path: Path) -> Iterator[_Size]:
        if isinstance(getattr(item, "num_graphs", None), int):
            yield _Size((*path, "num_graphs"), item.num_graphs, True)
        elif hasattr(item, "shape") and not isinstance(item, Mapping):
            if len(item.shape) or not path:
                yield _Size(path, _length(item), True)
        elif self._lists_samples(item):
            yield _Size(path, len(item), True)
        elif len(path) < _DEEPEST:
            if type(item) in (list, tuple) and not self._stacks:
                yield _Size(path, len(item), False)
            for key, inner in _fields(item):
                yield from self._sizes(inner, (*path, key))

    def _lists_samples(self, item: Any) -> bool:
        """Say whether this is plainly a list with one entry for each sample: texts, or images."""
        if type(item) not in (list, tuple) or not item:
            return False
        if all(isinstance(each, str) for each in item):
            return True
        are_images = _are_alike(item) and all(each.ndim == 3 and len(each) in _CHANNELS for each in item)
        if self._batch_size is None:
            return are_images and len(item) > _MOST_FIELDS
        return are_images and not self._stacks and self._batch_size not in {len(item[0])} - {len(item)}

    def tokens(self, batch: Any) -> int | Tensor:
        named = list(_tensors(batch, ()))
        # A mask of more dimensions says which token sees which, and not which tokens are padding.
        if masks := [(path, each) for path, each in named if "attention_mask" in path and each.ndim <= 2]:
            self.explanation = f"the sum of {self._name(masks[0][0])}{' and others' * (len(masks) > 1)}"
            return sum((mask.count_nonzero() for _, mask in masks[1:]), masks[0][1].count_nonzero())
        ids = [(path, each) for path, each in named if "input_ids" in path] or self._unnamed_ids(batch, named)
        self.explanation = f"the size of {self._name(ids[0][0])}{' and others' * (len(ids) > 1)}"
        return sum(each.numel() for _, each in ids)

    def _unnamed_ids(self, batch: Any, named: list[tuple[Path, Tensor]]) -> list[tuple[Path, Tensor]]:
        """Return the first integer tensor. If that is one sample of a list, return those of all the samples."""
        integers = [(p, t) for p, t in named if not (t.is_floating_point() or t.is_complex() or t.dtype == torch.bool)]
        if not integers:
            raise UnclearCountError("it holds no integer tensor")
        path, first = integers[0]
        for depth in range(len(path) if first.ndim <= 1 and not self._stacks else 0):
            holder = _part(batch, path[:depth])
            if type(holder) in (list, tuple) and (len(holder) > _MOST_FIELDS or len(holder) == self._batch_size):
                self._confirmed = path[:depth]
            if self._confirmed == path[:depth]:
                return [(p, t) for p, t in integers if (p[:depth], p[depth + 1 :]) == (path[:depth], path[depth + 1 :])]
        return integers[:1]

    def _name(self, path: Path) -> str:
        return "batch" + "".join(
            ".num_graphs" if key == "num_graphs" else f"[{key!r}]" for key in (*self._prefix, *path)
        )


def _length(item: Any) -> int:
    if isinstance(item, int):
        return item
    return (item.shape[0] if len(item.shape) else 1) if hasattr(item, "shape") else len(item)


def _are_alike(items: Any) -> bool:
    return all(isinstance(each, Tensor) for each in items) and len({(each.dtype, each.ndim) for each in items}) == 1


def _part(item: Any, path: Path) -> Any:
    for key in path:
        item = item[key] if isinstance(item, Mapping) or isinstance(key, int) else getattr(item, key)
    return item


def _fields(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, Mapping):
        return list(item.items())
    if dataclasses.is_dataclass(item):
        return [(field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)]
    if isinstance(item, list | tuple):
        return list(item._asdict().items() if hasattr(item, "_asdict") else enumerate(item))
    names = [*getattr(item, "__dict__", ()), *getattr(item, "__slots__", ())]
    return [(name, getattr(item, name, None)) for name in names if not name.startswith("_")]


def _tensors(item: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(item, Tensor):
        yield path, item
    elif len(path) < _DEEPEST:
        for key, inner in _fields(item):
            yield from _tensors(inner, (*path, key))
