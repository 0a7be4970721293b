"""Calls back at the moments of a fit for which Lightning has no hook."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.patch import Patch


class SkipUpdate(Exception):
    """Leaves the optimizer's step before it has changed anything."""


def to_logging(
    trainer: Trainer,
    before_read: Callable[[], None],
    around_logging: Callable[[dict[str, Any]], AbstractContextManager[None]],
) -> Patch:
    """Call back before `callback_metrics` is read, and around each logging."""
    connector = trainer._logger_connector
    own_metrics: Any = type(connector).callback_metrics
    own_log_metrics = connector.log_metrics

    def callback_metrics(connector: object) -> Any:
        before_read()
        return own_metrics.fget(connector)

    def log_metrics(metrics: dict[str, Any], step: int | None = None) -> None:
        with around_logging(metrics):
            own_log_metrics(metrics, step)

    return Patch(connector, callback_metrics=property(callback_metrics), log_metrics=log_metrics)


def to_steps(
    trainer: Trainer,
    before_training_step: Callable[[], None],
    may_clip: Callable[[Optimizer], bool],
    after_update: Callable[[], None],
) -> Patch:
    """Call back after all hooks that come before `training_step`, before an update and after it.

    `may_clip` says whether the gradients may be clipped. It may also raise `SkipUpdate`.
    """
    plugin = trainer.precision_plugin
    own_context = plugin.train_step_context
    own_clipping = plugin._clip_gradients
    own_step = plugin.optimizer_step

    def train_step_context() -> Any:
        before_training_step()
        return own_context()

    def clip_gradients(model: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if may_clip(optimizer):
            own_clipping(model, optimizer, *args, **kwargs)

    def optimizer_step(*args: Any, **kwargs: Any) -> Any:
        try:
            result = own_step(*args, **kwargs)
        except SkipUpdate:
            if (scaler := internals.gradient_scaler(trainer)) is not None:  # It must forget that it has unscaled.
                scaler.update(float(scaler.scale(torch.ones((), device=trainer.strategy.root_device))))
            return None
        after_update()
        return result

    return Patch(
        plugin, train_step_context=train_step_context, _clip_gradients=clip_gradients, optimizer_step=optimizer_step
    )


def to_checkpoints(trainer: Trainer, before_checkpoint: Callable[[], None]) -> Patch:
    """Call back before any part of a checkpoint is collected."""
    connector = trainer._checkpoint_connector
    own_dump = connector.dump_checkpoint

    def dump_checkpoint(*args: Any, **kwargs: Any) -> Any:
        before_checkpoint()
        return own_dump(*args, **kwargs)

    return Patch(connector, dump_checkpoint=dump_checkpoint)
