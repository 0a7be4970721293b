"""Makes schedules known to torch and PyYAML, for `save_hyperparameters()`, and to notebooks."""

import sys
from pathlib import Path
from typing import Any

import torch
import yaml

from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.value import Value, shown, unpickle


def is_our_command() -> bool:
    """Whether this process is `lightning-lr` or `python -m lightning_lr`, whose own arguments follow the module's."""
    program = sys.argv[0] if sys.argv else ""
    return Path(program).stem == "lightning-lr" or (program == "-m" and sys.orig_argv[-len(sys.argv)] == "lightning_lr")


def register() -> None:
    torch.serialization.add_safe_globals([unpickle])
    yaml.add_multi_representer(Value, lambda dumper, value: dumper.represent_dict(shown(value.to_dict())))
    Schedule._repr_png_ = _draw  # type: ignore[attr-defined]


def safe_globals() -> list[Any]:
    """Return the classes and functions that a pickle of our callbacks names, for a loader with an allow-list.

    Returns:
        A list for `add_safe_globals`, of darts or of `torch.serialization`.

    Example:
        >>> import torch
        >>> from lightning_lr import safe_globals
        >>> torch.serialization.add_safe_globals(safe_globals())
    """
    from lightning_lr.auto.callback import AutoLR
    from lightning_lr.auto.environment import AutoFromEnvironment, RuleFromEnvironment
    from lightning_lr.trainer.callback import ScheduleCallback
    from lightning_lr.trainer.recovery import DivergenceRecovery

    return [AutoLR, AutoFromEnvironment, DivergenceRecovery, RuleFromEnvironment, ScheduleCallback, unpickle]


def _draw(schedule: Schedule) -> bytes | None:
    from lightning_lr.report.preview import sketch

    return sketch(schedule)
