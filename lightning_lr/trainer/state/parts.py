"""What a part of the state is, how several go back together, and the smallest parts."""

from collections.abc import Sequence
from typing import Any, Protocol

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lr.optim.snapshot import parameters_of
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
    """Which parameters are trained, and the gradients that they hold. Those are kept, and not copied."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        self._parameters = [*model.parameters(), *parameters_of(*optimizers)]

    def take(self) -> list[tuple[bool, Tensor | None]]:
        return [(each.requires_grad, each.grad) for each in self._parameters]

    def restore(self, saved: list[tuple[bool, Tensor | None]]) -> None:
        for parameter, (requires_grad, gradient) in zip(self._parameters, saved, strict=True):
            parameter.requires_grad = requires_grad
            parameter.grad = gradient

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
