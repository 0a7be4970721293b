"""Takes and restores the global random state of torch, Python and NumPy. It does not wait for the device."""

import random
import sys
from typing import Any

import torch

RandomState = dict[str, Any]


def take(device: torch.device) -> RandomState:
    state: RandomState = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if device.type != "cpu":
        state["device"] = getattr(torch, device.type).get_rng_state(device)
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        state["numpy"] = numpy_random.get_state()
    return state


def restore(state: RandomState, device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if "device" in state:
        getattr(torch, device.type).set_rng_state(state["device"], device)
    if "numpy" in state:
        sys.modules["numpy.random"].set_state(state["numpy"])


def as_plain_values(state: RandomState) -> RandomState:
    """Return the state without NumPy's array, which `torch.load` would refuse by default."""
    if "numpy" not in state:
        return state
    name, keys, *rest = state["numpy"]
    return state | {"numpy": (name, keys.tolist(), *rest)}
