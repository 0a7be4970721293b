"""Counts the samples or tokens of a batch. A count on a device stays there."""

import numbers
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lr.control.budget import Budget
from lightning_lr.schedules import checks, functions
from lightning_lr.trainer.budget.batches import BatchReader, UnclearCountError
from lightning_lr.trainer.reporter import has_told, say_once


def describe(budget: Budget) -> str:
    if budget.count is not None:
        return f"{budget._unit}s are counted by {functions.name_of(budget.count)}"
    return {
        "sample": "samples are counted by the size of each batch",
        "token": "tokens are the sum of attention_mask, else the size of input_ids or of the first integer tensor",
        "second": "time is that spent in training and its validations",
    }[budget._unit]


class Counter:
    """Counts the training batches of one fit, and says what it has counted in the first."""

    def __init__(self, trainer: Trainer, budget: Budget) -> None:
        self._trainer = trainer
        self._budget = budget
        self._topic = f"count of {budget!r}"
        self._loaders: Any = None
        self._readers: dict[tuple[Any, ...], BatchReader] = {}  # By the keys that lead to a loader.

    def count(self, batch: Any) -> float | Tensor:
        budget = self._budget
        try:
            counted = self._checked(budget.count(batch) if budget.count else self._by_default(batch))
        except UnclearCountError as error:
            raise ValueError(
                f"The {budget._unit}s cannot be counted in a batch of type {type(batch).__name__}: {error}. Give "
                f"Budget({budget.amount!r}, count=function), where the function takes a batch and returns one number."
            ) from None
        if not has_told(self._trainer, self._topic):
            how = " plus ".join(reader.explanation for reader in self._readers.values()) or "the result of count="
            line = f"The first batch counts as {float(counted):.15g} {budget._unit}s, which is {how}."
            say_once(self._trainer, line, self._topic)
        return counted

    def _by_default(self, batch: Any) -> Any:
        loaders = self._trainer.train_dataloader
        if loaders is not self._loaders:
            self._loaders = loaders
            self._readers = {}
        return self._of_part(batch, loaders, ())

    def _of_part(self, batch: Any, loaders: Any, path: tuple[Any, ...]) -> Any:
        """Count a batch. The batch of several loaders has the same shape as their collection, and its parts add up."""
        if keys := _keys_of_loaders(batch, loaders):
            return sum(self._of_part(batch[key], loaders[key], (*path, key)) for key in keys if batch[key] is not None)
        if path not in self._readers:
            self._readers[path] = BatchReader(loaders, path)
        return (
            self._readers[path].tokens(batch) if self._budget._unit == "token" else self._readers[path].samples(batch)
        )

    @staticmethod
    def _checked(counted: Any) -> float | Tensor:
        if isinstance(counted, Tensor) and counted.numel() == 1:
            if counted.device.type != "cpu":
                wide = torch.float32 if counted.is_floating_point() else torch.int64  # Sums in 16 bits go wrong.
                return counted.detach().reshape(()).to(torch.promote_types(counted.dtype, wide), copy=True)
            counted = counted.item()
        if isinstance(counted, bool) or not isinstance(counted, numbers.Real) or not 0 <= counted < float("inf"):  # type: ignore[operator]
            raise UnclearCountError(f"count returned {checks.brief(counted)}")
        return counted  # type: ignore[return-value]


def _keys_of_loaders(batch: Any, loaders: Any) -> list[Any]:
    """Return the keys under which several loaders, and their parts of the batch, are held. For one loader, none."""
    if isinstance(loaders, dict) and isinstance(batch, dict) and loaders.keys() == batch.keys():
        return list(loaders)
    are_alike = isinstance(loaders, list | tuple) and isinstance(batch, list | tuple) and len(loaders) == len(batch)
    return list(range(len(loaders))) if are_alike else []
