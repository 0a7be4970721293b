"""Notices a scheduler that is stepped less often than its optimizer."""

import weakref
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lr.schedules import checks

SEVERAL = 3  # An optimizer whose `step` calls its base class's counts each update twice.
_WITH_NO_STEP_AT_ALL = 20


class UpdateCounter:
    """Counts an optimizer's updates in `updates`. The scheduler reads and resets that count at each of its steps."""

    def __init__(self, optimizer: Optimizer, *, watching: bool, needs_steps: bool) -> None:
        self.updates, self.watching, self._needs_steps = 0, watching, needs_steps
        if watching and hasattr(optimizer, "_optimizer_step_post_hooks"):
            # Weakly, so that a scheduler which was dropped says nothing.
            optimizer.register_step_post_hook(partial(_count, weakref.ref(self)))

    def warn(self) -> None:
        if self.watching:
            self.watching = False
            checks.warn(
                "The optimizer has made several updates with no call of ScheduledLR.step() between them, so the "
                "schedule falls behind. Lightning steps a scheduler once an epoch, and feeds it no metric: use "
                'ScheduleCallback or with_schedule, or return {"scheduler": scheduler, "interval": "step"}. If you '
                "mean to step once an epoch, call step(epoch)."
            )


def _count(reference: "weakref.ref[UpdateCounter]", *args: Any) -> None:
    if not torch.compiler.is_compiling() and (counter := reference()) is not None:
        counter.updates += 1
        if counter.updates >= _WITH_NO_STEP_AT_ALL and counter._needs_steps:
            counter.warn()
