"""Gives each trial its score."""

import math
from statistics import median

from lightning_lr.schedules import checks
from lightning_lr.tuning.search import Result
from lightning_lr.tuning.trial import Outcome

TRAINING_LOSS = "the training loss"
_LEARNT = 0.05  # The share by which the training loss must fall.


class Scoring:
    """Scores trials by one metric. If none is given, the first finished trial shows whether there is a `val_loss`."""

    def __init__(self, monitor: str | None, mode: str) -> None:
        self.monitor, self.mode = monitor, "min" if monitor is None else mode

    @property
    def needs_validation(self) -> bool:
        return self.monitor != TRAINING_LOSS

    def score(self, outcome: Outcome) -> float | None:
        """Return the score of a trial, or None if it blew up."""
        if outcome.blew_up:
            return None
        if self.monitor is None:
            logged = (key for key in ("val_loss", "val_loss/dataloader_idx_0") if key in outcome.metrics)
            self.monitor = next(logged, TRAINING_LOSS)
        score = outcome.final_loss if self.monitor == TRAINING_LOSS else outcome.metrics.get(self.monitor)
        if score is None:
            why = f"{self.monitor!r} was not logged.{checks.suggestion(self.monitor, outcome.metrics)}"
            why = why if self.needs_validation else "training_step returns no loss."
            raise ValueError(
                f"The trials cannot be scored: {why} "
                f"Pass monitor= with one of the logged keys: {', '.join(list(outcome.metrics)[:50]) or 'none'}. "
                "Trials run without your own callbacks, so log it from the module."
            )
        return score if math.isfinite(score) else None

    def result(self, outcome: Outcome) -> Result:
        score, final = self.score(outcome), outcome.final_loss
        if score is None:
            return Result(math.inf, has_learnt=False)
        signed = score if self.mode == "min" else -score
        if final is None:
            return Result(signed)
        first = outcome.losses[0] if len(outcome.losses) < 3 else min(outcome.losses[0], median(outcome.losses[:3]))
        return Result(signed, final, final < first - _LEARNT * abs(first))
