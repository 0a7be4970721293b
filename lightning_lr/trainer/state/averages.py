"""Holds the weight averages of callbacks: Lightning's own, and those that a callback names in `training_state`."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from lightning_lr.optim import snapshot
from lightning_lr.optim.tensors import on_host, put_back, tensors_in
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.reporter import warn


class Averages:
    """Copies the declared attributes to the host. Those that are `modules` are left to the part of the weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def check(self) -> None:
        """Refuse a wrong declaration, and name each callback that seems to keep weights without declaring them."""
        trainer = self._trainer
        for callback in other_callbacks.callbacks_of(trainer):
            names = other_callbacks.declared_state(callback)
            title = type(callback).__name__
            if names is None:
                if suspects := _seem_to_hold_weights(callback, trainer.lightning_module):
                    warn(
                        trainer,
                        f"The callback {title} seems to keep its own weights in {', '.join(suspects)}. They will not "
                        f"go back in time with the model. Add `training_state = {suspects!r}` to its class, or "
                        "`training_state = []` if that is what you want.",
                    )
            elif not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                raise ValueError(f'{title}.training_state must list the names of attributes, as in ["average"].')
            elif missing := [name for name in names if not hasattr(callback, name)]:
                raise ValueError(
                    f"{title}.training_state names {missing[0]!r}, which the callback does not have. Set it in "
                    "__init__, to None if it is made later."
                )

    def _declared(self) -> dict[str, tuple[Callback, str]]:
        places: dict[str, tuple[Callback, str]] = {}
        for callback in other_callbacks.callbacks_of(self._trainer):
            for name in other_callbacks.declared_state(callback) or ():
                key = f"{type(callback).__name__}.{name}"
                while key in places:
                    key += "'"
                places[key] = callback, name
        return places

    def _values(self) -> dict[str, Any]:
        return {key: getattr(*place) for key, place in self._declared().items()}

    def modules(self) -> dict[str, nn.Module]:
        return {key: value for key, value in self._values().items() if isinstance(value, nn.Module)}

    def take(self) -> dict[str, Any]:
        return {key: on_host(value) for key, value in self._values().items() if not isinstance(value, nn.Module)}

    def restore(self, saved: dict[str, Any]) -> None:
        """Put them back. Call it after the model has gone back."""
        started = self.started()
        for key, (callback, name) in self._declared().items():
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


def _seem_to_hold_weights(callback: Callback, model: nn.Module) -> list[str]:
    if type(callback).__module__.startswith(("lightning.", "pytorch_lightning.", "lightning_lr.")):
        return []
    own = {parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)}
    shapes = {parameter.shape for parameter in own if parameter.requires_grad and parameter.numel() > 1}

    def mirrors_the_model(value: object) -> bool:
        tensors = value.parameters() if isinstance(value, nn.Module) else tensors_in(value)
        return bool(shapes) and shapes <= {each.shape for each in tensors if each not in own}

    return [name for name, value in vars(callback).items() if mirrors_the_model(value)]


@torch.no_grad()
def _start_from(model: nn.Module, average: nn.Module) -> None:
    """Fill an average of nothing with the model's weights. If the run ended now, it would become the final model."""
    tensors = snapshot.named_tensors(model, [])
    for name, tensor in snapshot.named_tensors(average, []).items():
        source = tensors.get(name, tensors.get(name.removeprefix("module.")))
        if source is not None and not nn.parameter.is_lazy(source):
            snapshot.set_value(average, name, tensor, on_host(source))
