"""The life of one rule within a fit."""

import math
from dataclasses import replace
from typing import Any

from lightning_lr.control import describe
from lightning_lr.control.history import Event, first_value
from lightning_lr.control.plateau import Plateau
from lightning_lr.control.progress import Progress
from lightning_lr.control.replan import replan
from lightning_lr.control.resize import kept_in_epochs
from lightning_lr.control.resume import describe_sizes, monitor_of
from lightning_lr.control.state import SavedRule
from lightning_lr.optim.engine import Engine
from lightning_lr.schedules.run import Run
from lightning_lr.trainer import checkpoint
from lightning_lr.trainer.adapters import probe
from lightning_lr.trainer.adapters.ranks import POLL_EVERY
from lightning_lr.trainer.binding.claims import Claim
from lightning_lr.trainer.binding.write_guard import WriteGuard
from lightning_lr.trainer.budget.clock import BudgetClock
from lightning_lr.trainer.checkpoint import Saved
from lightning_lr.trainer.fit.shared import Shared
from lightning_lr.trainer.fit.tracker import Position, SavedPosition
from lightning_lr.trainer.plateau import plateau_checks
from lightning_lr.trainer.plateau.handler import PlateauHandler
from lightning_lr.trainer.plateau.monitor import Monitor
from lightning_lr.trainer.plateau.stock_timing import StockTiming
from lightning_lr.trainer.reporter import announce, say, warn
from lightning_lr.trainer.requests import branch, cooldowns
from lightning_lr.trainer.requests.cooldowns import CooldownTrigger
from lightning_lr.trainer.requests.steering import Steering
from lightning_lr.trainer.trials import in_trial


