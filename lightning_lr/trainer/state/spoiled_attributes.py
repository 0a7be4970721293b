"""Mends the plain attributes in which a bad batch has left NaN, such as a hidden state that is carried along."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lr.optim.tensors import tensors_in

_LONGEST = 1000  # Of a longer list, only so many of the last items are looked into.


class SpoiledAttributes:
    """Keeps only references, so taking it costs no copy. What holds NaN from the start holds it on purpose."""

    def __init__(self, model: nn.Module) -> None:
        self._holders = [vars(each) for each in model.modules() if _is_the_users(each) and not _is_a_metric(each)]
        values = [value for holder in self._holders for value in holder.values()]
        self._holders += [vars(each) for each in values if _is_the_users(each) and not isinstance(each, nn.Module)]
        self._on_purpose = {(id(each), name) for each in self._holders for name in each if _holds_nan(each[name])}

    def take(self) -> list[dict[str, Any]]:
        return [each.copy() for each in self._holders]

    def mend(self, saved: list[dict[str, Any]]) -> None:
        for holder, earlier in zip(self._holders, saved, strict=True):
            for name, value in list(holder.items()):
                if name not in _OF_TORCH and (id(holder), name) not in self._on_purpose:
                    _mend(holder, name, value, earlier)


_OF_TORCH = frozenset(vars(nn.Module()))


def _mend(holder: dict[str, Any], name: str, value: Any, earlier: dict[str, Any]) -> None:
    if name in earlier and earlier[name] is not value and not _is_finite(value) and _is_finite(earlier[name]):
        holder[name] = earlier[name]
        return
    while isinstance(value, list | deque) and _is_a_log(value):
        value.pop()
    if _holds_nan(value):  # It was changed in place, or was already spoiled.
        for tensor in _floating(value):
            tensor.data.nan_to_num_(0, 0, 0)


def _is_a_log(items: Any) -> bool:
    """Say whether a list ends with an item that is not finite, and is a record of single numbers."""
    return bool(items) and not _is_finite(items[-1]) and all(each.numel() == 1 for each in tensors_in(items[-1]))


def _floating(value: Any) -> list[Tensor]:
    tensors = tensors_in(value[-_LONGEST:] if type(value) is list else value, 3)
    return [
        each
        for each in tensors
        if type(each) is Tensor and each.is_floating_point() and each.layout == torch.strided and not each.is_meta
    ]


def _is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return all(bool(each.isfinite().all()) for each in _floating(value))


def _holds_nan(value: Any) -> bool:
    return any(bool(each.isnan().any()) for each in _floating(value))


def _is_the_users(item: object) -> bool:
    package = type(item).__module__.partition(".")[0]
    is_foreign = package in ("torch", "lightning", "pytorch_lightning", "lightning_lr", "builtins", "functools")
    return hasattr(item, "__dict__") and not is_foreign and not isinstance(item, torch.utils.data.Dataset | type)


def _is_a_metric(module: nn.Module) -> bool:
    return hasattr(type(module), "metric_state")
