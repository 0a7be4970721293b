"""Decides when a cooldown starts, alike on all ranks."""

import math
import os
from dataclasses import replace

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer

from lightning_lr.control.adjustments.base import Turn
from lightning_lr.control.controller import Controller
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plan import Place
from lightning_lr.control.progress import Progress
from lightning_lr.control.state import SavedRule
from lightning_lr.schedules.run import Run, converting_to_steps
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.messages import Warner, announce
from lightning_lr.trainer.requests.files import SteeringFile
from lightning_lr.trainer.requests.rank_request import RankRequest

CLOCK_SLACK = 0.01  # Seconds. The deadline was worked out from two readings of the Timer's clock.


class CooldownTrigger:
    """Starts the cooldown of one rule. Creating it refuses a cooldown that does not fit the Trainer's `limits`."""

    def __init__(
        self, trainer: Trainer, cooldown: Cooldown, limits: Run, progress: Progress, requested: bool, warn: Warner
    ) -> None:
        self._trainer, self._cooldown, self.limits, self._warn = trainer, cooldown, limits, warn
        self.request = RankRequest(trainer, progress.step, requested or None)
        self._max_time = _max_time(trainer) if cooldown.when == "deadline" else 0.0
        self._description = self._check_deadline() if cooldown.when == "deadline" else self._check_length(progress)
        self._file = None if cooldown.trigger_file is None else SteeringFile(cooldown.trigger_file, warn)
        self._first_stamp: str | None = None  # It stays None until a look at the file has worked.
        self._file_was_touched()

    def __str__(self) -> str:
        return self._description

    def _check_minimum(self, end: float | None) -> None:
        """Warn if the Trainer will not stop at `end`, the first step at which the cooldown may end."""
        trainer, limits = self._trainer, self.limits
        min_steps, min_epochs = trainer.min_steps or 0, trainer.min_epochs or 0
        by_epochs = limits.step_at(min_epochs) if limits.epoch_sizes else math.inf
        early = min_steps > (end or trainer.global_step) or (
            min_epochs > trainer.current_epoch and by_epochs > (end or 0)
        )
        if self._cooldown.stop and early:
            self._warn.about_length(
                f"The Trainer will not stop before min_steps={trainer.min_steps} and min_epochs={trainer.min_epochs}. "
                f"A cooldown that ends sooner{f', as at step {end},' if end else ''} leaves it training at the "
                "cooldown's last rate. Lower those, or start the cooldown later.",
                topic="minimum",
            )

    def _check_length(self, progress: Progress) -> str:
        cooldown, step = self._cooldown, int(progress.step)
        if cooldown.when == "resume" and step == 0:
            raise ValueError('Cooldown(when="resume") branches from a checkpoint, and none was given: pass ckpt_path.')
        if cooldown.when == "resume":
            _check_folder(self._trainer, self._warn)
        if self.limits.budget is None:
            return self._check_steps(step)
        amount, left = cooldown._amount(self.limits), self.limits.budget - progress.consumed
        if amount > left and (cooldown.when == "resume" or step == 0):
            raise ValueError(
                f"A cooldown of {amount:g} {self.limits.interval}s does not fit into the {left:g} that are left of the "
                "budget. Shorten it, or raise the budget."
            )
        return f"cooldown of {amount:g} {self.limits.interval}s on {cooldown.when}"

    def _check_steps(self, step: int) -> str:
        cooldown, limit = self._cooldown, self.limits.total_steps
        with converting_to_steps(cooldown):
            steps = cooldown._steps(self.limits, step)
        if limit is not None and step + steps > limit:
            message = (
                f"A cooldown of {steps} steps from step {step} does not fit before the Trainer's limit of {limit} "
                f"steps. Shorten it, or raise max_steps or max_epochs to allow {step + steps} steps."
            )
            if (cooldown.when == "resume" or step == 0) and not other_callbacks.is_dev_run(self._trainer):
                raise ValueError(message)
            self._warn.about_length(message)
        self._check_minimum(step + steps)
        share = limit is None and str(cooldown.length).endswith("%")
        length = f"{cooldown.length} of the steps until then" if share else f"{steps} steps"
        return f"cooldown of {length} on {cooldown.when}"

    def _check_deadline(self) -> str:
        seconds, left = self._cooldown._seconds(self._max_time), self._max_time - elapsed(self._trainer)
        if seconds > self._max_time + 1e-3:
            raise ValueError(
                f"A cooldown of {seconds:g} seconds does not fit into the max_time of {self._max_time:g} "
                "seconds. Shorten it, or raise max_time."
            )
        if seconds > left + 1:
            self._warn(f"Only {left:.0f} seconds of max_time are left for the cooldown.")
        self._check_minimum(None)
        return f"cooldown over the last {seconds:g} seconds"

    def begin(
        self, rule: Controller | SavedRule, progress: Progress, reason: str, values: dict[Place, float] | None = None
    ) -> None:
        """Start the cooldown from `values`, which by default are those of the rule."""
        cooldown, limits, step = self._cooldown, self.limits, int(progress.step)
        values = rule.start_values(Turn.COOLDOWN) if values is None else values
        if limits.budget is not None:
            wanted, unit = cooldown._amount(limits), f"{limits.interval}s"
            amount = max(min(wanted, limits.budget - progress.consumed), 1e-9)
            if amount < wanted:
                self._warn.about_length(f"The cooldown is cut to {amount:g} {unit}, to end with the budget.")
            cooling = replace(cooldown._from(values, step, amount), consumed=progress.consumed, unit=unit)
        else:
            steps, limit = cooldown._steps(limits, step), limits.total_steps
            if limit is not None and step + steps > limit:
                steps = max(limit - step, 1)
                self._warn.about_length(
                    f"The cooldown is cut to {steps} steps, to end at the Trainer's limit of {limit}."
                )
            cooling = cooldown._from(values, step, steps)
        announce(rule.begin_cooldown(cooling, reason))

    def begin_if_requested(self, controller: Controller, batches: int, looks_at_file: bool) -> None:
        """Start the cooldown if a call or the trigger file asks for it. A look at the file is a collective call."""
        wanted = self.request.due(batches, controller.progress.step)
        if looks_at_file and self._file is not None:
            wanted = self._trainer.strategy.broadcast(self._file_was_touched()) or wanted
        if wanted and self._cooldown.when == "request":
            self.begin(controller, controller.progress, "on request")

    def begin_if_deadline_is_near(self, controller: Controller) -> None:
        cooldown = self._cooldown
        if cooldown.when == "deadline":
            now = elapsed(self._trainer)
            if (left := self._max_time - now) <= cooldown._seconds(self._max_time):
                values, step = controller.start_values(Turn.COOLDOWN), controller.progress.step
                cooling = cooldown._from(values, step, max(left, 1e-9), now)
                announce(controller.begin_cooldown(cooling, "max_time is running out"))

    def _file_was_touched(self) -> bool:
        """Say whether the trigger file has changed since the first look that worked. Only rank zero looks."""
        seen = self._file.look() if self._file is not None and self._trainer.is_global_zero else None
        if seen is not None and self._first_stamp is None:
            self._first_stamp = seen.stamp
            if seen.stamp:
                self._warn(
                    f"The trigger file {self._cooldown.trigger_file} is there already, so it is ignored. "
                    "Touch it again to start the cooldown."
                )
        return seen is not None and seen.stamp not in ("", self._first_stamp)


def _check_folder(trainer: Trainer, warn: Warner) -> None:
    """Warn if a cooldown that branches off a checkpoint saves into the folder of that checkpoint."""
    trunk = os.path.dirname(url_to_fs(str(trainer.ckpt_path))[1]) if trainer.ckpt_path else None
    for saver in other_callbacks.find_all(trainer, ModelCheckpoint):
        if trunk and saver.dirpath and os.path.realpath(url_to_fs(str(saver.dirpath))[1]) == os.path.realpath(trunk):
            warn(
                f"This cooldown branch saves into its trunk's folder, {saver.dirpath}, where it may replace or delete "
                "the trunk's checkpoints. Give ModelCheckpoint another dirpath."
            )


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
