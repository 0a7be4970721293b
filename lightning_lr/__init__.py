"""Learning-rate schedules, plateau reduction and cooldowns for PyTorch Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_lr import integrations
from lightning_lr.control.budget import Budget
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plateau import Plateau
from lightning_lr.optim.param_groups import param_groups
from lightning_lr.optim.scheduler import ScheduledLR
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.combinations import Chain, Noisy, Product, Repeat
from lightning_lr.schedules.decays import (
    WSD,
    Constant,
    Cosine,
    Function,
    Linear,
    Polynomial,
)
from lightning_lr.schedules.endless import Exponential, InversePower, InverseSqrt
from lightning_lr.schedules.periodic import CosineRestarts, Cyclic, OneCycle
from lightning_lr.schedules.stepwise import MultiStep, Piecewise, Step
from lightning_lr.trainer.callback import ScheduleCallback
from lightning_lr.trainer.module import ScheduleMixin, with_schedule
from lightning_lr.trainer.recovery import DivergenceRecovery

if TYPE_CHECKING:
    from lightning_lr.report.dry_run import preview
    from lightning_lr.tuning.peak import find_peak

__all__ = [
    "WSD",
    "Budget",
    "Chain",
    "Constant",
    "Cooldown",
    "Cosine",
    "CosineRestarts",
    "Cyclic",
    "DivergenceRecovery",
    "Exponential",
    "Function",
    "InversePower",
    "InverseSqrt",
    "Linear",
    "MultiStep",
    "Noisy",
    "OneCycle",
    "Piecewise",
    "Plateau",
    "Polynomial",
    "Product",
    "Repeat",
    "Schedule",
    "ScheduleCallback",
    "ScheduleMixin",
    "ScheduledLR",
    "Step",
    "find_peak",
    "param_groups",
    "preview",
    "with_schedule",
]

_ON_DEMAND = {"preview": "lightning_lr.report.dry_run", "find_peak": "lightning_lr.tuning.peak"}

integrations.register()


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_DEMAND[name]), name)
