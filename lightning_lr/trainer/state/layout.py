"""Holds what a module has beside the values of its tensors: its extra state, and which buffers exist."""

import functools
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_lr.optim.tensors import at_home, on_host, put_back


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """Return the dict of a module's own buffers. Unlike `named_buffers`, it also has those that are None."""
    return module._buffers


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def set_extra_state(module: nn.Module, saved: Any) -> None:
    module.set_extra_state(put_back(saved, module.get_extra_state(), in_place=False))


def shapes_in(buffers: dict[str, Any]) -> dict[str, list[int] | None]:
    """Return the shape of each buffer, or None for one that is None. Lazy ones are left out."""
    return {name: None if each is None else list(each.shape) for name, each in buffers.items() if not is_lazy(each)}


def scalars_in(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the plain numbers and flags among a module's attributes. One may hold the length of a cached buffer."""
    own = {name: value for name, value in attributes.items() if name not in _attributes_of_lightning()}
    return {name: value for name, value in own.items() if value is None or type(value) in (int, float, bool)}


@functools.cache
def _attributes_of_lightning() -> frozenset[str]:
    return frozenset(vars(LightningModule()))


def take(model: nn.Module) -> dict[str, dict[str, Any]]:
    taken: dict[str, dict[str, Any]] = {}
    for name, module in model.named_modules():
        taken[name] = {"shapes": shapes_in(buffers_of(module)), "scalars": scalars_in(vars(module))}
        taken[name]["lazy"] = any(map(is_lazy, buffers_of(module).values()))
        taken[name]["parameters"] = _parameter_names(module)
        if has_extra_state(module):
            taken[name]["extra"] = on_host(module.get_extra_state())
    return taken


def _parameter_names(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters(recurse=False)]


def restore_buffers(saved: dict[str, dict[str, Any]], model: nn.Module, values: dict[str, dict[str, Any]]) -> None:
    """Let each module have the buffers that it had. Where those differ, its plain numbers go back with them."""
    for prefix, module in model.named_modules():
        buffers = buffers_of(module)
        entry = saved.get(prefix)
        if entry is None or entry["lazy"] or entry["shapes"] == shapes_in(buffers):
            continue
        if entry.get("parameters", names := _parameter_names(module)) != names:  # Its hooks need the new buffers.
            continue
        vars(module).update(entry["scalars"])
        for name in buffers.keys() - entry["shapes"].keys():
            delattr(module, name)
        for name, shape in entry["shapes"].items():
            value = values.get(f"{prefix}.{name}".lstrip("."), {}).get("value")
            if shape is None:
                buffers[name] = None
            elif buffers.get(name) is None and value is not None:
                buffers[name] = at_home(value, _device_of(model.parameters()))


def restore_extra_state(saved: dict[str, dict[str, Any]], model: nn.Module) -> None:
    for name, module in model.named_modules():
        if "extra" in saved.get(name, {}):
            set_extra_state(module, saved[name]["extra"])


def _device_of(tensors: Iterable[Tensor]) -> Any:
    return next((each.device for each in tensors), "cpu")


def check_extra_state(model: nn.Module) -> None:
    """Refuse a model whose extra state cannot go back in time."""
    for name, module in model.named_modules():
        if not has_extra_state(module):
            continue
        title = f"{name or 'the model'} ({type(module).__name__})"
        if type(module).set_extra_state is nn.Module.set_extra_state:
            raise ValueError(f"The extra state of {title} cannot go back in time. Give it a set_extra_state method.")
        try:
            on_host(module.get_extra_state())
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"The extra state of {title} cannot be copied: {error}. Let it hold only tensors and plain values."
            ) from error


def has_built_something(saved: dict[str, dict[str, Any]], model: nn.Module) -> bool:
    """Say whether the model has new buffers since then, or has set a flag such as `is_initialized`."""
    for name, module in model.named_modules():
        then = saved.get(name)
        if then is None or then["shapes"] != shapes_in(buffers_of(module)):
            return True
        if any(value is False and vars(module).get(key) is True for key, value in then["scalars"].items()):
            return True
    return False
