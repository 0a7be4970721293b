"""Decides from a replay whether the present weights are worse than saved ones. It sees only numbers."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lightning_lr.control.divergence import is_far_above


class Comparison(NamedTuple):
    """The mean losses of the present and the saved weights on the same batches."""

    present: float
    saved: float
    is_broken: bool  # On every batch, the present weights gave a loss or a gradient that is not finite.

    @classmethod
    def of(cls, present: Sequence[float], saved: Sequence[float]) -> "Comparison | None":
        """Compare them batch by batch. A batch that is not finite for the saved weights is bad, and is left out."""
        pairs = [pair for pair in zip(present, saved, strict=True) if math.isfinite(pair[1])]
        if finite := [pair for pair in pairs if math.isfinite(pair[0])]:
            return cls(fmean(now for now, _ in finite), fmean(then for _, then in finite), is_broken=False)
        return cls(math.inf, fmean(then for _, then in pairs), is_broken=True) if pairs else None

    def is_worse_by(self, share: float) -> bool:
        return self.present - self.saved > share * abs(self.saved)


def is_worse_on_new_batches(newest: Comparison) -> bool:
    """Say whether the saved weights do better on today's data. If not, the run has only turned to something else."""
    return newest.is_worse_by(0.1)


def has_lost_its_progress(earlier: Comparison, first_loss: float, best_then: float | None, leapt: bool) -> bool:
    """Say whether the present weights have lost a third of what the saved ones had learnt, on the saved ones' batches.

    Saved weights that had learnt nothing are a weak reference. Against them, the loss must have exploded, or the
    gradients must have `leapt` so that update after update was skipped.
    """
    had_learnt = best_then is not None and best_then < first_loss
    has_lost_much = earlier.present - earlier.saved > (first_loss - earlier.saved) / 3 and earlier.is_worse_by(0.25)
    return has_lost_much and (had_learnt or leapt or is_far_above(earlier.present, first_loss))


def is_hopeless(losses: Comparison, first_loss: float) -> bool:
    """Say whether the loss is so far above both the first and the snapshot's that the run cannot be learning."""
    return is_far_above(losses.present, max(losses.saved, first_loss), 100)


def is_wrecked_by_an_edit(loss: float, first_loss: float | None, has_grown: bool) -> bool:
    """Say whether what the user's code did to the weights cannot have been meant.

    Pruning or a reset shrinks them, and may leave a model as bad as an untrained one, or a little worse.
    """
    if first_loss is None or not math.isfinite(loss):
        return not math.isfinite(loss)
    return loss >= first_loss if has_grown else is_far_above(loss, first_loss, 2)
