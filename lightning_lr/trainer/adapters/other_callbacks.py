"""Finds and uses Lightning's other callbacks and classes, under both of the names that Lightning is installed as."""

import functools
import importlib
from typing import Any, TypeGuard, TypeVar

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import XLAAccelerator
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    Checkpoint,
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
    Timer,
)
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.optim import Optimizer

from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.schedules.run import Run
from lightning_lr.trainer.adapters import internals

T = TypeVar("T")


@functools.cache
def under_both_names(cls: type) -> tuple[type, ...]:
    """Return a class of `lightning.pytorch`, and its twin in `pytorch_lightning` if that is installed."""
    if not cls.__module__.startswith("lightning.pytorch"):
        return (cls,)
    try:
        twin = importlib.import_module(cls.__module__.replace("lightning.pytorch", "pytorch_lightning", 1))
    except ImportError:
        return (cls,)
    return cls, getattr(twin, cls.__name__)


def is_a(thing: object, cls: type[T]) -> TypeGuard[T]:
    return isinstance(thing, under_both_names(cls))  # type: ignore[arg-type]


def is_dev_run(trainer: Trainer) -> bool:
    """Say whether this is a `fast_dev_run`, which is cut short on purpose."""
    return bool(getattr(trainer, "fast_dev_run", False))


def validates(trainer: Trainer) -> bool:
    batches = trainer.num_val_batches  # It is empty until the loaders are first needed.
    return trainer.enable_validation and (not batches or sum(batches) > 0)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    """Replace the Trainer's callbacks. Give a new list, because Lightning may be iterating over the old one."""
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def find_all(trainer: Trainer, cls: type[T]) -> list[T]:
    return [callback for callback in callbacks_of(trainer) if is_a(callback, cls)]


def find(trainer: Trainer, cls: type[T]) -> T | None:
    return next(iter(find_all(trainer, cls)), None)


def max_time(trainer: Trainer) -> float | None:
    timer = find(trainer, Timer)
    left = None if timer is None else timer.time_remaining()
    return None if timer is None or left is None else round(left + timer.time_elapsed(), 3)


def fewest_steps(trainer: Trainer, run: Run) -> int:
    """Return the steps before which the Trainer does not stop. Epochs count only if their size is known."""
    min_epochs = trainer.min_epochs or 0
    by_epochs = int(run.step_at(min_epochs)) if run.epoch_sizes else 0
    return max(int(trainer.min_steps or 0), by_epochs)


def describe_minimum(trainer: Trainer) -> str:
    return f"The Trainer will not stop before min_steps={trainer.min_steps} and min_epochs={trainer.min_epochs}"


def find_swa(trainer: Trainer) -> StochasticWeightAveraging | None:
    return find(trainer, StochasticWeightAveraging)


def place(trainer: Trainer, callback: Callback) -> None:
    """Put a callback ahead of those that read its values, restore groups, save its state or average the weights."""
    present = callbacks_of(trainer)
    index = next((i for i, other in enumerate(present) if other is callback or _comes_later(other)), len(present))
    others = [other for other in present if other is not callback]
    set_callbacks(trainer, [*others[:index], callback, *others[index:]])


def _comes_later(callback: Callback) -> bool:
    if any(is_a(callback, cls) for cls in (LearningRateMonitor, BaseFinetuning, EarlyStopping, Checkpoint)):
        return True
    # An average replaces the weights in `on_train_end`. SWA must first have the chance to take the rate over.
    return bool(declared_state(callback)) and not is_a(callback, StochasticWeightAveraging)


def declared_state(callback: Callback) -> Any:
    """Return the names of the attributes in which a callback keeps training state, or None if it has not said."""
    return getattr(callback, "training_state", internals.state_of_average(callback))


def ranks_checkpoints(trainer: Trainer) -> bool:
    """Say whether a callback may keep checkpoints by a score. Of a class that is not Lightning's, we cannot know."""
    return any(not is_a(saver, ModelCheckpoint) or is_ranked(saver) for saver in find_all(trainer, Checkpoint))


def is_ranked(saver: ModelCheckpoint) -> bool:
    return saver.monitor not in (None, "step", "epoch")


def remove(trainer: Trainer, callback: Callback) -> None:
    set_callbacks(trainer, [other for other in callbacks_of(trainer) if other is not callback])


def index_of(trainer: Trainer, optimizer: Optimizer) -> int | None:
    """Return the index of an optimizer in the Trainer, also if DeepSpeed has wrapped it."""
    for index, held in enumerate(trainer.optimizers):
        if held is optimizer or getattr(held, "optimizer", None) is optimizer:
            return index
    return None


def swa_has_started(trainer: Trainer) -> bool:
    swa = find_swa(trainer)
    return swa is not None and internals.has_taken_over(swa, trainer)


def is_ramped_backbone(trainer: Trainer, group: dict[str, Any]) -> bool:
    """Say whether this late group is the one that `BackboneFinetuning` adds and then ramps."""
    if find(trainer, BackboneFinetuning) is None or not group["params"]:
        return False
    backbone = trainer.lightning_module.get_submodule("backbone")
    return any(parameter is group["params"][0] for parameter in backbone.parameters())


def held_parameters(trainer: Trainer) -> set[int]:
    return set(map(id, parameters_of(*trainer.optimizers)))


def groups_may_join(trainer: Trainer) -> bool:
    held = held_parameters(trainer)
    in_optimizer = [id(parameter) in held for parameter in trainer.lightning_module.parameters()]
    return any(in_optimizer) and not all(in_optimizer)  # DeepSpeed's holds only copies, and takes no further group.


def user_has_hook(trainer: Trainer, hook: str) -> bool:
    """Say whether the module, or a callback that is neither Lightning's nor ours, defines a hook."""
    parts = trainer.lightning_module, *callbacks_of(trainer)
    owners = [getattr(each, hook).__module__ or "" for each in parts if hasattr(each, hook)]
    return any(not owner.startswith(("lightning.", "pytorch_lightning.", "lightning_lr.")) for owner in owners)


def hold_early_stopping(trainer: Trainer) -> None:
    """Keep `EarlyStopping` from ending the run at its next check, unless its metric is no longer finite."""
    for stopper in find_all(trainer, EarlyStopping):
        stopper.wait_count = min(stopper.wait_count, stopper.patience - 2)


def refuse_hidden_state(trainer: Trainer, feature: str) -> None:
    """Refuse a feature that needs the gradients or the optimizer's state, under a strategy that hides them."""
    if is_a(trainer.strategy, DeepSpeedStrategy) or is_a(trainer.accelerator, XLAAccelerator):
        raise ValueError(
            f"{feature} does not work under {type(trainer.strategy).__name__}, which keeps the gradients and the "
            "optimizer's state to itself. Use ddp or FSDP2, or leave it out."
        )


def chooses_a_rule(callback: Callback) -> bool:
    return getattr(callback, "chooses_a_rule", False)


def put_first(trainer: Trainer, callback: Callback) -> None:
    """Put a callback ahead of all others, except those that choose a rule."""
    others = [other for other in callbacks_of(trainer) if other is not callback]
    ahead = list(filter(chooses_a_rule, others))
    set_callbacks(trainer, [*ahead, callback, *(other for other in others if not chooses_a_rule(other))])


def own_attributes(callback: Callback, leave_out: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return what a pickle of a callback should hold. Lightning adds two methods, which hold the whole model."""
    return {name: value for name, value in vars(callback).items() if name not in ("log", "log_dict", *leave_out)}
