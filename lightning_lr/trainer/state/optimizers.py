"""What an optimizer learns beside its state for each weight, such as the `d` in Prodigy's groups, as a part."""

from collections.abc import Container
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.optim.snapshot import with_inner
from lightning_lr.optim.tensors import on_host, put_back
from lightning_lr.trainer.options import specs_in

# A user or a scheduler may have changed these on purpose, so they never go back.
_SETTINGS = {"params", "param_names", "name", "part", "lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "lr_scale"}
_SETTINGS |= {"momentum", "max_momentum", "base_momentum", "betas", "weight_decay", "eps"}


class OptimizerExtras:
    """Copies that state to the host. A group that was added since keeps what it has."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def take(self) -> list[dict[str, Any]]:
        scheduled = self._scheduled_keys()
        taken = [
            {
                "groups": [_learnt_in(group, scheduled) for group in optimizer.param_groups],
                "state": _shared_state(optimizer),
                "attributes": _counters(optimizer),
            }
            for optimizer in with_inner(self._trainer.optimizers)
        ]
        return list(on_host(taken))

    def restore(self, saved: list[dict[str, Any]]) -> None:
        scheduled = self._scheduled_keys()
        for optimizer, own in zip(with_inner(self._trainer.optimizers), saved, strict=False):
            for group, earlier in zip(optimizer.param_groups, own["groups"], strict=False):
                _replace(group, _learnt_in(group, scheduled), _learnt_in(earlier, scheduled))
            _replace(optimizer.state, _shared_state(optimizer), own["state"])
            vars(optimizer).update(put_back(own["attributes"], _counters(optimizer), in_place=True))

    def _scheduled_keys(self) -> set[str]:
        names = [spec.rule.hyperparameter for _, spec in specs_in(self._trainer)]
        return {*names, *(name.rpartition(".")[0] for name in names)}


def _replace(holder: dict[Any, Any], live: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in live.keys() - saved.keys():
        del holder[key]
    holder.update(put_back(saved, live, in_place=False))  # Groups that were made from one default share a tensor.


def _learnt_in(group: dict[str, Any], scheduled: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _SETTINGS and key not in scheduled}


def _shared_state(optimizer: Optimizer) -> dict[str, Any]:
    state: dict[Any, Any] = optimizer.state
    return {key: value for key, value in state.items() if isinstance(key, str)}


def _counters(optimizer: Optimizer) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(optimizer).items() if name not in _SETTINGS}
    return {
        name: value for name, value in attributes.items() if type(value) in (int, float, Tensor) or name == "train_mode"
    }
