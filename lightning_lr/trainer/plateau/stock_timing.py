"""Gives a module's `ReduceLROnPlateau` its readings when Lightning would: by its interval and its frequency."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.control.fields import Fields
from lightning_lr.trainer.adapters import ranks
from lightning_lr.trainer.fit.tracker import Position


class StockTiming:
    """Holds the latest reading, which Lightning uses whether it is fresh or not."""

    def __init__(
        self, trainer: Trainer, monitor: str, timing: tuple[str, int], loop: Fields, position: Position
    ) -> None:
        self._trainer = trainer
        self._monitor = monitor
        self._interval, self._frequency = timing
        self.latest = loop.optional("latest_reading", loop.of_type, float)
        given_at = loop.optional("reading_given_at", loop.count)
        self._given_at = position.batches if given_at is None else given_at

    def save(self) -> dict[str, Any]:
        return {"latest_reading": self.latest, "reading_given_at": self._given_at}

    def due(self, position: Position) -> float | None:
        """Return a reading if the last batch was followed by a step of the scheduler. This is a collective call."""
        if position.batches == self._given_at or not self._is_a_moment(position):
            return None
        self._given_at = position.batches
        if self._interval == "step" or self.latest is None:  # It may be logged at each step.
            value = self._trainer.callback_metrics.get(self._monitor)
            total, count = ranks.sums(self._trainer, [0.0 if value is None else float(value), value is not None])
            self.latest = total / count if count else self.latest
        return self.latest

    def _is_a_moment(self, position: Position) -> bool:
        if self._interval == "epoch":
            return not position.epoch_batches and position.progress.epoch % self._frequency == 0
        batches = position.epoch_batches or self._trainer.num_training_batches
        has_stepped = not position.epoch_batches or batches % self._trainer.accumulate_grad_batches == 0
        return has_stepped and (self._frequency == 1 or batches % self._frequency == 0)
