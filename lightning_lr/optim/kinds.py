"""Recognizes the optimizers that need no decay, or no search, by what they have. None of them is imported."""

from collections.abc import Sequence
from typing import Any

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_lr.optim.snapshot import with_inner

_DISTANCE_ESTIMATES = ({"d", "growth_rate"}, {"d", "d0"}, {"reps_rel"})  # Of D-Adaptation, Prodigy and DoG.


def schedule_free(optimizers: Sequence[Optimizer]) -> list[Any]:
    """Return those optimizers or parts whose `train` and `eval` move the weights to and from their average."""
    switching = [each for each in with_inner(optimizers) if all(hasattr(each, name) for name in ("train", "eval"))]
    return [each for each in switching if hasattr(each, "train_mode") or "train_mode" in each.param_groups[0]]


def is_in_train_mode(optimizer: Any) -> bool:
    return bool(optimizer.param_groups[0].get("train_mode", getattr(optimizer, "train_mode", False)))


def finds_its_own_rate(group: dict[str, Any]) -> bool:
    return any(keys <= group.keys() for keys in _DISTANCE_ESTIMATES)


def is_a_placeholder(groups: list[dict[str, Any]], model: Any) -> bool:
    """Say whether the groups hold one dummy number while the model trains in its own way, as Pyro's models do."""
    held = sum(each.numel() for group in groups for each in group["params"] if not is_lazy(each))
    others = [each for each in model.parameters() if each.requires_grad and not is_lazy(each) and each.numel() > 1]
    return held == 1 and bool(others) and not model.automatic_optimization
