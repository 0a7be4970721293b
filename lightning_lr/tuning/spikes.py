"""Keeps one validation batch with a spike from deciding the score of a trial."""

from statistics import median

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lr.trainer.adapters import internals

_FEWEST_BATCHES = 5
_MOST_SPIKES = 1 / 8  # Of the batches. More are the model's own fault.
_SPIKE = 4  # Times the spread of the others.


class BatchReadings:
    """Follows the running means of a validation, to learn what each batch has added to them."""

    def __init__(self) -> None:
        self._sums: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def after_batch(self, trainer: Trainer) -> None:
        for key, pair in internals.means_of_validation(trainer).items():
            self._sums.setdefault(key, []).append(pair)

    def owed_to_spikes(self, key: str) -> float:
        """Return how much of a mean is due to spikes, on this rank."""
        sums = [(0.0, 0.0), *((float(total), float(size)) for total, size in self._sums.get(key, ()))]
        pairs = zip(sums[1:], sums, strict=False)
        batches = [((total - was) / (size - had), size - had) for (total, size), (was, had) in pairs if size > had]
        capped = without_spikes([value for value, _ in batches])
        return sum((value - cap) * size for (value, size), cap in zip(batches, capped, strict=True)) / (
            sums[-1][1] or 1
        )


def without_spikes(values: list[float]) -> list[float]:
    """Return the values, with the few that lie far from all others put at the middle of those."""
    if len(values) < _FEWEST_BATCHES:
        return values
    middle = median(values)
    distances = sorted(abs(each - middle) for each in values)
    spread = distances[-1 - max(int(_MOST_SPIKES * len(values)), 1)]
    return [middle if abs(each - middle) > _SPIKE * spread else each for each in values]
