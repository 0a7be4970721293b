"""One rule at work during one fit: it counts the progress and keeps the optimizer's values right."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.control.history import first_value
from lightning_lr.control.state import State
from lightning_lr.optim.binding import Binding, group_labels
from lightning_lr.trainer import (
    cooldowns,
    epoch_start,
    internals,
    late_groups,
    neighbours,
    planning,
    run_length,
    watchdog,
)
from lightning_lr.trainer.logs import RateLog
from lightning_lr.trainer.messages import Warner, announce, say
from lightning_lr.trainer.metrics import MetricFeed
from lightning_lr.trainer.rule import Rule
from lightning_lr.trainer.saved import LoopState

_CLOCK_SLACK = 0.01  # Seconds. The deadline was worked out from two readings of the Timer's clock.


class Fit:
    """Built in `on_fit_start`, while the optimizer still holds the launched values and not a checkpoint's.

    The next value is written as soon as a batch ends, so whoever reads the optimizer in between sees it.
    """

    def __init__(self, trainer: Trainer, rule: Rule, optimizer: int | None, siblings: Callable[[], list["Fit"]]):
        self.trainer, self.rule, self._siblings = trainer, rule, siblings
        self.strategy, self.warn = trainer.strategy, Warner(trainer)
        self.binding = Binding(trainer.optimizers, rule.hyperparameter, optimizer, rule.groups)
        self.started = self.running = False
        self._launched_counts = [len(each.param_groups) for each in trainer.optimizers]
        self.binding.adopt_new_groups()
        self._refuse_overlap()
        planning.check_rule(trainer, rule, self.binding)

    def plan(self, saved: tuple[State, LoopState] | None) -> None:
        """Work the plan out, and write nothing."""
        trainer = self.trainer
        if saved is None and trainer.global_step == 0:
            for slot in self.binding.slots:
                slot.base = slot.unscheduled()  # With anything that `on_fit_start` hooks did to it.
        self._adopt()
        start = planning.plan_fit(trainer, self.rule, self.binding, saved, self.warn)
        self.controller, self.loop, self._starter, self.summary = start
        self.loop.handed_to_swa &= neighbours.find(trainer, "StochasticWeightAveraging") is not None
        if not self.loop.handed_to_swa and (idle := watchdog.foreseen_idle_epoch(self.controller)):
            self.warn.about_length(idle, topic="idle epoch")

    def start(self, saved: tuple[State, LoopState] | None) -> None:
        self.plan(saved)
        trainer, plateau = self.trainer, self.controller.plan.plateau
        self.feed = None if plateau is None else MetricFeed(trainer, plateau, self.loop, self._take, self.warn)
        self._log = RateLog(trainer) if self.rule.log else None
        self._counts_batches = run_length.counts_batches(trainer)
        self._batch_began: int | None = None
        self._first_batch = self._needs_review = True
        self._unvalidated = False
        self._moved = self.loop.epoch_batches > 0
        self.started = self.running = True
        self._rename()
        self._write()
        say(self.summary)
        if self.binding.missing():
            say(f"{self.binding.describe_missing()} Waiting for it to be added.")
        cooling = self.controller.state.cooling
        if cooling is not None and cooling.finished and cooling.stop:
            self.warn("The checkpoint ends a cooldown, so the run stops here. Leave the Cooldown out to train on.")
            trainer.should_stop = True

    def before_batch(self) -> None:
        if self._needs_review or self.binding.has_new_groups():
            self._review()
        state = self.controller.state
        if state.cooling is None:
            if self._starter is not None and self._starter.before_batch(self.controller, self.loop):
                self._write()
        elif state.cooling.second is not None:
            self.controller.cool_to(cooldowns.elapsed(self.trainer) - state.cooling.second)
            self._write()
        self._batch_began, self._unvalidated = internals.batches_processed(self.trainer), False
        values = self.binding.written
        if self._log is not None:
            self._log.show(values)
        if not self._moved:
            self._moved = any(values)
        if state.step >= state.history.next_sample and values:
            state.history.sample(state.step, values[0])

    def _review(self) -> None:
        """What only the start of an epoch, a resume or a validation can have changed."""
        trainer = self.trainer
        self._needs_review = False
        if self._first_batch:
            self._first_batch = False
            epoch_start.catch_up(trainer, self.warn)
        self.settle()
        if self.rule.sets_rate and not self.loop.handed_to_swa and neighbours.swa_has_started(trainer):
            self.loop.handed_to_swa = True
            announce(self.controller.state.record("swa", value=first_value(self.binding.written)))
        self.before_update()
        if self.loop.epoch_batches and internals.is_first_batch(trainer):  # The last one was left early.
            self._end_epoch()
        self._write()

    def before_update(self) -> None:
        if self.binding.has_new_groups():
            self._join()
        self._undo_other_writes()

    def after_batch(self) -> None:
        if self._log is not None:
            self._log.write()
        self._undo_other_writes()
        self._count_batch()

    def _count_batch(self) -> None:
        trainer, loop, controller = self.trainer, self.loop, self.controller
        self._batch_began, self._unvalidated = None, True
        loop.batches += 1
        loop.epoch_batches += 1
        step = loop.batches if self._counts_batches else trainer.global_step
        moved = step != controller.state.step
        controller.advance(step)
        if trainer.is_last_batch:
            self._end_epoch()
        elif not moved:
            return
        self._write_ahead()
        cooling = controller.state.cooling
        if cooling is not None and cooling.finished and cooling.stop:
            trainer.should_stop = True

    def _end_epoch(self) -> None:
        state = self.controller.state
        several_steps = state.step - state.epoch_start > 1
        if not self._moved and several_steps and state.hyperparameter == "lr" and any(self.controller.peaks):
            self.warn.about_length(watchdog.idle_epoch(state.epoch, "was"), topic="idle epoch")
        self.loop.epoch_batches, self._moved = 0, False
        self.controller.advance(state.step, epoch_ended=True)
        if self.feed is not None:
            self.feed.after_last_batch()

    def after_validation(self) -> None:
        repeated = self.loop.validated_at == self.loop.batches  # Some resumes run the last one again.
        self.loop.validated_at, self.loop.due = self.loop.batches, None
        self._unvalidated, self._needs_review = False, True
        if self.feed is not None and not repeated and self.controller.state.cooling is None:
            self.feed.after_validation()

    def after_epoch(self) -> None:
        """Usually the last batch has ended the epoch. A -1 from a hook, or a loader that ran dry, has not."""
        trainer = self.trainer
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if self._batch_began is not None or (self.loop.epoch_batches and not stopped and not self._first_batch):
            self._end_epoch()
            self._write_ahead()
        self._batch_began, self._unvalidated, self._needs_review = None, False, True
        if self.feed is not None:
            self.feed.at_epoch_end()

    def settle(self) -> None:
        if self.feed is not None:
            self.feed.settle()

    def _take(self, metric: float) -> None:
        controller = self.controller
        if self.loop.handed_to_swa or not (waited := controller.read(metric)):
            return
        if self._starter is not None and self.rule.cooldown is not None and self.rule.cooldown.when == "plateau":
            reason = f"the metric, at {metric:.6g}, has stopped improving"
            self._starter.begin(controller.state, controller.values(), reason)
        else:
            announce(controller.cut(metric, waited))
        self._write_ahead()

    def finish(self) -> None:
        self.settle()
        controller, cooling = self.controller, self.controller.state.cooling
        if self._first_batch:
            return
        if cooling is not None and cooling.second is not None:
            controller.cool_to(cooldowns.elapsed(self.trainer) - cooling.second + _CLOCK_SLACK)
        if cooling is not None and cooling.finished:
            if cooling.stop:
                cooldowns.conclude(self.trainer, self.loop)
        elif cooling is not None or (self.rule.cooldown is not None and self.rule.cooldown.when == "deadline"):
            self.warn.about_length("The run ended before its cooldown did. Resume it with a higher limit to finish.")
        elif not any(fit.controller.state.cooling or fit.loop.handed_to_swa for fit in self._started()):
            watchdog.check_end(controller, controller.state.tick, self.warn)
        if self.binding.missing():
            self.warn(f"A group never appeared, and nothing was scheduled for it: {self.binding.describe_missing()}")
        if controller.plan.plateau is not None and cooling is None and not controller.state.plateau_progress.readings:
            self.warn.about_length(
                f"The plateau rule never got a reading of {controller.plan.plateau.monitor!r}. It counts only "
                "validations after the warmup: validate more often, or shorten the warmup.",
                topic="no reading",
            )

    def state_dict(self) -> dict[str, Any]:
        if not self.running:
            return copy.deepcopy(self._final)
        loop = self.loop
        if self.binding.has_new_groups():
            self._join()
        if self._batch_began not in (None, internals.batches_processed(self.trainer)):
            self._count_batch()  # Saved after the update, but before our hook: by a signal, or on an error.
        if self.feed is not None and not self.controller.ignores_readings:
            loop = self.feed.before_saving(loop, self._unvalidated)
        return {**self.controller.state_dict(), "loop": dataclasses.asdict(loop)}

    def stop(self) -> dict[str, Any]:
        """Settle the state while the Trainer's loops can still be asked, for checkpoints saved later."""
        self._final: dict[str, Any] = self.state_dict()
        self.running = False
        for slot in self.binding.slots:
            slot.leave()
        return self._final

    def take_found_peaks(self) -> None:
        """After a finder has run within the fit, whatever it left in a group is that group's peak."""
        binding, state = self.binding, self.controller.state
        for slot, group, value, written in zip(
            binding.slots, state.groups, binding.read(), binding.written, strict=True
        ):
            if not math.isclose(value, written, rel_tol=1e-6):
                slot.base, group.peak = value, value * slot.scale
                state.record("peak_found", peak=group.peak)
        self.controller.regroup()

    def _write(self) -> None:
        if self.loop.handed_to_swa:
            self.binding.written = self.binding.read()
        else:
            self.binding.write(self.controller.values())

    def _write_ahead(self) -> None:
        if self.loop.handed_to_swa:
            return
        try:
            self.binding.write(self.controller.values())
        except Exception:  # A user's function may fail beyond the last step. If it is needed, it fails again.
            self._needs_review = True

    def _undo_other_writes(self) -> None:
        binding = self.binding
        if self.loop.handed_to_swa or not (changed := binding.overwritten()):
            return
        slot = binding.slots[changed[0]]
        self.warn(
            f"Other code wrote the {self.rule.hyperparameter} of group {group_labels(slot.optimizer)[slot.index]!r}, "
            "which ScheduleCallback owns and sets back. To leave a group to that code, "
            "list only the others in groups=.",
            topic="other writer",
        )
        binding.write(binding.written)

    def _adopt(self) -> None:
        self.binding.adopt_new_groups(lambda group: neighbours.is_ramped_backbone(self.trainer, group))
        self._refuse_overlap()

    def _join(self) -> None:
        self._undo_other_writes()
        known = len(self.binding.slots)
        self._adopt()
        joining = self.binding.records(known)
        for group in joining:
            announce(self.controller.join(group, self.rule.new_group_warmup))
        if self.rule.sets_rate:
            for note in self.controller.doubts_about(joining):
                self.warn(note)
        self.loop.late_groups = late_groups.describe(self.trainer, self._launched_counts)
        self._rename()
        self._write()
        if self._log is not None:
            self._log.show(self.binding.written)

    def _rename(self) -> None:
        for group, name in zip(self.controller.state.groups, self.binding.names, strict=True):
            group.name = name
        if self._log is not None:
            self._log.rename(self.binding.names, self.controller.peaks)

    def _started(self) -> list["Fit"]:
        return [fit for fit in self._siblings() if fit.started]

    def _refuse_overlap(self) -> None:
        others = (fit.binding.slots for fit in self._siblings() if fit is not self)
        taken = {(slot.place, slot.address) for slots in others for slot in slots}
        for slot in (slot for slot in self.binding.slots if (slot.place, slot.address) in taken):
            raise ValueError(
                f"Two rules set the {self.rule.hyperparameter} of group {group_labels(slot.optimizer)[slot.index]!r} "
                f"of optimizer {slot.place[0]}. Give each its own groups=, or multiply the schedules in one rule."
            )
