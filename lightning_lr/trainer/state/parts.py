"""What a part of the state is, how several go back together, and the smallest parts."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.optim.tensors import like, on_host
from lightning_lr.trainer.adapters import internals


class Part(Protocol):
    def take(self) -> Any:
        """Return what `restore` needs, and change nothing."""

    def restore(self, saved: Any, /) -> None:
        """Put it back. The same value may be put back many times."""


class Moment:
    """Holds some parts as they are now, until `restore` or the end of a `with` block puts them back in that order."""

    def __init__(self, *parts: Part) -> None:
        self._saved = {part: part.take() for part in parts}

    def saved(self, part: Part) -> Any:
        return self._saved[part]

    def restore(self) -> None:
        for part, saved in self._saved.items():
            part.restore(saved)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.restore()


class Gradients:
    """Which parameters are trained, and their gradients. Those wait on the host, to leave room for a backward pass.

    The gradients of the `worthless` parameters are not copied, and come back as NaN.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer] = (), worthless: Iterable[Tensor] = ()
    ) -> None:
        self._parameters = list(dict.fromkeys([*model.parameters(), *parameters_of(*optimizers)]))
        self._worthless = set(worthless)

    def take(self) -> list[tuple[bool, Tensor | float | None]]:
        return [(each.requires_grad, self._saved_gradient(each)) for each in self._parameters]

    def _saved_gradient(self, parameter: Tensor) -> Tensor | float | None:
        if (gradient := parameter.grad) is None:
            return None
        return math.nan if parameter in self._worthless and not gradient.is_sparse else on_host(gradient)

    @torch.no_grad()
    def restore(self, saved: list[tuple[bool, Tensor | float | None]]) -> None:
        self.drop()
        for parameter, (requires_grad, gradient) in zip(self._parameters, saved, strict=True):
            parameter.requires_grad = requires_grad
            if isinstance(gradient, Tensor):
                parameter.grad = like(parameter, gradient)
            elif gradient is not None:
                parameter.grad = torch.full_like(parameter, gradient)

    def drop(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


class GlobalStep:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def take(self) -> int:
        return self._trainer.global_step

    def restore(self, saved: int) -> None:
        internals.set_global_step(self._trainer, saved)


class Scaler:
    """The gradient scaler of 16-bit training, if there is one."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def take(self) -> dict[str, Any] | None:
        scaler = internals.gradient_scaler(self._trainer)
        return None if scaler is None else scaler.state_dict()

    def restore(self, saved: dict[str, Any] | None) -> None:
        if saved and (scaler := internals.gradient_scaler(self._trainer)) is not None:
            scaler.load_state_dict(saved)
