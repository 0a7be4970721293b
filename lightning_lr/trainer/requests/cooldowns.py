"""Decides when a cooldown starts, alike on all ranks."""

import math
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer

from lightning_lr.control.adjustments.base import Turn
from lightning_lr.control.controller import Controller
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.fields import Fields
from lightning_lr.control.plan import Place
from lightning_lr.control.progress import Progress
from lightning_lr.control.state import SavedRule
from lightning_lr.schedules.run import Run, converting_to_steps
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.reporter import announce, say, warn, warn_of_length
from lightning_lr.trainer.requests.rank_request import RankRequest
from lightning_lr.trainer.requests.trigger_file import TriggerFile
from lightning_lr.trainer.trials import in_trial

CLOCK_SLACK = 0.01  # Seconds. The deadline was worked out from two readings of the Timer's clock.
_STEPS_TO_TIME = 3  # The first is slow.


class CooldownTrigger:
    """Starts the cooldown of one rule. Creating it refuses a cooldown that does not fit the Trainer's `limits`."""

    def __init__(self, trainer: Trainer, cooldown: Cooldown, limits: Run, progress: Progress, loop: Fields) -> None:
        self._trainer = trainer
        self._cooldown = cooldown
        self.limits = limits
        self._request = RankRequest(trainer, progress.step, loop.of_type("cooldown_requested", bool) or None)
        is_timed = cooldown.when == "early_stop" and other_callbacks.max_time(trainer) is not None
        self._max_time = _max_time(trainer) if cooldown.when == "deadline" or is_timed else 0.0
        if cooldown.when == "early_stop" and not other_callbacks.find(trainer, EarlyStopping) and not in_trial(trainer):
            raise ValueError('Cooldown(when="early_stop") waits for an EarlyStopping callback: add one to the Trainer.')
        self._description = self._check_deadline() if cooldown.when == "deadline" else self._check_length(progress)
        self._file: TriggerFile | None = None
        if cooldown.trigger_file is not None and not in_trial(trainer):
            seen = loop.optional("trigger_file_seen", loop.section)
            first_seen = None if seen is None else (seen.of_type(0, str), seen.of_type(1, str))
            self._file = TriggerFile(trainer, cooldown.trigger_file, first_seen)
            if self._file.was_touched_before_the_job:
                say("The trigger file has been touched since this checkpoint. To train on instead, remove that file.")
                self.ask()

    def ask(self) -> None:
        self._request.make(True)

    def save(self, batches: int, on_all_ranks: bool) -> dict[str, Any]:
        return {
            "cooldown_requested": bool(self._request.waiting(batches, on_all_ranks)),
            "trigger_file_seen": None if self._file is None else self._file.first_seen,
        }

    def __str__(self) -> str:
        return self._description

    def _earliest_end(self) -> int:
        """Return the first step at which the cooldown can stop the Trainer, as far as that is known."""
        if not self._cooldown.stop:
            return 0
        return other_callbacks.fewest_steps(self._trainer, self.limits)

    def _check_length(self, progress: Progress) -> str:
        cooldown = self._cooldown
        step = int(progress.step)
        if cooldown.when == "resume" and step == 0:
            raise ValueError('Cooldown(when="resume") branches from a checkpoint, and none was given: pass ckpt_path.')
        if self.limits.budget is None:
            return self._check_steps(step)
        amount = cooldown._amount(self.limits, progress.consumed)
        left = self.limits.budget - progress.consumed
        if amount > left and (cooldown.when == "resume" or step == 0):
            raise ValueError(
                f"A cooldown of {amount:g} {self.limits.interval}s does not fit into the {left:g} that are left of the "
                "budget. Shorten it, or raise the budget."
            )
        return f"cooldown of {amount:g} {self.limits.interval}s on {cooldown.when}"

    def _check_steps(self, step: int) -> str:
        cooldown = self._cooldown
        limit = self.limits.total_steps
        with converting_to_steps(cooldown):
            steps = cooldown._steps(self.limits, step)
        must_fit = (cooldown.when == "resume" or step == 0) and not other_callbacks.is_dev_run(self._trainer)
        if must_fit and limit is not None and step + steps > limit:
            raise ValueError(
                f"A cooldown of {steps} steps from step {step} does not fit before the Trainer's limit of {limit} "
                f"steps. Shorten it, or raise max_steps or max_epochs to allow {step + steps} steps."
            )
        if cooldown.when == "resume" and step + steps < self._earliest_end():
            raise ValueError(
                f"{other_callbacks.describe_minimum(self._trainer)}, so it would train on after this cooldown has "
                f"ended at step {step + steps}. Lower those."
            )
        share = (limit is None or cooldown.when == "early_stop") and str(cooldown.length).endswith("%")
        length = f"{cooldown.length} of the steps until then" if share else f"{steps} steps"
        return f"cooldown of {length} on {cooldown.when}"

    def _check_deadline(self) -> str:
        seconds = self._cooldown._seconds(self._max_time)
        if seconds > self._max_time + 1e-3:
            raise ValueError(
                f"A cooldown of {seconds:g} seconds does not fit into the max_time of {self._max_time:g} "
                "seconds. Shorten it, or raise max_time."
            )
        if seconds > (left := self._max_time - elapsed(self._trainer)) + 1:
            warn(self._trainer, f"The cooldown is cut to {max(left, 0):.0f} seconds, to end with max_time.")
        return f"cooldown over the last {seconds:g} seconds"

    def begin(
        self, rule: Controller | SavedRule, progress: Progress, reason: str, values: dict[Place, float] | None = None
    ) -> None:
        """Start the cooldown from `values`, which by default are those of the rule."""
        cooldown = self._cooldown
        limits = self.limits
        step = int(progress.step)
        values = rule.start_values(Turn.COOLDOWN) if values is None else values
        if limits.budget is not None:
            wanted = cooldown._amount(limits, progress.consumed)
            unit = f"{limits.interval}s"
            amount = max(min(wanted, limits.budget - progress.consumed), 1e-9)
            if amount < wanted and cooldown.when != "early_stop":
                warn_of_length(self._trainer, f"The cooldown is cut to {amount:g} {unit}, to end with the budget.")
            cooling = replace(cooldown._from(values, step, amount), consumed=progress.consumed, unit=unit)
        else:
            steps = cooldown._steps(limits, step)
            limit = limits.total_steps
            if step + steps < (end := min(self._earliest_end(), limit or math.inf)):
                steps = int(end - step)
                say(f"{other_callbacks.describe_minimum(self._trainer)}, so the cooldown lasts until step {end}.")
            if limit is not None and step + steps > limit:
                steps = max(limit - step, 1)
                if cooldown.when != "early_stop":
                    message = f"The cooldown is cut to {steps} steps, to end at the Trainer's limit of {limit}."
                    warn_of_length(self._trainer, message)
            cooling = cooldown._from(values, step, steps)
        announce(rule.begin_cooldown(cooling, reason))

    def begin_if_requested(self, controller: Controller, batches: int, looks_at_file: bool) -> None:
        """Start the cooldown if a call or the trigger file asks for it. A look at the file is a collective call."""
        wanted = self._request.due(batches, controller.progress.step)
        if looks_at_file and self._file is not None:
            wanted = self._file.was_touched() or wanted
        if wanted and self._cooldown.when == "request":
            self.begin(controller, controller.progress, "on request")

    def begin_if_the_end_is_near(self, controller: Controller) -> None:
        """Start a cooldown that must end with a limit of the Trainer. Under `max_time` this is a collective call."""
        cooldown = self._cooldown
        progress = controller.progress
        if cooldown.when == "early_stop" and progress.step and self._reaches_the_limit(progress):
            self.begin(controller, progress, "the Trainer's limit is near")
        elif self._max_time:
            now = elapsed(self._trainer)
            if (left := self._max_time - now) <= self._seconds(progress, now):
                values = controller.start_values(Turn.COOLDOWN)
                cooling = cooldown._from(values, progress.step, max(left, 1e-9), now)
                announce(controller.begin_cooldown(cooling, "max_time is running out"))

    def _reaches_the_limit(self, progress: Progress) -> bool:
        limits = self.limits
        if limits.budget is not None:
            return progress.consumed + self._cooldown._amount(limits, progress.consumed) >= limits.budget
        step = int(progress.step)
        return limits.total_steps is not None and step + self._cooldown._steps(limits, step) >= limits.total_steps

    def _seconds(self, progress: Progress, now: float) -> float:
        cooldown = self._cooldown
        if cooldown.when == "deadline":
            return cooldown._seconds(self._max_time)
        if progress.step < _STEPS_TO_TIME:
            return 0
        if self.limits.budget is not None:
            return now * cooldown._amount(self.limits, progress.consumed) / (progress.consumed or 1)
        return now * cooldown._steps(self.limits, int(progress.step)) / progress.step


def _max_time(trainer: Trainer) -> float:
    if (limit := other_callbacks.max_time(trainer)) is None:
        raise ValueError('Cooldown(when="deadline") ends as time runs out: give the Trainer a max_time.')
    return float(trainer.strategy.broadcast(limit))


def elapsed(trainer: Trainer) -> float:
    """Return the training time of rank zero. This is a collective call, as in Lightning's `Timer`."""
    timer = other_callbacks.find(trainer, Timer)
    if timer is None:
        raise ValueError("The checkpoint is within a cooldown towards a deadline: give the Trainer its max_time.")
    return float(trainer.strategy.broadcast(timer.time_elapsed()))
