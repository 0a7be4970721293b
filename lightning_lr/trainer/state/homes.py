"""Carries through a checkpoint which saved tensors belong on the model's device, and which on the host."""

from typing import Any

import torch

from lightning_lr.optim.tensors import home_of, mapped, tensors_in, with_home

_KEY = "homes"
_DEEPEST = 64  # Levels of nesting.


def written_out(saved: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return a saved state as plain tensors, with a list of their homes. A run on the CPU knows of none."""
    names = {torch.device("cpu"): "host", device: "model"}
    homes = [names.get(home_of(each)) for each in tensors_in(saved, _DEEPEST)]  # type: ignore[arg-type]
    plain: dict[str, Any] = mapped(saved, torch.Tensor.detach, lambda other: other)
    return plain if device.type == "cpu" else plain | {_KEY: homes}


def read_in(saved: dict[str, Any], device: torch.device) -> None:
    """Give the tensors of a loaded state their homes. The model may now be on another device."""
    devices = {"host": torch.device("cpu"), "model": device}
    for tensor, name in zip(tensors_in(saved, _DEEPEST), saved.pop(_KEY, ()), strict=False):
        with_home(tensor, devices.get(name))
