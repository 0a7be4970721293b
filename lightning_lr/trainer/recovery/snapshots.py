"""Decides when recovery takes a snapshot, and to which one it goes back."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from lightning_lr.control.divergence import WINDOW, is_far_above
from lightning_lr.trainer.recovery.batches import BATCHES_COMPARED, KeptBatch
from lightning_lr.trainer.state.training_state import SavedState

_PROVEN_AFTER = 16  # Steps. Trouble often begins a little before the loss shows it.
_EARLY_SNAPSHOTS = 10  # The first weights are kept for so many intervals.
_ANCHORED_FOR = 1000  # Steps. A rise that lasts longer is the run's own.


class SavedStep(NamedTuple):
    """A snapshot, with the batches just before it and the levels that the run had then."""

    step: float
    global_step: int
    state: SavedState
    batches: list[KeptBatch]
    best_loss: float | None
    highest_norms: dict[int, float]
    during_a_rise: bool
    losses: list[float]  # The first few after it.

    @property
    def level(self) -> float | None:
        return median(self.losses) if self.losses else None


class Snapshots:
    """Holds the two latest snapshots, and an anchor: the first weights, or the last from before the loss rose."""

    def __init__(self, chosen_interval: int | None, total_steps: int | None) -> None:
        default = 200 if total_steps is None else min(total_steps // 100, 1000)
        self._interval = -(-max(chosen_interval or default, 1) // _PROVEN_AFTER) * _PROVEN_AFTER
        self._starts_densely = chosen_interval is None
        self._latest: list[SavedStep] = []
        self._anchor: SavedStep | None = None
        self._last_moved: float = 0  # The step of the latest snapshot or rewind.

    def __bool__(self) -> bool:
        return bool(self._latest)

    @property
    def newest(self) -> SavedStep:
        return self._latest[-1]

    def is_due(self, step: float) -> bool:
        """Say whether it is time for a snapshot. At first they are close, since a network can die in its warmup."""
        interval = min(self._interval, max(WINDOW, step // 8)) if self._starts_densely else self._interval
        return step - self._last_moved >= interval

    def make_room(self, step: float, has_risen_since: Callable[[SavedStep], bool]) -> None:
        """Drop the older snapshot. If the newer was taken in a rise, drop that, or a slow decay would never show."""
        anchor = self._anchor
        if anchor is not None:
            is_early = anchor.step == 0 and step <= _EARLY_SNAPSHOTS * self._interval
            if not is_early and (not has_risen_since(anchor) or step - anchor.step > _ANCHORED_FOR + self._interval):
                self._anchor = None
        if len(self._latest) > 1:
            dropped = self._latest.pop(1 if self._latest[1].during_a_rise else 0)
            if dropped.step == 0 or (has_risen_since(dropped) and self._is_better_anchor(dropped, has_risen_since)):
                self._anchor = dropped

    def _is_better_anchor(self, saved: SavedStep, has_risen_since: Callable[[SavedStep], bool]) -> bool:
        anchor = self._anchor
        if anchor is None or anchor.level is None or not has_risen_since(anchor):
            return True
        return saved.level is not None and saved.level < anchor.level

    def clear(self) -> None:
        self._latest = []
        self._anchor = None

    def add(self, saved: SavedStep) -> None:
        self._latest.append(saved)
        self._last_moved = saved.step

    def lend_batch(self, batch: KeptBatch) -> None:
        """Give a snapshot that has no batches before it, as the first has not, those that follow it."""
        for saved in self._latest:
            if len(saved.batches) < BATCHES_COMPARED:
                saved.batches.append(batch.on_host())

    def count_loss(self, loss: float) -> None:
        if len(losses := self._latest[-1].losses) < (3 if self._latest[-1].step == 0 else WINDOW):
            losses.append(loss)

    def candidates(self, step: float) -> list[SavedStep]:
        """Return the snapshots, the best one to go back to first: the newest that has stood for a while.

        One whose loss was far above that of an earlier one had already blown up, and comes last.
        """
        proven = [each for each in self._latest if step - each.step >= _PROVEN_AFTER]
        found = [*reversed(proven), *self._latest[len(proven) :], *filter(None, [self._anchor])]
        return sorted(found, key=lambda each: any(_has_blown_up(each, other) for other in found))

    def go_back_to(self, saved: SavedStep, step: float) -> None:
        """Drop the snapshots that came after this one."""
        self._latest = [*(each for each in self._latest if each.step < saved.step), saved]
        self._anchor = None if self._anchor is saved else self._anchor
        self._last_moved = step


def _has_blown_up(saved: SavedStep, earlier: SavedStep) -> bool:
    if saved.level is None or earlier.level is None or earlier.step >= saved.step:
        return False
    return is_far_above(saved.level, earlier.level, 4)
