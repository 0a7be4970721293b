"""Makes schedules known to torch and PyYAML, for `save_hyperparameters()`, and to notebooks."""

import torch
import yaml

from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.value import Value, unpickle


def register() -> None:
    torch.serialization.add_safe_globals([unpickle])
    yaml.add_multi_representer(Value, lambda dumper, value: dumper.represent_dict(value.to_dict()))
    Schedule._repr_png_ = _draw  # type: ignore[attr-defined]


def _draw(schedule: Schedule) -> bytes | None:
    from lightning_lr.report.preview import sketch

    return sketch(schedule)
