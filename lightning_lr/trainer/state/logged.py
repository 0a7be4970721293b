"""What training has logged so far in the epoch, with the state of its torchmetrics objects, as a part."""

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lr.trainer.adapters import internals

_SMALL = 2**16  # Elements. A larger state would cost too much to copy at each step.


class Logged:
    """Lets a batch that made no update be left out of every mean. It does not wait for the device."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._metrics: list[Any] = [
            each for each in trainer.lightning_module.modules() if hasattr(type(each), "metric_state")
        ]

    def take(self) -> tuple[Any, list[tuple[Any, dict[str, Any]]]]:
        states = [(each, {name: _kept(part) for name, part in each.metric_state.items()}) for each in self._metrics]
        return internals.running_means(self._trainer), states

    def is_spoiled(self) -> bool:
        """Say whether a mean or a metric holds a value that is not finite. This waits for the device."""
        means = [each.get("value") for each in internals.running_means(self._trainer).values()]
        states = [part for each in self._metrics for part in each.metric_state.values()]
        latest = [part[-1] if isinstance(part, list) and part else part for part in states]
        is_bad_mean = any(not each.isfinite().all() for each in means if isinstance(each, Tensor))
        return is_bad_mean or any(each.isnan().any() for each in latest if isinstance(each, Tensor))

    def restore(self, saved: tuple[Any, list[tuple[Any, dict[str, Any]]]]) -> None:
        means, states = saved
        internals.set_running_means(self._trainer, means)
        for metric, state in states:
            for name, part in state.items():
                if isinstance(part, int):
                    del getattr(metric, name)[part:]
                elif part is not None:
                    setattr(metric, name, part.clone())


def _kept(part: Any) -> Tensor | int | None:
    if isinstance(part, list):
        return len(part)
    return part.clone() if isinstance(part, Tensor) and part.numel() <= _SMALL else None
