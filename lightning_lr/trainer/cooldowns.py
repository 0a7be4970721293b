"""When a cooldown starts, alike on all ranks, and how it ends the run."""

import math
from dataclasses import replace

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plan import Place
from lightning_lr.control.progress import Progress
from lightning_lr.control.state import State
from lightning_lr.optim.engine import Engine
from lightning_lr.schedules.run import Run, converting_to_steps
from lightning_lr.trainer import files, final_checkpoint, other_callbacks, ranks
from lightning_lr.trainer.messages import Warner, announce

CLOCK_SLACK = 0.01  # Seconds. The deadline was worked out from two readings of the Timer's clock.


class CooldownTrigger:
    """Building one refuses what could not work later. `limits` is the run as the Trainer bounds it."""

    def __init__(
        self, trainer: Trainer, cooldown: Cooldown, limits: Run, progress: Progress, requested: bool, warn: Warner
    ) -> None:
        self._trainer, self._cooldown, self.limits, self._warn = trainer, cooldown, limits, warn
        self._requested = requested
        self._meeting, self._asked_alone = ranks.Meeting(trainer), False
        self._max_time = _max_time(trainer) if cooldown.when == "deadline" else 0.0
        self._description = self._check_deadline() if cooldown.when == "deadline" else self._check_length(progress)
        self._stale_file = self._file_stamp()
        if self._stale_file:
            warn(
                f"The trigger file {cooldown.trigger_file} is there already, so it is ignored. "
                "Touch it again to start the cooldown."
            )

    def __str__(self) -> str:
        return self._description

    def request(self) -> None:
        self._requested = True
        self._meeting.post("cooldown")

    def is_requested(self, batches: int, on_all_ranks: bool) -> bool:
        """For a checkpoint, which rank zero writes. Another rank's request may not have been polled yet."""
        if self._cooldown.when != "request" or self._trainer.world_size == 1:
            return self._requested
        if on_all_ranks:
            self._meeting.all_come(f"save/{batches}")
        return self._requested or self._meeting.posted("cooldown") is not None

    def _check_minimum(self, end: float | None) -> None:
        """`end` is the first step at which the cooldown may end, if that is known."""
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
            final_checkpoint.check_folder(self._trainer, self._warn)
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

    def begin(self, state: State, values: dict[Place, float], reason: str) -> None:
        if self.limits.budget is not None:
            wanted, consumed, unit = (
                self._cooldown._amount(self.limits),
                state.progress.consumed,
                f"{self.limits.interval}s",
            )
            amount = max(min(wanted, self.limits.budget - consumed), 1e-9)
            if amount < wanted:
                self._warn.about_length(f"The cooldown is cut to {amount:g} {unit}, to end with the budget.")
            cooling = replace(self._cooldown._from(values, state.progress.step, amount), consumed=consumed, unit=unit)
            announce(state.begin_cooldown(cooling, reason))
            return
        step, limit = int(state.progress.step), self.limits.total_steps
        steps = self._cooldown._steps(self.limits, step)
        if limit is not None and step + steps > limit:
            steps = max(limit - step, 1)
            self._warn.about_length(f"The cooldown is cut to {steps} steps, to end at the Trainer's limit of {limit}.")
        announce(state.begin_cooldown(self._cooldown._from(values, step, steps), reason))

    def begin_if_due(self, engine: Engine, batches: int) -> bool:
        cooldown, state = self._cooldown, engine.controller.state
        if cooldown.when == "deadline":
            now = elapsed(self._trainer)
            left = self._max_time - now
            if left <= cooldown._seconds(self._max_time):
                cooling = cooldown._from(engine.next_values(), state.progress.step, max(left, 1e-9), now)
                announce(state.begin_cooldown(cooling, "max_time is running out"))
        elif cooldown.when == "request" and self._is_wanted(batches):
            self._requested = False
            self.begin(state, engine.next_values(), "on request")
        return state.cooling is not None

    def _is_wanted(self, batches: int) -> bool:
        trainer, polling = self._trainer, batches % ranks.POLL_EVERY == 0
        wanted = self._requested or (polling and self._file_stamp() not in (None, self._stale_file))
        if trainer.world_size == 1:
            return wanted
        if polling:
            return trainer.strategy.reduce_boolean_decision(wanted, all=False)
        if wanted and not self._asked_alone:  # A request that not all ranks share waits for the next poll.
            self._asked_alone = not self._meeting.all_come(f"cooldown/{batches}")
            return not self._asked_alone
        return False

    def _file_stamp(self) -> object:
        path = self._cooldown.trigger_file
        return files.stamp(path) if path is not None and self._trainer.is_global_zero else None


def _max_time(trainer: Trainer) -> float:
    if (limit := other_callbacks.max_time(trainer)) is None:
        raise ValueError('Cooldown(when="deadline") ends as time runs out: give the Trainer a max_time.')
    return float(trainer.strategy.broadcast(limit))


def elapsed(trainer: Trainer) -> float:
    """Rank zero's training time. Lightning's `Timer` makes the same call at every batch."""
    timer = other_callbacks.find(trainer, Timer)
    if timer is None:
        raise ValueError("The checkpoint is within a cooldown towards a deadline: give the Trainer its max_time.")
    return float(trainer.strategy.broadcast(timer.time_elapsed()))
