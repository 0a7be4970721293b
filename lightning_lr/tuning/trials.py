"""`Trials`: runs the trials that a search asks for, checks that they can be compared, and keeps their record."""

import math
import time
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from tqdm.auto import tqdm

from lightning_lr.control.saved_search import Trial
from lightning_lr.trainer.adapters import ranks
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.rehearsal.original import Original
from lightning_lr.trainer.rehearsal.rehearsal import Rehearsal
from lightning_lr.trainer.reporter import say
from lightning_lr.tuning.first_step import FirstStep
from lightning_lr.tuning.interruptions import Interruptions
from lightning_lr.tuning.run_info import RunInfo
from lightning_lr.tuning.rungs import ALL_BATCHES, Limits, Result, Rung
from lightning_lr.tuning.scoring import Scoring
from lightning_lr.tuning.trial import Outcome, TrialDriver

_SAME_LOSS = 1e-3  # A device may add in another order each time.
_FROM_BAD_NUMBERS = (ValueError, RuntimeError, AssertionError, ArithmeticError)
_REACHES_THE_ORIGINAL = (
    "a trial changed your own model, and not only its copy. Something in the model reaches the original through a "
    "global variable, or a weak reference within another object. Use `self` there"
)


class NoComparison(Exception):
    """Says why the trials cannot be compared."""


class NeedsWholeValidation(Exception):
    """The module fails on a part of the validation set."""


class OutOfTime(Exception):
    """The search has had its share of `max_time`."""


class Trials:
    def __init__(
        self,
        rehearsal: Rehearsal,
        run: RunInfo,
        limits: Limits,
        scoring: Scoring,
        interruptions: Interruptions,
        bar: Any,
    ) -> None:
        self._rehearsal = rehearsal
        self._run = run
        self._limits = limits
        self._scoring = scoring
        self._interruptions = interruptions
        self._bar = bar
        self._original = Original(rehearsal.model)
        self._meeting = ranks.Meeting(rehearsal.trainer) if rehearsal.trainer.world_size > 1 else None
        self._outcomes: dict[float, Outcome] = {}  # The latest of each peak.
        self._error: str | None = None
        self._has_finished_one = False
        self.listed: list[Trial] = []
        self.spent: float = run.cost
        self.first_step: FirstStep | None = None

    @property
    def failure(self) -> str | None:
        """The error that the trials end with, if none has finished."""
        if self._has_finished_one or self._error is None or self.wreck is not None:
            return None
        return f"the trials fail with {self._error}. If that is work for the real run, check `in_trial(self.trainer)`"

    @property
    def wreck(self) -> str | None:
        """In words, that every trial has blown up, if the one with the lowest peak leaves no doubt of it."""
        if self._has_finished_one or not self._outcomes or not self._outcomes[min(self._outcomes)].is_wrecked:
            return None
        return f"Every trial blew up, down to a peak of {min(self._outcomes):.3g}, so the run would too."

    def run(
        self, peak: float, rung: Rung, is_listed: bool, factors: Mapping[str, float] | None = None
    ) -> tuple[Result, float]:
        """Run one trial. Return its result, and what it has cost."""
        self._bar.set_postfix(peak=f"{peak:.3g}")
        began = time.monotonic()
        outcome = self._outcome_of(PeakChoice(peak=peak, factors=factors or {}), rung)
        spent = outcome.steps + outcome.val_batches * self._run.steps_per_batch
        self.spent += spent
        if not self._outcomes:
            self._tell_the_time(outcome.seconds_per_step or (time.monotonic() - began) / max(spent, 1))
        self._outcomes[peak] = outcome
        self._has_finished_one |= not outcome.blew_up
        self._check_the_original()
        self._check_first_step(outcome.first_step)
        if is_listed:
            self.listed.append(Trial(peak, outcome.steps, self._scoring.score(outcome)))
        if self._interruptions.is_out_of_time:
            raise OutOfTime
        return self._scoring.result(outcome), spent

    def run_with_factors(self, peak: float, rung: Rung, factors: Mapping[str, float]) -> tuple[Result, float]:
        return self.run(peak, rung, False, factors)

    def _outcome_of(self, choice: PeakChoice, rung: Rung) -> Outcome:
        driver = TrialDriver(self._run, rung.steps, self._limits.run_steps, self._interruptions, self._bar.update)
        outcome = driver.outcome
        error = None
        try:
            self._rehearsal.trial(driver, choice, rung.val_batches if self._scoring.needs_validation else 0)
        except Exception as caught:
            error = caught
            outcome.is_wrecked = driver.has_spoiled_weights()
            traceback.clear_frames(error.__traceback__)
        cause = None if error is None else repr(error)
        if (cause := cause if self._meeting is None else self._meeting.first_failure(cause)) is None:
            return outcome
        self._error = cause
        self._judge_error(error, outcome, rung)
        outcome.blew_up = True
        return outcome

    def _judge_error(self, error: Exception | None, outcome: Outcome, rung: Rung) -> None:
        """Return if an error may come from a blow-up, as when `torch.distributions` refuses NaN. Otherwise raise."""
        is_partial = rung.val_batches < min(max(self._limits.val_batches, default=0), ALL_BATCHES)
        is_numeric = isinstance(error, _FROM_BAD_NUMBERS) and not isinstance(error, torch.cuda.OutOfMemoryError)
        own = outcome.is_wrecked, outcome.is_validating and is_partial, is_numeric and outcome.steps > 0, outcome.steps
        wrecked, partial, numeric, steps = map(max, zip(*ranks.gather(self._rehearsal.trainer, own), strict=True))
        outcome.is_wrecked = bool(wrecked)
        outcome.steps = int(steps)
        outcome.val_batches = 0
        if wrecked:
            return
        if partial and not self._has_finished_one:
            self.spent += outcome.steps
            raise NeedsWholeValidation
        if numeric:
            return
        if not self._rehearsal.is_within_fit and error is not None:
            raise error
        raise NoComparison(
            f"a trial failed with {self._error}. If that is work for the real run, check `in_trial(self.trainer)`"
        )

    def _tell_the_time(self, seconds_per_step: float) -> None:
        self._bar.clear()
        seconds = (self._limits.allowed + self._run.cost) * seconds_per_step
        say(f"At this speed the search takes up to about {tqdm.format_interval(seconds + 1)}.")

    def _check_the_original(self) -> None:
        was_changed = self._original.mend()
        is_damaged = was_changed and self._original.has_changed()
        changed, damaged = ranks.sums(self._rehearsal.trainer, [was_changed, is_damaged])
        if damaged:
            raise RuntimeError(f"The model's weights cannot be trusted: {_REACHES_THE_ORIGINAL}, and build it anew.")
        if changed:
            raise NoComparison(_REACHES_THE_ORIGINAL)

    def _check_first_step(self, step: FirstStep | None) -> None:
        """Refuse trials whose first losses differ, though they had the same batches and random numbers."""
        first = self.first_step = self.first_step or step
        differs = False
        if first is not None and step is not None and step.draws is not None and step.draws == first.draws:
            differs = math.isfinite(step.loss) and not math.isclose(step.loss, first.loss, rel_tol=_SAME_LOSS)
        if ranks.sums(self._rehearsal.trainer, [differs])[0]:
            raise NoComparison(
                "the trials did not start alike. Their first losses differed on the same batch, so the model keeps "
                "state outside itself, or draws random numbers without a seed. Keep such state in the module, and "
                "draw from the global generators"
            )
