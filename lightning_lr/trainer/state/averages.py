"""Holds the weight averages of callbacks: Lightning's own, those named in `training_state`, and any others."""

from collections.abc import Container
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from lightning_lr.optim import snapshot
from lightning_lr.optim.tensors import on_host, overwrite, put_back, tensors_in
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.state.mirrors import Mirrors, Place


class Averages:
    """Copies those attributes to the host. The ones that are `modules` are left to the part of the weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.mirrors = Mirrors(trainer)

    def check(self) -> None:
        """Refuse a wrong declaration."""
        for callback in other_callbacks.callbacks_of(self._trainer):
            if (names := other_callbacks.declared_state(callback)) is None:
                continue
            title = type(callback).__name__
            if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                raise ValueError(f'{title}.training_state must list the names of attributes, as in ["average"].')
            if missing := [name for name in names if not hasattr(callback, name)]:
                raise ValueError(
                    f"{title}.training_state names {missing[0]!r}, which the callback does not have. Set it in "
                    "__init__, to None if it is made later."
                )

    def _declared(self) -> dict[str, Place]:
        places: dict[str, Place] = {}
        for callback in other_callbacks.callbacks_of(self._trainer):
            for name in other_callbacks.declared_state(callback) or ():
                key = f"{type(callback).__name__}.{name}"
                while key in places:
                    key += "'"
                places[key] = callback, name
        return places

    def _places(self) -> dict[str, Place]:
        return self._declared() | self.mirrors.places()

    def left_alone(self) -> set[str]:
        """Return the keys of the mirrors that do not move with training, such as a copy of the best weights."""
        self.mirrors.look()
        return {key for key in self.mirrors.places() if not self.mirrors.is_moving(key)}

    def start_late_ones(self, keys_then: Container[str]) -> None:
        """Let the averages that have appeared since a saved state begin again, from the model's weights."""
        model = self._trainer.lightning_module
        for key, place in self.mirrors.places().items():
            if key not in keys_then and self.mirrors.is_moving(key):
                _fill_from(model, getattr(*place))

    def _values(self) -> dict[str, Any]:
        return {key: getattr(*place) for key, place in self._places().items()}

    def modules(self) -> dict[str, nn.Module]:
        return {key: value for key, value in self._values().items() if isinstance(value, nn.Module)}

    def take(self) -> dict[str, Any]:
        return {key: on_host(value) for key, value in self._values().items() if not isinstance(value, nn.Module)}

    def restore(self, saved: dict[str, Any]) -> None:
        """Put them back. Call it after the model has gone back."""
        started = self.started()
        for key, (callback, name) in self._places().items():
            live = getattr(callback, name)
            if key not in saved:
                continue
            if saved[key] is None and isinstance(live, nn.Module):  # It has been made since.
                _start_from(self._trainer.lightning_module, live)
            elif saved[key] is None and live is not None and callback in started:  # SWA does not start twice.
                live.zero_()
            else:
                setattr(callback, name, put_back(saved[key], live, in_place=True))

    def started(self) -> list[Callback]:
        """Return Lightning's averaging callbacks that have averaged some weights."""
        averaging = [each for each in other_callbacks.callbacks_of(self._trainer) if internals.state_of_average(each)]
        return [each for each in averaging if internals.empty_average(each) is None]

    def fill_if_empty(self, callbacks: list[Callback]) -> None:
        for callback in callbacks:
            if (average := internals.empty_average(callback)) is not None:
                _start_from(self._trainer.lightning_module, average)


def _fill_from(model: nn.Module, mirror: Any) -> None:
    """Write the model's weights into a mirror: by name if it has the model's names, and otherwise in order."""
    if isinstance(mirror, dict) and (names := mirror.keys() & (state := model.state_dict()).keys()):
        pairs = [(mirror[name], state[name]) for name in names]
    else:
        own = set(model.parameters())
        averages = (
            [each for each in mirror.parameters() if each not in own]
            if isinstance(mirror, nn.Module)
            else tensors_in(mirror)
        )
        trained = [each for each in model.parameters() if each.requires_grad]
        pairs = list(zip(averages, trained if len(averages) == len(trained) else model.parameters(), strict=False))
    if isinstance(mirror, nn.Module):
        _start_from(model, mirror)  # This reaches its buffers too.
    for average, weight in pairs:
        overwrite(average, on_host(weight))


@torch.no_grad()
def _start_from(model: nn.Module, average: nn.Module) -> None:
    """Fill an average of nothing with the model's weights. If the run ended now, it would become the final model."""
    tensors = snapshot.named_tensors(model, [])
    for name, tensor in snapshot.named_tensors(average, []).items():
        source = tensors.get(name, tensors.get(name.removeprefix("module.")))
        if source is not None and not nn.parameter.is_lazy(source):
            snapshot.set_value(average, name, tensor, on_host(source))
