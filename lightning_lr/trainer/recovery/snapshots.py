"""Decides when recovery takes a snapshot, and to which one it goes back."""

from typing import NamedTuple

from lightning_lr.control.divergence import WINDOW
from lightning_lr.trainer.recovery.batches import BATCHES_COMPARED, KeptBatch
from lightning_lr.trainer.state.training_state import SavedState

_PROVEN_AFTER = 16  # Steps. Trouble often begins a little before the loss shows it.
_EARLY_SNAPSHOTS = 10  # The first weights are kept for so many intervals.


class SavedStep(NamedTuple):
    """A snapshot, with the batches just before it and the levels that the run had then."""

    step: float
    state: SavedState
    batches: list[KeptBatch]
    best_loss: float | None
    highest_norms: dict[int, float]
    during_a_rise: bool


class Snapshots:
    """Holds the two latest snapshots. Early in the run it also holds the first weights."""

    def __init__(self, chosen_interval: int | None, total_steps: int | None) -> None:
        default = 200 if total_steps is None else min(total_steps // 100, 1000)
        self._interval = -(-max(chosen_interval or default, 1) // _PROVEN_AFTER) * _PROVEN_AFTER
        self._starts_densely = chosen_interval is None
        self._latest: list[SavedStep] = []
        self._first: SavedStep | None = None
        self._last_moved: float = 0  # The step of the latest snapshot or rewind.

    def __bool__(self) -> bool:
        return bool(self._latest)

    def is_due(self, step: float) -> bool:
        """Say whether it is time for a snapshot. At first they are close, since a network can die in its warmup."""
        interval = min(self._interval, max(WINDOW, step // 8)) if self._starts_densely else self._interval
        return step - self._last_moved >= interval

    def make_room(self) -> None:
        """Drop the older snapshot. If the newer was taken in a rise, drop that, or a slow decay would never show."""
        if len(self._latest) > 1:
            del self._latest[1 if self._latest[1].during_a_rise else 0]

    def clear(self) -> None:
        self._latest = []
        self._first = None

    def add(self, saved: SavedStep) -> None:
        self._latest.append(saved)
        self._last_moved = saved.step
        if saved.step == 0 or saved.step > _EARLY_SNAPSHOTS * self._interval:
            self._first = None if saved.step else saved

    def lend_batch(self, batch: KeptBatch) -> None:
        """Give a snapshot that has no batches before it, as the first has not, those that follow it."""
        if len(batches := self._latest[-1].batches) < BATCHES_COMPARED:
            batches.append(batch.on_host())

    def candidates(self, step: float) -> list[SavedStep]:
        """Return the snapshots, the best one to go back to first: the newest that has stood for a while."""
        proven = [each for each in self._latest if step - each.step >= _PROVEN_AFTER]
        found = [*reversed(proven), *self._latest[len(proven) :]]
        return found if self._first is None or self._first is self._latest[0] else [*found, self._first]

    def go_back_to(self, saved: SavedStep, step: float) -> None:
        """Drop the snapshots that came after this one."""
        self._latest = [*(each for each in self._latest if each.step < saved.step), saved]
        self._last_moved = step
