"""Decides which of the user's callbacks run in a rehearsal."""

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    Checkpoint,
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelPruning,
    ProgressBar,
    StochasticWeightAveraging,
    Timer,
)

from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.options import RuleOptions
from lightning_lr.trainer.rehearsal import writers

_SHAPE_THE_PLAN = (GradientAccumulationScheduler, Timer, StochasticWeightAveraging, BaseFinetuning)


def shapes_the_plan(callback: Callback) -> bool:
    is_ours = isinstance(callback, RuleOptions) or other_callbacks.chooses_a_rule(callback)
    return is_ours or any(is_a(callback, cls) for cls in _SHAPE_THE_PLAN)


def changes_training(callback: Callback) -> bool:
    """Say whether a callback is known to change training, before any step has shown it."""
    if shapes_the_plan(callback):
        return True
    if hasattr(callback, "in_trials"):
        return bool(callback.in_trials)
    if is_a(callback, ModelPruning) or other_callbacks.declared_state(callback):
        return True
    if is_a(callback, LambdaCallback):
        return writers.hooks_write(callback)
    return _is_the_users(callback) and writers.writes(callback.__class__)  # type: ignore[arg-type]


def is_in_doubt(callback: Callback) -> bool:
    """Say whether a callback is left out of trials only because nothing shows that it changes training."""
    return _is_the_users(callback) and not hasattr(callback, "in_trials") and not changes_training(callback)


def _is_the_users(callback: Callback) -> bool:
    if is_a(callback, Checkpoint) or is_a(callback, ProgressBar):
        return False
    is_ours = type(callback).__module__.startswith("lightning_lr.")
    return is_a(callback, LambdaCallback) or not (is_ours or internals.is_lightnings(type(callback)))
