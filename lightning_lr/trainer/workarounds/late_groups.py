"""Lightning cannot resume a run in which a parameter group was added: the new optimizer refuses the saved state.

Only `BaseFinetuning` adds its own groups back. Seen from Lightning 2.4 to 2.6.6.
"""

from collections.abc import Container

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.control.plan import Place
from lightning_lr.trainer.checkpoint import LateGroup


def describe(trainer: Trainer, launched_counts: list[int], known_as_late: Container[Place]) -> list[LateGroup]:
    late = {
        (number, index): group["params"]
        for number, (optimizer, count) in enumerate(zip(trainer.optimizers, launched_counts, strict=False))
        for index, group in enumerate(optimizer.param_groups)
        if index >= count or (number, index) in known_as_late
    }
    names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()} if late else {}
    return [
        LateGroup(place, [names.get(id(each), "") for each in members], [each.requires_grad for each in members])
        for place, members in late.items()
    ]


def add_back(trainer: Trainer, optimizer: Optimizer, late: list[LateGroup]) -> None:
    """Add the saved late groups that nobody else has added. Call it just before the optimizer loads its state."""
    parameters, number = dict(trainer.lightning_module.named_parameters()), trainer.optimizers.index(optimizer)
    for group in late:
        if group.place[0] != number or not set(group.parameters) <= parameters.keys():
            continue
        members = [parameters[name] for name in group.parameters]
        for parameter, trainable in zip(members, group.trainable, strict=False):
            parameter.requires_grad_(trainable)
        if len(optimizer.param_groups) == group.place[1]:
            optimizer.add_param_group({"params": members})
