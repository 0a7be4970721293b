"""Gives each trial a strategy of its own, which shares only the process groups and the device with the real one."""

import copy
from typing import Any

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.patch import Patch, silence
from lightning_lr.trainer.rehearsal import model_copy


class Strategies:
    """Copies a Trainer's strategy, with the state that it has now: that of a gradient scaler or a DDP hook."""

    def __init__(self, real: Trainer) -> None:
        self._has_groups = real.state.status == "running"
        self._template = _copy_of(real.strategy)

    def new(self) -> Any:
        strategy = _copy_of(self._template)
        strategy.checkpoint_io = TorchCheckpointIO()
        if getattr(strategy, "cluster_environment", None) is not None:  # It would delete WORLD_SIZE.
            silence(strategy.cluster_environment, "teardown")
        own_setup = strategy.setup_environment

        def setup_environment() -> None:
            if self._has_groups:  # A second call would make new process groups, which are never freed.
                internals.hand_over_device_mesh(strategy)
            else:
                own_setup()
                self._template = _copy_of(strategy)
                self._has_groups = True

        Patch(strategy, setup_environment=setup_environment)
        return strategy


def _copy_of(strategy: Any) -> Any:
    twin = copy.copy(strategy)
    internals.disconnect(twin)
    vars(twin).update(model_copy.of_settings(vars(twin)))
    return twin
