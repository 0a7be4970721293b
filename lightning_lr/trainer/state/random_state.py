"""The global random state of torch, Python and NumPy, as a part. Taking it does not wait for the device."""

import random
import sys
from typing import Any

import torch


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def take(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"torch": torch.get_rng_state(), "python": random.getstate()}
        if self._device.type != "cpu":
            saved["device"] = getattr(torch, self._device.type).get_rng_state(self._device)
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            saved["numpy"] = numpy_random.get_state()
        return saved

    def restore(self, saved: dict[str, Any]) -> None:
        torch.set_rng_state(saved["torch"])
        random.setstate(saved["python"])
        if "device" in saved:
            getattr(torch, self._device.type).set_rng_state(saved["device"], self._device)
        if "numpy" in saved:
            sys.modules["numpy.random"].set_state(saved["numpy"])


def as_plain_values(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the state without NumPy's array, which `torch.load` would refuse by default."""
    if "numpy" not in saved:
        return saved
    name, keys, *rest = saved["numpy"]
    return saved | {"numpy": (name, keys.tolist(), *rest)}
