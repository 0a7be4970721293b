"""What the drop-in classes share, and how the callback learns their plan."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_lr.control.plateau import Plateau
from lightning_lr.optim.binding import GroupSelection
from lightning_lr.optim.scheduler import ScheduledLR
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.run import Span


@dataclass(frozen=True)
class Translation:
    schedule: Schedule
    plateau: Plateau | None = None
    groups: GroupSelection = None
    interval: str | None = None  # Set where the class's arguments decide it.

    def __repr__(self) -> str:
        return repr(self.schedule)


class _StandIn(torch.optim.SGD):
    """Given to a factory in place of the optimizer, which does not exist yet."""

    def __init__(self) -> None:
        super().__init__([torch.zeros(1)], lr=1.0)


class DropIn(ScheduledLR):
    """Base of the drop-in schedulers. As in the originals, loaded state brings its own settings."""

    def __init__(self, optimizer: Optimizer, translation: Translation, last_epoch: int = -1) -> None:
        self._translation = translation
        if isinstance(optimizer, _StandIn):
            return
        schedule, plateau, groups = translation.schedule, translation.plateau, translation.groups
        super().__init__(optimizer, schedule, plateau=plateau, groups=groups, on_change="keep")
        if last_epoch != -1:
            ScheduledLR.step(self, checks.whole_number("last_epoch", last_epoch) + 1)


def translate(factory: Callable[[Optimizer], Any]) -> Translation:
    """The plan of a function that builds a drop-in scheduler from an optimizer."""
    target = factory.func if isinstance(factory, functools.partial) else factory
    if isinstance(target, type) and not issubclass(target, DropIn):
        raise _foreign(target.__name__)
    try:
        scheduler = factory(_StandIn())
    except (TypeError, ValueError, KeyError) as error:
        if isinstance(target, type):
            raise
        raise _foreign(f"{checks.brief(factory)}, which failed with {error!r},") from error
    if not isinstance(scheduler, DropIn):
        raise _foreign(type(scheduler).__name__)
    return scheduler._translation


def _foreign(name: str) -> TypeError:
    return TypeError(
        f"{name} is neither a lightning_lr schedule nor a class of lightning_lr.compat. Use the native "
        "schedule, such as Cosine() for CosineAnnealingLR or Step(gamma, every) for StepLR (docs/migration.md "
        "has the table), or wrap a function of the step and the total in Function(...)."
    )


def per_unit_of_first_peak(span: Span) -> float:
    """Turns an absolute rate for the first group into a factor for all, which keeps their ratios."""
    if span.first_peak == 0:
        raise ValueError("The first group's rate is 0, so the others have no ratio to it: give it any rate above 0.")
    return 1 / span.first_peak
