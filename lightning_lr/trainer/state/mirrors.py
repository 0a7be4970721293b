"""Finds the copies of the weights that callbacks keep without naming them, and which of those move with training."""

import math
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_lr.optim.tensors import local, tensors_in
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.options import RuleOptions

Place = tuple[Any, str]
"""An object, and the name of one of its attributes."""

_SAMPLED = 8  # Tensors.


class Mirrors:
    """Tells an average from a copy of the best weights: when an average changes, it is not to the model's weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._sums: dict[str, list[float]] = {}
        self.moving: set[str] = set()  # The titles of the callbacks that keep an average.

    def places(self) -> dict[str, Place]:
        """Return each attribute that holds a tensor for every trained weight. Its key begins with the title."""
        found: dict[str, Place] = {}
        for title, callback in self._undeclared().items():
            helpers = {f"{title}.{name}": each for name, each in vars(callback).items() if _is_a_helper(each)}
            for prefix, holder in ({title: callback} | helpers).items():
                found |= {
                    f"{prefix}.{name}": (holder, name) for name, each in vars(holder).items() if self._mirrors(each)
                }
        return found

    def _undeclared(self) -> dict[str, Callback]:
        titled: dict[str, Callback] = {}
        for callback in other_callbacks.callbacks_of(self._trainer):
            is_ours = type(callback).__module__.startswith("lightning_lr.") or internals.is_lightnings(type(callback))
            if not is_ours and other_callbacks.declared_state(callback) is None:
                title = type(callback).__name__
                titled[title + "'" * sum(other.rstrip("'") == title for other in titled)] = callback
        return titled

    def _trained(self) -> list[Tensor]:
        weights = self._trainer.lightning_module.parameters()
        return [each for each in weights if each.requires_grad and not is_lazy(each)]

    def _copies_in(self, value: object) -> list[Tensor]:
        tensors = list(value.parameters()) if isinstance(value, nn.Module) else tensors_in(value, 3)
        own = set(self._trainer.lightning_module.parameters()) if tensors else set()
        return [each for each in tensors if each not in own and not is_lazy(each) and each.is_floating_point()]

    def _mirrors(self, value: object) -> bool:
        if not (shapes := {each.shape for each in self._copies_in(value)}):
            return False
        wanted = {each.shape for each in self._trained() if each.numel() > 1}
        return bool(wanted) and (wanted <= shapes or self._shape_as_one_vector() in shapes)

    def _shape_as_one_vector(self) -> tuple[int]:
        return (sum(each.numel() for each in self._trained()),)

    def is_moving(self, key: str) -> bool:
        return key.partition(".")[0] in self.moving

    def look(self) -> None:
        """Note which mirrors have moved. Call it before the update that follows any copy of the model."""
        unknown = {key: place for key, place in self.places().items() if not self.is_moving(key)}
        for key, place in unknown.items():
            copies = self._copies_in(getattr(*place))
            sums = _sums(copies[-_SAMPLED:])
            earlier = self._sums.get(key, sums)
            self._sums[key] = sums
            if (sums != earlier or math.isnan(sum(sums))) and not self._equals_the_model(copies):
                self.moving.add(title := key.partition(".")[0])
                self._go_ahead_of(self._undeclared()[title])

    def _go_ahead_of(self, callback: Callback) -> None:
        """Let the rules restore the best weights before this callback swaps its average out of the model."""
        callbacks = other_callbacks.callbacks_of(self._trainer)
        index = callbacks.index(callback)
        rules = [each for each in callbacks[index:] if isinstance(each, RuleOptions)]
        others = [each for each in callbacks[index:] if each not in rules]
        other_callbacks.set_callbacks(self._trainer, [*callbacks[:index], *rules, *others])

    def _equals_the_model(self, copies: list[Tensor]) -> bool:
        sampled = self._trained()[-_SAMPLED:]
        if copies[-1].shape == self._shape_as_one_vector():
            pieces = torch.split(copies[-1], [each.numel() for each in self._trained()])
            copies = [piece.view(each.shape) for piece, each in zip(pieces, self._trained(), strict=True)]
        return all(any(_are_equal(weight, each) for each in copies if each.shape == weight.shape) for weight in sampled)


def _is_a_helper(value: object) -> bool:
    is_foreign = type(value).__module__.startswith(("torch.", "lightning", "pytorch_lightning", "builtins"))
    return hasattr(value, "__dict__") and not (is_foreign or isinstance(value, nn.Module | Trainer | type))


@torch.no_grad()
def _sums(tensors: list[Tensor]) -> list[float]:
    return [float(local(each).float().sum()) for each in tensors]


@torch.no_grad()
def _are_equal(weight: Tensor, copy: Tensor) -> bool:
    return torch.equal(local(weight).to(copy.device, copy.dtype), local(copy))
