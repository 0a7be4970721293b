"""`TrainingState`: everything that training changes, except the clock, the rate and the position in the data."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lr.optim.tensors import mapped
from lightning_lr.trainer.state import homes, layout
from lightning_lr.trainer.state.averages import Averages
from lightning_lr.trainer.state.optimizers import OptimizerExtras
from lightning_lr.trainer.state.parts import Gradients, Part, Scaler
from lightning_lr.trainer.state.weights import Weights

SavedState = dict[str, Any]
"""The training state of one moment, on the host, as plain values that a checkpoint can hold."""


class TrainingState:
    """Holds the parts that a rewind and `restore_best` take back in time."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._averages = Averages(trainer)
        self.weights = Weights(trainer, self._averages.modules)
        self.optimizers = OptimizerExtras(trainer)
        self._parts: dict[str, Part] = {
            "modules": self.weights,
            "optimizers": self.optimizers,
            "callbacks": self._averages,
            "scaler": Scaler(trainer),
        }

    def start(self) -> None:
        """Refuse or name what cannot be held, and note the frozen weights. Call it before the first update."""
        self._averages.check()
        layout.check_extra_state(self._trainer.lightning_module)
        self.weights.start()

    def take(self, constants: Mapping[Tensor, Tensor] | None = None) -> SavedState:
        """Copy the state to the host. `constants` has the tensors that already have a copy there, with that copy."""
        others = {key: part.take() for key, part in self._parts.items() if part is not self.weights}
        return {"modules": self.weights.take(constants)} | others

    def adopt(self, loaded: SavedState) -> None:
        """Make a state from a checkpoint ready to be put back."""
        homes.read_in(loaded, self._trainer.strategy.root_device)
        self.weights.adopt(loaded["modules"])

    def restore(self, saved: SavedState) -> None:
        """Put a saved state back. The gradients are dropped, since they belong to the abandoned weights."""
        started = self._averages.started()
        for key, part in self._parts.items():
            part.restore(saved[key])
        self._averages.fill_if_empty(started)
        Gradients(self._trainer.lightning_module, self._trainer.optimizers).drop()


def for_checkpoint(saved: SavedState, trainer: Trainer) -> SavedState:
    """Return a saved state without the frozen values that the checkpoint holds anyway."""
    weights = Weights(trainer, Averages(trainer).modules)
    shorter = saved | {"modules": weights.without_unchanged(saved["modules"])}
    return homes.written_out(shorter, trainer.strategy.root_device)


def from_checkpoint(loaded: Any) -> Any:
    """Copy loaded states to the host. Where a tensor was loaded says nothing of where it belongs."""
    return mapped(loaded, lambda tensor: tensor.to("cpu", copy=True))
