"""Refuses a search where its trials cannot run."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy

from lightning_lr.trainer.adapters import other_callbacks, probe
from lightning_lr.trainer.adapters.other_callbacks import is_a


def check(trainer: Trainer, feature: str) -> None:
    other_callbacks.refuse_hidden_state(trainer, feature)
    if not any(is_a(trainer.strategy, cls) for cls in (SingleDeviceStrategy, DDPStrategy, ModelParallelStrategy)):
        raise ValueError(
            f"{feature} does not work under this {type(trainer.strategy).__name__}. Search on one device, with "
            'strategy="ddp" or with ModelParallelStrategy, and pass the result as peak=.'
        )
    if other_callbacks.find(trainer, LearningRateFinder) is not None:
        raise ValueError(f"LearningRateFinder would replace the peak that {feature} chooses: keep one of them.")
    probe.require("the peak search", trainer)
