"""Chooses the metric that scores the trials, and gives each trial its score."""

import math
import re
from collections.abc import Callable
from statistics import median

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_lr.control.plateau import Plateau
from lightning_lr.schedules import checks
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.plateau import plateau_checks
from lightning_lr.tuning.search import Result
from lightning_lr.tuning.trial import Outcome

TRAINING_LOSS = "the training loss"
_LEARNT = 0.05  # The share by which the training loss must fall.
_VALIDATION = "(val|valid|validation|eval|dev)"
_VALIDATION_LOSS = re.compile(
    rf"({_VALIDATION}[_/. -]?loss|loss[_/. -]{_VALIDATION})(_epoch)?(/dataloader_idx_0)?", re.I
)


def watched_metrics(plateau: Plateau | None, callbacks: list[Callback]) -> dict[str, str]:
    """Return the metrics that the run itself is judged by, with their modes. The most telling one comes first."""
    stoppers = [each for each in callbacks if other_callbacks.is_a(each, EarlyStopping)]
    savers = [e for e in callbacks if other_callbacks.is_a(e, ModelCheckpoint) and other_callbacks.is_ranked(e)]
    watched: dict[str, str] = {}
    for each in [*filter(None, [plateau]), *stoppers, *savers]:
        watched.setdefault(str(each.monitor), each.mode)  # type: ignore[attr-defined]
    return watched


class Scoring:
    """Scores trials by one metric. Unless the user has named it, the first finished trial shows which are logged."""

    def __init__(
        self, monitor: str | None, mode: str | None, watched: dict[str, str], warn: Callable[[str], object]
    ) -> None:
        self.monitor, self._mode, self._watched, self._warn = monitor, mode, watched, warn
        self._has_checked_mode = False
        if monitor is not None:
            self._check_mode(None)

    @property
    def mode(self) -> str:
        return self._mode or "min"

    @property
    def needs_validation(self) -> bool:
        return self.monitor != TRAINING_LOSS

    def _check_mode(self, declared: bool | None) -> None:
        """Find the mode if none was given, and warn of one that goes against the metric."""
        if self.monitor in (None, TRAINING_LOSS) or self._has_checked_mode:
            return
        higher = plateau_checks.direction(str(self.monitor), declared)[0]
        self._mode = self._mode or self._watched.get(str(self.monitor))
        if self._mode is not None:
            self._has_checked_mode = plateau_checks.warn_of_mode(str(self.monitor), self._mode, declared, self._warn)
        elif declared is not None or higher:
            self._mode = "max" if higher else "min"

    def score(self, outcome: Outcome) -> float | None:
        """Return the score of a trial, or None if it blew up."""
        if outcome.blew_up:
            return None
        if self.monitor is None:
            usual = (key for key in sorted(outcome.metrics, key=len) if _VALIDATION_LOSS.fullmatch(key))
            self.monitor = next((key for key in self._watched if key in outcome.metrics), next(usual, TRAINING_LOSS))
            self._mode = self._watched.get(self.monitor, "min")
        self._check_mode(outcome.higher_is_better.get(self.monitor))
        self._has_checked_mode = True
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
