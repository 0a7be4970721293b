"""Counts the samples or tokens of a batch. A count on a device stays there."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor

from lightning_lr.control.budget import Budget
from lightning_lr.schedules import checks, functions


def describe(budget: Budget) -> str:
    if budget.count is not None:
        return f"{budget._unit}s are counted by {functions.name_of(budget.count)}"
    return {
        "sample": "samples are counted as Lightning counts a batch",
        "token": "tokens are the sum of attention_mask, else the size of input_ids or of the first integer tensor",
        "second": "time is that spent in training and its validations",
    }[budget._unit]


def count(budget: Budget, batch: Any) -> float | Tensor:
    counter: Callable[[Any], Any] = budget.count or (_tokens if budget._unit == "token" else _samples)
    counted = counter(batch)
    if isinstance(counted, Tensor) and counted.numel() == 1:
        if counted.device.type != "cpu":
            return counted.detach().reshape(())
        counted = counted.item()
    if isinstance(counted, bool) or not isinstance(counted, numbers.Real) or not 0 <= counted < float("inf"):  # type: ignore[operator]
        what = (
            f"count returned {checks.brief(counted)} for"
            if budget.count
            else f"The {budget._unit}s cannot be counted in"
        )
        raise ValueError(
            f"{what} a batch of type {type(batch).__name__}. Give Budget({budget.amount!r}, count=function), where "
            "the function takes a batch and returns one number."
        )
    return counted  # type: ignore[return-value]


def _samples(batch: Any) -> int | None:
    try:
        return extract_batch_size(batch)
    except Exception:  # Lightning's own error would name `self.log`.
        return None


def _tokens(batch: Any) -> int | Tensor | None:
    named = list(_tensors(batch))
    # A mask of more dimensions says which token sees which, and not which are padding.
    if masks := [tensor for name, tensor in named if name == "attention_mask" and tensor.ndim <= 2]:
        return sum((mask.count_nonzero() for mask in masks[1:]), masks[0].count_nonzero())
    if ids := [tensor for name, tensor in named if name == "input_ids"]:
        return sum(tensor.numel() for tensor in ids)
    integers = (t for _, t in named if not (t.is_floating_point() or t.is_complex() or str(t.dtype) == "torch.bool"))
    return next((tensor.numel() for tensor in integers), None)


def _tensors(item: Any, name: object = None) -> Iterator[tuple[object, Tensor]]:
    if isinstance(item, Tensor):
        yield name, item
    elif isinstance(item, Mapping) or is_dataclass(item) or hasattr(item, "_asdict"):
        fields = item if isinstance(item, Mapping) else item._asdict() if isinstance(item, tuple) else vars(item)  # type: ignore[attr-defined]
        for key, inner in fields.items():
            yield from _tensors(inner, key)
    elif isinstance(item, list | tuple):
        for inner in item:
            yield from _tensors(inner, name)
