"""Notices a scheduler that is stepped less often than its optimizer."""

import inspect
import weakref
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lr.control.plan import Plan
from lightning_lr.schedules import checks
from lightning_lr.schedules.decays import Constant

SEVERAL = 3  # An optimizer whose `step` calls its base class's counts each update twice.
_WITH_NO_STEP_AT_ALL = 20


class UpdateCounter:
    """Counts an optimizer's updates in `updates`. The scheduler reads and resets that count at each of its steps."""

    def __init__(self, optimizer: Optimizer, plan: Plan, *, watching: bool) -> None:
        self.updates = 0
        self.watching = watching
        self._needs_steps = plan.schedule != Constant()
        self._total_steps = plan.run.total_steps
        self._has_asked_lightning = False
        if watching and hasattr(optimizer, "_optimizer_step_post_hooks"):
            # Weakly, so that a scheduler which was dropped says nothing.
            optimizer.register_step_post_hook(partial(_count, weakref.ref(self)))

    def count(self) -> None:
        self.updates += 1
        if self.watching and self._needs_steps:
            if not self._has_asked_lightning:
                self._has_asked_lightning = True
                self._compare_with_lightning()
            if self.updates >= _WITH_NO_STEP_AT_ALL:
                self.warn()

    def _compare_with_lightning(self) -> None:
        """Refuse a scheduler whose length is in epochs while Lightning steps it at each update, and the reverse."""
        trainer = _running_trainer()
        if trainer is None or not _steps_by_itself(trainer.lightning_module):
            return
        configs = [each for each in trainer.lr_scheduler_configs if getattr(each.scheduler, "_counter", None) is self]
        by_epoch = any(config.interval == "epoch" for config in configs)
        by_update = any(config.interval == "step" and config.frequency == 1 for config in configs)
        total = self._total_steps
        if by_epoch and total is not None and total <= trainer.max_epochs:
            self.watching = False
        elif by_epoch and trainer.num_training_batches > trainer.accumulate_grad_batches:
            raise ValueError(
                "Lightning steps this ScheduledLR once an epoch, but its schedule counts updates. Use "
                'ScheduleCallback or with_schedule, or return {"scheduler": scheduler, "interval": "step"}. If '
                "its lengths are epochs, pass total_steps=trainer.max_epochs."
            )
        elif by_update and total and total == trainer.max_epochs and trainer.estimated_stepping_batches >= 2 * total:
            raise ValueError(
                f"This ScheduledLR ends after {total} updates, which is the run's number of epochs. Pass "
                'total_steps=trainer.estimated_stepping_batches, or return it with "interval": "epoch".'
            )

    def warn(self) -> None:
        if self.watching:
            self.watching = False
            checks.warn(
                "The optimizer has made several updates with no call of ScheduledLR.step() between them, so the "
                "schedule falls behind. Call it after each update, or in Lightning use ScheduleCallback, which also "
                "reads the metric. If you mean to step once an epoch, call step(epoch)."
            )


def _count(reference: "weakref.ref[UpdateCounter]", *args: Any) -> None:
    if not torch.compiler.is_compiling() and (counter := reference()) is not None:
        counter.count()


def _running_trainer() -> Any:
    """Return the Trainer whose loop has led to this call, if any. Lightning tells a scheduler nothing of it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "run" and hasattr(loop := frame.f_locals.get("self"), "epoch_progress"):
            return loop.trainer  # type: ignore[union-attr]
        frame = frame.f_back
    return None


def _steps_by_itself(module: Any) -> bool:
    """Say whether Lightning steps the module's schedulers, and does so in its own way."""
    has_own_way = module.lr_scheduler_step.__qualname__ != "LightningModule.lr_scheduler_step"
    return bool(module.automatic_optimization) and not has_own_way
