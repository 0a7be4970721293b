"""When a cooldown starts, alike on all ranks, and how it ends the run."""

import os
import time
import uuid

import torch
from lightning.pytorch import Trainer

from lightning_lr.control.controller import Controller
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.state import State
from lightning_lr.schedules.run import Run, laying_out
from lightning_lr.trainer import internals, neighbours
from lightning_lr.trainer.messages import Warner, announce, say
from lightning_lr.trainer.metrics import validates
from lightning_lr.trainer.saved import LoopState

POLL_EVERY = 10  # Batches.
_WAIT_FOR_RANKS = 3.0  # Seconds.


class CooldownStarter:
    """`limits` is the run as the Trainer bounds it."""

    def __init__(self, trainer: Trainer, cooldown: Cooldown, limits: Run, warn: Warner) -> None:
        self._trainer, self._cooldown, self._limits, self._warn = trainer, cooldown, limits, warn
        self._timer = neighbours.find(trainer, "Timer")
        self._stale_file: tuple[int, int] | None = None
        self._asked_alone = False
        self._token = trainer.strategy.broadcast(uuid.uuid4().hex)

    def check(self, step: int) -> str:
        """Refuse at the start what could not work later, and say what is planned."""
        cooldown = self._cooldown
        if cooldown.when == "deadline":
            return self._check_deadline()
        if cooldown.when == "resume" and step == 0:
            raise ValueError('Cooldown(when="resume") branches from a checkpoint, and none was given: pass ckpt_path.')
        with laying_out(cooldown):
            steps = cooldown._steps(self._limits, step)
        limit = self._limits.total_steps
        if limit is not None and step + steps > limit:
            message = (
                f"A cooldown of {steps} steps from step {step} does not fit before the Trainer's limit of {limit} "
                f"steps. Shorten it, or raise max_steps or max_epochs to allow {step + steps} steps."
            )
            if (cooldown.when == "resume" or step == 0) and not neighbours.is_trial(self._trainer):
                raise ValueError(message)
            self._warn.about_length(message)
        self._stale_file = self._file_stamp()
        if self._stale_file:
            self._warn(
                f"The trigger file {cooldown.trigger_file} is there already, so it is ignored. "
                "Touch it again to start the cooldown."
            )
        share = limit is None and str(cooldown.length).endswith("%")
        length = f"{cooldown.length} of the steps until then" if share else f"{steps} steps"
        return f"cooldown of {length} on {cooldown.when}"

    def _check_deadline(self) -> str:
        if self._timer is None or self._timer.time_remaining() is None:
            raise ValueError('Cooldown(when="deadline") ends as time runs out: give the Trainer a max_time.')
        self._max_time = self._timer.time_remaining() + self._timer.time_elapsed()
        self._seconds = self._cooldown._seconds(self._max_time)
        if self._seconds > self._max_time + 1e-3:
            raise ValueError(
                f"A cooldown of {self._seconds:g} seconds does not fit into the max_time of {self._max_time:g} "
                "seconds. Shorten it, or raise max_time."
            )
        if self._seconds > self._timer.time_remaining() + 1:
            self._warn(f"Only {self._timer.time_remaining():.0f} seconds of max_time are left for the cooldown.")
        return f"cooldown over the last {self._seconds:g} seconds"

    def begin(self, state: State, values: list[float], reason: str) -> None:
        step, limit = int(state.step), self._limits.total_steps
        steps = self._cooldown._steps(self._limits, step)
        if limit is not None and step + steps > limit:
            steps = max(limit - step, 1)
            self._warn.about_length(f"The cooldown is cut to {steps} steps, to end at the Trainer's limit of {limit}.")
        announce(state.begin_cooldown(self._cooldown, steps, values, reason))

    def before_batch(self, controller: Controller, loop: LoopState) -> bool:
        """Start the cooldown if its time has come."""
        if self._cooldown.when == "deadline":
            now = elapsed(self._trainer)
            left = self._max_time - now
            if left > self._seconds:
                return False
            reason = "max_time is running out"
            announce(controller.state.begin_cooldown(self._cooldown, max(left, 1e-9), controller.values(), reason, now))
            return True
        if self._cooldown.when != "request" or not self._requested(loop):
            return False
        loop.cooldown_requested = False
        self.begin(controller.state, controller.values(), "on request")
        return True

    def _requested(self, loop: LoopState) -> bool:
        trainer, polling = self._trainer, loop.batches % POLL_EVERY == 0
        wanted = loop.cooldown_requested or (polling and self._file_stamp() not in (None, self._stale_file))
        if trainer.world_size == 1:
            return wanted
        if polling:
            return trainer.strategy.reduce_boolean_decision(wanted, all=False)
        if wanted and not self._asked_alone:
            self._asked_alone = not self._all_ranks_ask(loop.batches)
            return not self._asked_alone
        return False

    def _all_ranks_ask(self, batch: int) -> bool:
        """A collective call would hang if only some ranks made it, so they meet in the key-value store.
        The first verdict stored binds all. A request that not all share waits for the next poll."""
        if not torch.distributed.is_initialized():
            return False
        store, key = (
            torch.distributed.distributed_c10d._get_default_store(),
            f"lightning_lr/{self._token}/{batch}",
        )
        give_up, asking = time.monotonic() + _WAIT_FOR_RANKS, store.add(key, 1)
        while asking < self._trainer.world_size and time.monotonic() < give_up:
            time.sleep(0.005)
            asking = store.add(key, 0)
        verdict = "now" if asking == self._trainer.world_size else "later"
        return store.compare_set(f"{key}/verdict", "", verdict) == b"now"

    def _file_stamp(self) -> tuple[int, int] | None:
        if self._cooldown.trigger_file is None or not self._trainer.is_global_zero:
            return None
        try:
            status = os.stat(os.path.expanduser(self._cooldown.trigger_file))
        except OSError:
            return None
        return status.st_mtime_ns, status.st_ctime_ns


def elapsed(trainer: Trainer) -> float:
    """Rank zero's training time. Lightning's `Timer` makes the same call at every batch."""
    timer = neighbours.find(trainer, "Timer")
    if timer is None:
        raise ValueError("The checkpoint is within a cooldown towards a deadline: give the Trainer its max_time.")
    return float(trainer.strategy.broadcast(timer.time_elapsed()))


def conclude(trainer: Trainer, loop: LoopState) -> None:
    """Make the final validation and checkpoint, where the Trainer's own settings have not."""
    if loop.validated_at != loop.batches and validates(trainer):
        neighbours.validate_aside(trainer, trainer.current_epoch - 1)
    savers = [c for c in trainer.checkpoint_callbacks if neighbours.is_a(c, "ModelCheckpoint")]
    if savers and not neighbours.is_trial(trainer):
        if all(internals.last_saved_step(saver) != trainer.global_step for saver in savers):
            path = os.path.join(getattr(savers[0], "dirpath", ""), f"cooldown-step={trainer.global_step}.ckpt")
            trainer.save_checkpoint(path)
            say(f"Saved the cooled-down model to {path}")
