"""The life of one rule while training runs."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.control import describe
from lightning_lr.control.history import Event, first_value
from lightning_lr.control.replan import replan
from lightning_lr.control.resume import monitor_of
from lightning_lr.schedules.run import Run
from lightning_lr.trainer.adapters.ranks import POLL_EVERY
from lightning_lr.trainer.binding.write_guard import WriteGuard
from lightning_lr.trainer.fit.rule_resume import ResumedRule
from lightning_lr.trainer.fit.run_length import RunLength
from lightning_lr.trainer.fit.tracker import LoopTracker, Position
from lightning_lr.trainer.messages import Warner, announce, say
from lightning_lr.trainer.plateau import plateau_checks
from lightning_lr.trainer.plateau.best_weights import BestWeights
from lightning_lr.trainer.plateau.handler import PlateauHandler
from lightning_lr.trainer.plateau.monitor import Monitor
from lightning_lr.trainer.requests import branch, cooldowns
from lightning_lr.trainer.requests.steering import Steering
from lightning_lr.trainer.state.training_state import TrainingState


class ActiveRule:
    """Passes the events of the training loop to the parts of one rule. It writes nothing before `start`."""

    def __init__(
        self,
        trainer: Trainer,
        resumed: ResumedRule,
        tracker: LoopTracker,
        run_length: RunLength,
        best_weights: BestWeights,
        state: TrainingState,
        warn: Warner,
    ) -> None:
        self._trainer, self._tracker, self._run_length, self._warn = trainer, tracker, run_length, warn
        self.resumed, self.claim, self.rule = resumed, resumed.claim, resumed.claim.rule
        self.engine, self.controller = resumed.engine, resumed.engine.controller
        self.clock, self.meter, self.trigger = resumed.clock, resumed.clock.meter, resumed.trigger
        loop = resumed.loop
        self.guard = WriteGuard(trainer, self.engine, loop.handed_to_swa, warn)
        self.steering = Steering(trainer, self.controller, self.rule.scale_file, loop, warn)
        self.monitor: Monitor | None = None
        if (plateau := self.controller.plan.plateau) is not None:
            same_metric = resumed.saved is not None and monitor_of(resumed.saved.plateau) == monitor_of(
                plateau.to_dict()
            )
            remembered = loop.monitor if same_metric else replace(loop.monitor, seen=False, reading=None)
            self.monitor = Monitor(trainer, plateau, tracker, remembered, self._on_metric, warn)
            cools = self.rule.cools_on("plateau")
            plateau_checks.check_early_stopping(trainer, plateau, cools, warn if same_metric else None)
            self._plateau = PlateauHandler(
                trainer, self.claim.key, self.controller, plateau, best_weights, state, cools, warn
            )
        self.batches_counted = tracker.position.batches
        self.last_used: list[float] = []
        self.has_ended_at_zero = False

    @property
    def ending(self) -> str | None:
        """Why this rule ends the run, or None if it does not."""
        controller, budget = self.controller, self.controller.plan.run.budget
        if budget is not None and self.rule.budget is not None and controller.progress.consumed >= budget:
            return "budget" if controller.cooling is None else "cooldown"
        return "schedule" if self.has_ended_at_zero else controller.ending

    def start(self) -> None:
        controller, binding, step = self.controller, self.engine.binding, self.controller.progress.step
        if self.monitor is not None:
            if controller.cooling is None:
                self.monitor.check_source()
            self._plateau.start()
        if self.rule.cools_on("resume"):
            branch.spare_the_trunk(self._trainer, starts_here=self.trigger is not None)
        self.guard.write()
        parts = (
            controller.plan.plateau,
            self.trigger,
            str(self._run_length),
            self.meter,
            step and f"resumed at step {step}",
        )
        say("; ".join(str(part) for part in (describe.headline(controller), *parts) if part))
        if (held := describe.held_below_peaks(controller)) is not None:
            say(held)
        if binding.missing():
            say(f"{binding.describe_missing()} Waiting for it to be added.")
        self._stop_if_ended()
        self._take_scale(looks_at_file=True)

    def _stop_if_ended(self) -> None:
        if self.ending:
            self._trainer.should_stop = True

    def ask_for_cooldown(self) -> None:
        if self.trigger is not None:
            self.trigger.request.make(True)

    def take_requests(self, *, looks_at_files: bool) -> None:
        """Set a scale, or start the cooldown, if that is due on all ranks."""
        self._take_scale(looks_at_file=looks_at_files)
        if self.trigger is not None and self.controller.cooling is None:
            self.trigger.begin_if_requested(self.controller, self.batches_counted, looks_at_files)
            if self.controller.cooling is not None:
                self.guard.write()

    def _take_scale(self, *, looks_at_file: bool) -> None:
        if self.steering.set_scale_if_due(self.batches_counted, looks_at_file):
            self.guard.undo_other_writes()
            self.guard.write()

    def sync_before_batch(self) -> None:
        """Take up what only the hooks of an epoch, a resume or a validation can have changed."""
        self.read_pending_metric()
        self.guard.hand_over_if_swa_has_started()
        self.guard.undo_other_writes()
        self.guard.write()

    def before_batch(self) -> None:
        controller = self.controller
        self.take_requests(looks_at_files=self.batches_counted % POLL_EVERY == 0)
        self.follow_deadline()
        if self.trigger is not None and controller.cooling is None:
            self.trigger.begin_if_deadline_is_near(controller)
        if self.guard.is_behind:
            self.guard.write()
        self.last_used = values = self.engine.binding.written
        if values:
            controller.record_use(values[0])

    def follow_deadline(self, slack: float = 0.0) -> None:
        """Move a cooldown in seconds on to the present time."""
        if (cooling := self.controller.cooling) is not None and cooling.second is not None:
            self.controller.cool_to(cooldowns.elapsed(self._trainer) - cooling.second + slack)
            self.guard.is_behind = True

    def advance(self, earlier: Position) -> None:
        controller, before, position = self.controller, earlier.progress, self._tracker.position
        self.guard.undo_other_writes()
        if position.progress.step != before.step:
            self.guard.count_update()
        progress = self.clock.advance(
            controller.progress, position.progress, trained=position.batches != earlier.batches
        )
        self.batches_counted = position.batches
        self.clock.check_warmup(controller, progress)
        controller.advance(progress)
        if progress.epoch != before.epoch:
            if self.monitor is not None:
                self.monitor.after_last_batch()
        elif progress.step == before.step:
            return
        self.guard.write_ahead()
        self._stop_if_ended()

    def limits(self) -> Run:
        """Return the run as the Trainer bounds it, whatever `total_steps` says."""
        sizes, epoch = self.controller.plan.run.epoch_sizes, self._tracker.position.progress.epoch
        return self.clock.run(self._run_length.measure(self.rule.interval, None, sizes, epoch))

    def replan(self, *, epoch_ended: bool) -> None:
        """Compare the run with the plan, and follow the run where it differs."""
        controller, progress, planned = self.controller, self.controller.progress, self.controller.plan.run
        if self.guard.handed_to_swa or (self.engine.change_of_plan and self.rule.on_change == "keep"):
            return
        past = self._run_length.real_past(planned, progress) if epoch_ended else planned.epoch_sizes
        run = self.clock.run(self._run_length.measure(self.rule.interval, self.rule.total_steps, past, progress.epoch))
        run = replace(run, stretch=planned.stretch)
        if run != planned:
            self.guard.undo_other_writes()
            event = replan(controller, run)
            controller.advance(progress)
            self.guard.write_ahead()
            announce(event)
        if self.trigger is not None:
            self.trigger.limits = self.limits()

    def after_validation(self) -> None:
        if self.monitor is not None and self.controller.cooling is None:
            self.monitor.after_validation()

    def read_pending_metric(self, *, last_chance: bool = True) -> None:
        if self.monitor is not None:
            self.monitor.read_pending(last_chance)

    def _on_metric(self, metric: float) -> None:
        if self.guard.handed_to_swa:
            return
        decision = self._plateau.handle(metric, self._tracker.position.batches)
        if decision.cooldown_reason is not None and self.trigger is not None:
            self.trigger.begin(self.controller, self.controller.progress, decision.cooldown_reason)
        if decision.stalled:
            self.guard.write_ahead()
        self._stop_if_ended()

    def note_abandoned_loss(self) -> None:
        """Note that recovery has dropped a step whose loss is finite, and may lie in a mean over the epoch."""
        if self.monitor is not None:
            self._plateau.saw_abandoned_loss = True

    def rewind(self, factor: float, **details: Any) -> Event:
        """Lower the rate for a rewind. While `StochasticWeightAveraging` sets the rate, it stays as it is."""
        if self.guard.handed_to_swa:
            return self.controller.rewind(1.0, first_value(self.engine.binding.read()), **details)
        event = self.controller.rewind(factor, first_value(self.controller.values()), **details)
        self.guard.write_ahead()
        return event

    def undo_cuts(self, factor: float, **details: Any) -> Event:
        """Give back the factor of rewinds that cured nothing."""
        event = self.controller.undo_cuts(factor, **details)
        self.guard.write_ahead()
        return event

    def join_new_groups(self) -> None:
        self.guard.undo_other_writes()
        events = self.engine.join_new_groups()
        for event in events.values():
            announce(event)
        joined = [group for group in self.controller.groups if group.place in events]
        for warning in describe.warnings_for(joined) if self.rule.sets_rate else ():
            self._warn(warning)
        self.guard.write()
