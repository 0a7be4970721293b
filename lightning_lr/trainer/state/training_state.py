"""`TrainingState`: everything that training changes, except the clock, the rate and the position in the data."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.trainer.state import layout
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

    def take(self) -> SavedState:
        return {key: part.take() for key, part in self._parts.items()}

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
    return saved | {"modules": weights.without_unchanged(saved["modules"])}
