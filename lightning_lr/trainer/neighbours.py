"""Lightning's other parts. They are known by class name, which `pytorch_lightning` shares."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.optim import Optimizer
from torch.optim.swa_utils import SWALR

from lightning_lr.trainer import internals


def is_a(thing: object, *class_names: str) -> bool:
    return any(cls.__name__ in class_names for cls in type(thing).__mro__)


def is_trial(trainer: Trainer) -> bool:
    """A `fast_dev_run` is cut short on purpose."""
    return bool(getattr(trainer, "fast_dev_run", False))


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    """Always a new list, because Lightning may be walking the old one."""
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def find(trainer: Trainer, class_name: str) -> Any:
    return next((callback for callback in callbacks_of(trainer) if is_a(callback, class_name)), None)


def place(trainer: Trainer, callback: Callback) -> None:
    """Put a callback ahead of those that read its values, restore groups or save its state."""
    present = callbacks_of(trainer)
    later = ("LearningRateMonitor", "BaseFinetuning", "Checkpoint")
    index = next((i for i, c in enumerate(present) if c is callback or is_a(c, *later)), len(present))
    others = [other for other in present if other is not callback]
    set_callbacks(trainer, [*others[:index], callback, *others[index:]])


def remove(trainer: Trainer, callback: Callback) -> None:
    set_callbacks(trainer, [other for other in callbacks_of(trainer) if other is not callback])


def index_of(trainer: Trainer, optimizer: Optimizer) -> int | None:
    """Where the Trainer holds an optimizer, which DeepSpeed may have wrapped."""
    for index, held in enumerate(trainer.optimizers):
        if held is optimizer or getattr(held, "optimizer", None) is optimizer:
            return index
    return None


def refuse_other_schedulers(trainer: Trainer, optimizers: list[Optimizer]) -> None:
    config = getattr(trainer.strategy, "config", None)
    if isinstance(config, dict) and config.get("scheduler"):
        raise ValueError(
            f"The DeepSpeed config has a scheduler ({config['scheduler'].get('type')}), which would fight "
            'ScheduleCallback for the rate. Remove "scheduler" from that config.'
        )
    for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
        index = index_of(trainer, scheduler.optimizer)
        if index is not None and trainer.optimizers[index] in optimizers:
            raise ValueError(
                f"The scheduler {type(scheduler).__name__} already sets this optimizer's rate, and would fight "
                "ScheduleCallback for it. Return only the optimizer from configure_optimizers."
            )


def swa_has_started(trainer: Trainer) -> bool:
    return any(isinstance(config.scheduler, SWALR) for config in trainer.lr_scheduler_configs)


def is_ramped_backbone(trainer: Trainer, group: dict[str, Any]) -> bool:
    """Whether this late group is the one that `BackboneFinetuning` adds and then ramps."""
    if find(trainer, "BackboneFinetuning") is None or not group["params"]:
        return False
    backbone = trainer.lightning_module.get_submodule("backbone")
    return any(parameter is group["params"][0] for parameter in backbone.parameters())


def groups_may_join(trainer: Trainer) -> bool:
    held = {id(p) for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]}
    return any(id(parameter) not in held for parameter in trainer.lightning_module.parameters())


def validate_aside(trainer: Trainer, epoch: int) -> None:
    """A validation outside Lightning's own order, which saves no checkpoint and stops no run."""
    left_out = ("Checkpoint", "EarlyStopping", "ProgressBar")
    internals.run_validation(trainer, [c for c in callbacks_of(trainer) if not is_a(c, *left_out)], epoch)
