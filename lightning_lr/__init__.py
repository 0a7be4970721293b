"""Learning-rate schedules, plateau reduction, cooldowns, a peak search and recovery for PyTorch Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_lr import integrations
from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.control.budget import Budget
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plateau import Plateau
from lightning_lr.integrations import safe_globals
from lightning_lr.optim.combined import CombinedOptimizer
from lightning_lr.optim.muon import muon_split
from lightning_lr.optim.param_groups import param_groups
from lightning_lr.optim.scheduler import ScheduledLR
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.checks import ScheduleWarning
from lightning_lr.schedules.combinations import Chain, Noisy, Product, Repeat
from lightning_lr.schedules.decays import WSD, Constant, Cosine, Function, Linear, Polynomial
from lightning_lr.schedules.endless import Exponential, InversePower, InverseSqrt
from lightning_lr.schedules.periodic import CosineRestarts, Cyclic, OneCycle
from lightning_lr.schedules.stepwise import MultiStep, Piecewise, Step
from lightning_lr.upgrades import pickles

# LightningCLI knows a class by its short name only once it is imported, so these cannot always wait until they are
# used. Our own command needs none of them, and would take several times as long to start.
if TYPE_CHECKING or not integrations.is_our_command():
    from lightning_lr.auto.callback import AutoLR
    from lightning_lr.trainer.callback import ScheduleCallback
    from lightning_lr.trainer.module import ScheduleMixin, with_schedule
    from lightning_lr.trainer.recovery import DivergenceRecovery
    from lightning_lr.trainer.trials import in_trial

if TYPE_CHECKING:
    from lightning_lr.report.dry_run import preview
    from lightning_lr.tuning.peak import find_peak

__version__ = "0.4.0"

__all__ = [
    "WSD",
    "AutoLR",
    "AutoPeak",
    "Budget",
    "Chain",
    "CombinedOptimizer",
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
    "ScheduleWarning",
    "ScheduledLR",
    "Step",
    "find_peak",
    "in_trial",
    "muon_split",
    "param_groups",
    "preview",
    "safe_globals",
    "with_schedule",
]

_ON_DEMAND = {
    "AutoLR": "auto.callback",
    "DivergenceRecovery": "trainer.recovery",
    "ScheduleCallback": "trainer.callback",
    "ScheduleMixin": "trainer.module",
    "find_peak": "tuning.peak",
    "in_trial": "trainer.trials",
    "preview": "report.dry_run",
    "with_schedule": "trainer.module",
}

integrations.register()
pickles.register()


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
