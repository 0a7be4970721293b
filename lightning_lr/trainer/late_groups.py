"""Groups added during a run. A new optimizer lacks them, and would refuse its saved state."""

from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_lr.trainer.saved import LateGroup


def describe(trainer: Trainer, launched_counts: list[int]) -> list[LateGroup]:
    names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()}
    return [
        LateGroup(
            number,
            index,
            [names.get(id(parameter), "") for parameter in group["params"]],
            [parameter.requires_grad for parameter in group["params"]],
        )
        for number, (optimizer, count) in enumerate(zip(trainer.optimizers, launched_counts, strict=True))
        for index, group in enumerate(optimizer.param_groups)
        if index >= count
    ]


def add_back_on_load(trainer: Trainer, late: list[LateGroup]) -> list[RemovableHandle]:
    """At the last moment, so that a user or `BaseFinetuning` who adds them back first is left alone."""
    return [
        optimizer.register_load_state_dict_pre_hook(partial(_add_back, trainer, own))
        for number, optimizer in enumerate(trainer.optimizers)
        if (own := [group for group in late if group.optimizer == number])
    ]


def _add_back(trainer: Trainer, late: list[LateGroup], optimizer: Optimizer, state: dict[str, Any]) -> None:
    parameters = dict(trainer.lightning_module.named_parameters())
    for group in late:
        if not set(group.parameters) <= parameters.keys():
            continue
        members = [parameters[name] for name in group.parameters]
        for parameter, trainable in zip(members, group.trainable, strict=False):
            parameter.requires_grad_(trainable)
        if len(optimizer.param_groups) == group.index:
            optimizer.add_param_group({"params": members})
