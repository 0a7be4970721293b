"""Lightning cannot resume a run in which a parameter group was added: the new optimizer refuses the saved state.

Only `BaseFinetuning` adds its own groups back. Seen from Lightning 2.4 to 2.6.6.
"""

from collections.abc import Container
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.control.fields import Fields
from lightning_lr.control.plan import Place


def save(trainer: Trainer, launched_counts: list[int], known_as_late: Container[Place]) -> dict[str, Any]:
    """Return the groups that were added during the run, with the names of their parameters."""
    late = {
        (number, index): group["params"]
        for number, (optimizer, count) in enumerate(zip(trainer.optimizers, launched_counts, strict=False))
        for index, group in enumerate(optimizer.param_groups)
        if index >= count or (number, index) in known_as_late
    }
    names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()} if late else {}
    groups = [
        {
            "optimizer": number,
            "index": index,
            "parameters": [names.get(id(each), "") for each in members],
            "trainable": [each.requires_grad for each in members],
        }
        for (number, index), members in late.items()
    ]
    return {"late_groups": groups}


def load(loop: Fields) -> dict[Place, Fields]:
    return {(group.count("optimizer"), group.count("index")): group for group in loop.sections("late_groups")}


def add_back(trainer: Trainer, optimizer: Optimizer, loop: Fields) -> None:
    """Add the saved late groups that nobody else has added. Call it just before the optimizer loads its state."""
    parameters = dict(trainer.lightning_module.named_parameters())
    for (number, index), group in load(loop).items():
        names = group.items("parameters")
        if number != trainer.optimizers.index(optimizer) or not set(names) <= parameters.keys():
            continue
        members = [parameters[name] for name in names]
        for parameter, trainable in zip(members, group.items("trainable"), strict=False):
            parameter.requires_grad_(trainable)
        if len(optimizer.param_groups) == index:
            optimizer.add_param_group({"params": members})
