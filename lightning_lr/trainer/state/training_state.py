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

_FIRST_UPDATES = 3


class TrainingState:
    """Holds the parts that a rewind and `restore_best` take back in time."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._is_started = False
        self._updates = 0
        self._last_pause: object = None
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
        """Refuse what cannot be held, and note the frozen weights. Call it before the first update."""
        self._averages.check()
        layout.check_extra_state(self._trainer.lightning_module)
        self.weights.start()
        self._is_started = True

    def before_update(self, last_pause: object) -> None:
        """Watch what the coming update may change. `last_pause` stands for the latest validation or epoch's end."""
        self.weights.before_update()
        if self._is_started and (self._updates < _FIRST_UPDATES or last_pause != self._last_pause):
            self._averages.mirrors.look()
        self._updates += 1
        self._last_pause = last_pause

    def take(self, constants: Mapping[Tensor, Tensor] | None = None) -> SavedState:
        """Copy the state to the host. `constants` has the tensors that already have a copy there, with that copy."""
        self._averages.mirrors.look()
        others = {key: part.take() for key, part in self._parts.items() if part is not self.weights}
        moving = {"moving": sorted(self._averages.mirrors.moving)} if self._averages.mirrors.moving else {}
        return {"modules": self.weights.take(constants)} | others | moving

    def adopt(self, loaded: SavedState) -> None:
        """Make a state from a checkpoint ready to be put back."""
        homes.read_in(loaded, self._trainer.strategy.root_device)
        self.weights.adopt(loaded["modules"])
        self._averages.mirrors.moving.update(loaded.get("moving", ()))

    def restore(self, saved: SavedState) -> None:
        """Put a saved state back. The gradients are dropped, since they belong to the abandoned weights."""
        started = self._averages.started()
        left_alone = self._averages.left_alone()
        for key, part in self._parts.items():
            is_by_name = part in (self.weights, self._averages)
            part.restore(
                {n: each for n, each in saved[key].items() if n not in left_alone} if is_by_name else saved[key]
            )
        self._averages.start_late_ones({*saved["modules"], *saved["callbacks"]})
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
