"""Lightning saves no running mean, so after a resume within an epoch, that epoch's mean lacks its first batches.

Seen in Lightning 2.4 to 2.6.
"""

from typing import Any

from lightning.pytorch import Trainer


def _running_mean(trainer: Trainer, key: str) -> Any:
    for each in trainer.fit_loop.epoch_loop._results.values():
        if key in (each.meta.name, f"{each.meta.name}_epoch") and each.meta.on_epoch:
            return each if each.is_tensor and each.meta.is_mean_reduction else None
    return None


def save(trainer: Trainer, key: str) -> list[float] | None:
    """Return this rank's sum and count so far, if the metric is a plain mean over the epoch."""
    mean = _running_mean(trainer, key)
    return None if mean is None else [float(mean.value), float(mean.cumulated_batch_size)]


def add_back(trainer: Trainer, key: str, total: float, count: float) -> bool:
    """Add a saved sum and count. Return False if the metric has not been logged yet."""
    if (mean := _running_mean(trainer, key)) is None:
        return False
    mean.value = mean.value + total
    mean.cumulated_batch_size = mean.cumulated_batch_size + round(count)
    return True
