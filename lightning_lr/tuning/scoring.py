"""Chooses the metric that scores the trials, and gives each trial its score."""

import math
import re
from collections.abc import Callable
from statistics import median

from lightning.pytorch import Callback

from lightning_lr.control.direction import doubt_of, infer_direction
from lightning_lr.control.plateau import Plateau
from lightning_lr.schedules import checks
from lightning_lr.trainer.plateau.plateau_checks import watched_metrics
from lightning_lr.tuning.rungs import Result
from lightning_lr.tuning.trial import Outcome

TRAINING_LOSS = "the training loss"
_LEARNT = 0.05  # The share by which the training loss must fall.
_VALIDATION = "(val|valid|validation|eval|dev)"
_VALIDATION_LOSS = re.compile(
    rf"({_VALIDATION}[_/. -]?loss|loss[_/. -]{_VALIDATION})(_epoch)?(/dataloader_idx_0)?", re.I
)


class Scoring:
    """Scores trials by one metric. Unless the user has named it, the first finished trial shows which are logged."""

    def __init__(
        self,
        monitor: str | None,
        mode: str | None,
        plateau: Plateau | None,
        callbacks: list[Callback],
        warn: Callable[[str], object],
    ) -> None:
        self.monitor = monitor
        self.mode = mode or "min"
        self._given_mode = mode
        self._plateau = plateau
        self._watched = watched_metrics(callbacks)
        self._warn = warn
        self._find_mode(None)

    @property
    def needs_validation(self) -> bool:
        return self.monitor != TRAINING_LOSS

    def _find_mode(self, declared: bool | None) -> None:
        """Take the mode that was given, here or to the plateau rule, or else the metric's own."""
        if self.monitor is None or self.monitor == TRAINING_LOSS:
            return
        given = self._given_mode
        if given is None and self._plateau is not None and self._plateau.monitor == self.monitor:
            given = self._plateau.mode
        direction = infer_direction(self.monitor, declared, self._watched.get(self.monitor, ()))
        self.mode = given or (direction.mode if direction else "min")
        if doubt := doubt_of(self.monitor, self.mode, direction):
            self._warn(doubt)

    def score(self, outcome: Outcome) -> float | None:
        """Return the score of a trial, or None if it blew up."""
        if outcome.blew_up:
            return None
        if self.monitor is None:
            usual = (key for key in sorted(outcome.metrics, key=len) if _VALIDATION_LOSS.fullmatch(key))
            watched = [self._plateau.monitor, *self._watched] if self._plateau else list(self._watched)
            self.monitor = next((key for key in watched if key in outcome.metrics), next(usual, TRAINING_LOSS))
        self._find_mode(outcome.higher_is_better.get(self.monitor))
        score = outcome.final_loss if self.monitor == TRAINING_LOSS else outcome.metrics.get(self.monitor)
        if score is None:
            why = f"{self.monitor!r} was not logged.{checks.suggestion(self.monitor, outcome.metrics)}"
            why = why if self.needs_validation else "training_step returns no loss."
            raise ValueError(
                f"The trials cannot be scored: {why} "
                f"Pass monitor= with one of the logged keys: {', '.join(list(outcome.metrics)[:50]) or 'none'}. "
                "If a callback logs it, give that callback `in_trials = True`."
            )
        return score if math.isfinite(score) else None

    def result(self, outcome: Outcome) -> Result:
        score = self.score(outcome)
        final = outcome.final_loss
        if score is None:
            return Result(math.inf, loss_fell=False)
        signed = score if self.mode == "min" else -score
        if final is None:
            return Result(signed)
        first = outcome.losses[0] if len(outcome.losses) < 3 else min(outcome.losses[0], median(outcome.losses[:3]))
        return Result(signed, final, final < first - _LEARNT * abs(first))