class ActiveRule:
    """Holds the features of one rule, and passes the events of the loop to them. It writes nothing before `start`."""

    def __init__(self, claim: Claim, saved: Saved | None, shared: Shared) -> None:
        self.claim = claim
        self.rule = rule = claim.rule
        self.earlier = None if saved is None else saved.rule
        self._trainer = shared.trainer
        self._tracker = shared.tracker
        self.run_length = shared.run_length
        self._loop = checkpoint.FRESH_LOOP if saved is None else saved.loop
        self.saved_position = SavedPosition.load(self._loop)
        self.leaves_cooldown = False  # The saved run had finished a cooldown, and this run has none.
        self.has_ended_at_zero = False
        self.last_used: list[float] = []
        self._batches_counted = shared.tracker.position.batches

        run = self._first_measure(rule.total_steps)
        self.clock = BudgetClock(self._trainer, rule, run, shared.budget, saved)
        self.meter = self.clock.meter
        progress = self.clock.resume(shared.tracker.position.progress)
        if self.earlier is not None:
            self._take_up(self.earlier, progress)
        self.trigger = self._build_trigger(progress)
        self.engine = self._build_engine(run, progress, shared)
        self.controller = self.engine.controller
        self.guard = WriteGuard(self._trainer, self.engine, saved)
        self.steering = Steering(self._trainer, self.controller, rule.scale_file, self._loop)
        self.monitor: Monitor | None = None
        self._timing: StockTiming | None = None
        if self.controller.plan.plateau is not None:
            self._watch(self.controller.plan.plateau, shared)

    def _first_measure(self, total_steps: int | None) -> Run:
        if self.earlier is None:
            return self.run_length.measure(self.rule.interval, total_steps)
        epoch = self._tracker.position.progress.epoch - self.saved_position.has_unseen_epoch_end
        return self.run_length.measure(self.rule.interval, total_steps, self.earlier.run.epoch_sizes, epoch)

    def _take_up(self, earlier: SavedRule, progress: Progress) -> None:
        earlier.move_to(progress)
        if earlier.cooling is not None and earlier.cooling.finished and self.rule.cooldown is None:
            warn(
                self._trainer,
                "The checkpoint ends a cooldown, but this run has no Cooldown, so the schedule takes over again.",
            )
            earlier.leave_cooldown()
            self.leaves_cooldown = True
        if self.rule.cools_on("plateau"):  # The run now ends with that cooldown.
            earlier.reopen_plateau()

    def _build_trigger(self, progress: Progress) -> CooldownTrigger | None:
        if self.rule.cooldown is None or (self.earlier is not None and self.earlier.cooling is not None):
            return None
        limits = self.clock.run(self._first_measure(None))
        return CooldownTrigger(self._trainer, self.rule.cooldown, limits, progress, self._loop)

    def _build_engine(self, run: Run, progress: Progress, shared: Shared) -> Engine:
        """Work out the plan, and compare it with the saved one."""
        rule = self.rule
        earlier = self.earlier
        branching = self.trigger if rule.cools_on("resume") else None
        plan = rule.plan(self.clock.run(run))
        if earlier is not None:
            if branching is not None:  # First, since a new plan must not move its start.
                branching.begin(earlier, progress, "at the resume")
            ends_by_epochs = rule.total_steps is None and self.run_length.ends_by_epochs(run)
            plan = kept_in_epochs(plan, earlier, ends_by_epochs=ends_by_epochs)
        lost = [group.description for group in shared.given_up if group.was_in(earlier)]
        binding = self.claim.binding
        engine = Engine(plan, binding, progress, earlier, rule.on_change, rule.new_group_warmup, shared.late, lost)
        if earlier is None and branching is not None:
            branching.begin(engine.controller, progress, "at the resume", engine.held_values())
        if earlier is not None and engine.controller.plan.run.stretch not in (None, earlier.run.stretch):
            announce(engine.controller.record("epochs_resized", changes=[describe_sizes(earlier.run, plan.run)]))
        return engine

    def _watch(self, plateau: Plateau, shared: Shared) -> None:
        trainer = self._trainer
        probe.require("Plateau", trainer)
        is_same = self.earlier is not None and monitor_of(self.earlier.plateau) == monitor_of(plateau.to_dict())
        cools = self.rule.cools_on("plateau")
        if (timing := self.rule.plateau_timing) is None:
            plateau_checks.check_early_stopping(trainer, plateau, cools, is_under_way=is_same)
        else:
            self._timing = StockTiming(trainer, plateau.monitor, timing, self._loop, self._tracker.position)
        self.monitor = Monitor(trainer, plateau, self._tracker, self._loop, is_same, self._on_reading)
        self._plateau = PlateauHandler(
            trainer, self.claim.key, self.controller, plateau, shared.best_weights, shared.training_state, cools
        )

    def save(self, position: Position, loop: dict[str, Any], on_all_ranks: bool) -> dict[str, Any]:
        """Return the state at a position that may be one batch ahead. `loop` has the entries of the whole fit."""
        ahead = position.batches != self._batches_counted
        consumed, tally = self.clock.save(self.controller.progress, position.progress.step, ahead, on_all_ranks)
        progress = replace(position.progress, consumed=consumed)
        loop = loop | tally | self.guard.save() | self.steering.save(position.batches, on_all_ranks)
        if self.trigger is not None and self.controller.cooling is None:
            loop |= self.trigger.save(position.batches, on_all_ranks)
        if self._timing is not None:
            loop |= self._timing.save()
        if self.monitor is not None:
            loop |= self.monitor.save(position, not self.controller.ignores_readings(progress), on_all_ranks)
        return checkpoint.encode(self.controller.saved(progress), loop)

    @property
    def ending(self) -> str | None:
        """Why this rule ends the run, or None if it does not."""
        controller = self.controller
        budget = self.controller.plan.run.budget
        if budget is not None and self.rule.budget is not None and controller.progress.consumed >= budget:
            return "budget" if controller.cooling is None else "cooldown"
        return "schedule" if self.has_ended_at_zero else controller.ending

    def start(self) -> None:
        controller = self.controller
        binding = self.engine.binding
        step = self.controller.progress.step
        if self.rule.may_end_the_run:
            probe.require("ending a run", self._trainer)
        if self.monitor is not None:
            if controller.cooling is None and not in_trial(self._trainer):
                self.monitor.check_source()
            self._plateau.start()
        if self.rule.cools_on("resume"):
            branch.spare_the_trunk(self._trainer, starts_here=self.trigger is not None)
        self.guard.write()
        parts = (
            controller.plan.plateau,
            self.trigger,
            str(self.run_length),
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

    def begin_cooldown(self, reason: str) -> None:
        if self.trigger is not None:
            self.trigger.begin(self.controller, self.controller.progress, reason)
            self.guard.write_ahead()

    def ask_for_cooldown(self) -> None:
        if self.trigger is not None:
            self.trigger.ask()

    def take_requests(self, *, looks_at_files: bool) -> None:
        """Set a scale, or start the cooldown, if that is due on all ranks."""
        self._take_scale(looks_at_file=looks_at_files)
        if self.trigger is not None and self.controller.cooling is None:
            self.trigger.begin_if_requested(self.controller, self._batches_counted, looks_at_files)
            if self.controller.cooling is not None:
                self.guard.write()

    def _take_scale(self, *, looks_at_file: bool) -> None:
        if self.steering.set_scale_if_due(self._batches_counted, looks_at_file):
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
        if self._timing is not None and (reading := self._timing.due(self._tracker.position)) is not None:
            self._on_metric(reading)
        self.take_requests(looks_at_files=self._batches_counted % POLL_EVERY == 0)
        self.follow_deadline()
        if self.trigger is not None and controller.cooling is None:
            self.trigger.begin_if_the_end_is_near(controller)
            self.guard.is_behind |= controller.cooling is not None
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
        controller = self.controller
        before = earlier.progress
        position = self._tracker.position
        self.guard.undo_other_writes()
        if position.progress.step != before.step:
            self.guard.count_update()
        progress = self.clock.advance(
            controller.progress, position.progress, trained=position.batches != earlier.batches
        )
        self._batches_counted = position.batches
        self.clock.check_warmup(controller, progress)
        controller.advance(progress)
        if self.monitor is not None:
            self.monitor.after_batch()
        if progress.epoch != before.epoch:
            if self.monitor is not None:
                self.monitor.after_last_batch()
        elif progress.step == before.step:
            return
        self.guard.write_ahead()
        self._stop_if_ended()

    def limits(self) -> Run:
        """Return the run as the Trainer bounds it, whatever `total_steps` says."""
        sizes = self.controller.plan.run.epoch_sizes
        epoch = self._tracker.position.progress.epoch
        return self.clock.run(self.run_length.measure(self.rule.interval, None, sizes, epoch))

    def expected_steps(self) -> int | None:
        """Return the run's length by the limit that comes first. That of a budget is known only after some steps."""
        by_limits = self.limits().total_steps or self.controller.plan.run.total_steps
        by_budget = self.clock.last_step(self.controller.progress)
        known = [math.ceil(round(steps, 6)) for steps in (by_limits, by_budget) if steps]
        return min(known, default=None)

    def replan(self, *, epoch_ended: bool) -> None:
        """Compare the run with the plan, and follow the run where it differs."""
        controller = self.controller
        progress = self.controller.progress
        planned = self.controller.plan.run
        if self.guard.handed_to_swa or (self.engine.change_of_plan and self.rule.on_change == "keep"):
            return
        past = self.run_length.real_past(planned, progress) if epoch_ended else planned.epoch_sizes
        run = self.clock.run(self.run_length.measure(self.rule.interval, self.rule.total_steps, past, progress.epoch))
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

    def _on_reading(self, metric: float) -> None:
        if self._timing is None:
            self._on_metric(metric)
        else:
            self._timing.latest = metric

    def _on_metric(self, metric: float) -> None:
        if self.guard.handed_to_swa:
            return
        decision = self._plateau.handle(metric, self._tracker.position.batches)
        if decision.cooldown_reason is not None:
            self.begin_cooldown(decision.cooldown_reason)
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
            warn(self._trainer, warning)
        self.guard.write()
