"""One rule within a Trainer: its engine, and what feeds it readings and starts its cooldown."""

from collections.abc import Container
from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_lr.control import describe
from lightning_lr.control.history import Event, first_value, sentence
from lightning_lr.control.plan import Place, Plan
from lightning_lr.control.progress import Progress
from lightning_lr.control.replan import replan
from lightning_lr.control.resume import goal_of
from lightning_lr.optim.binding import group_labels
from lightning_lr.optim.engine import Engine
from lightning_lr.schedules.run import Run, converting_to_steps
from lightning_lr.trainer import cooldowns, other_callbacks, plateau_checks
from lightning_lr.trainer.best_weights import BestWeights
from lightning_lr.trainer.checkpoint import Saved, SavedLoop
from lightning_lr.trainer.claims import Claim
from lightning_lr.trainer.cooldowns import CooldownTrigger
from lightning_lr.trainer.messages import Warner, announce, say
from lightning_lr.trainer.meter import Meter
from lightning_lr.trainer.monitor import Monitor
from lightning_lr.trainer.ownership import GivenUp
from lightning_lr.trainer.run_length import RunLength
from lightning_lr.trainer.steering import Steering
from lightning_lr.trainer.tracker import LoopTracker, Position


class ActiveRule:
    """Building one works the plan out and gives its warnings. Nothing is written before `start`."""

    def __init__(
        self,
        trainer: Trainer,
        claim: Claim,
        tracker: LoopTracker,
        run_length: RunLength,
        saved: Saved | None,
        late: Container[Place],
        given_up: list[GivenUp],
        best_weights: BestWeights,
        warn: Warner,
    ) -> None:
        self._trainer, self._tracker, self._run_length, self._warn = trainer, tracker, run_length, warn
        self.claim, self.rule, self._best_weights = claim, claim.rule, best_weights
        rule, progress = claim.rule, tracker.position.progress
        earlier, loop = saved or (None, SavedLoop())
        self.saved, self.saved_ahead = earlier, loop.ahead_at is not None
        # An epoch that had only just ended is compared with the plan once the rule has started.
        past = (
            (earlier.run.epoch_sizes, progress.epoch - (self.saved_ahead and not loop.epoch_batches))
            if earlier
            else ((), 0)
        )
        run = run_length.measure(rule.interval, rule.total_steps, *past)
        self.meter = Meter.for_rule(trainer, rule, run)
        if self.meter is not None:
            run, progress = self._on_budget(run), self._resume_meter(self.meter, progress, saved)
        plan = Plan(rule.schedule, rule.plateau, run)
        self.batches_counted = tracker.position.batches
        self._limits_checked = False
        self.steering = Steering(trainer, rule.scale_file, loop.scale_requested, warn)
        self.leaves_cooldown = bool(
            earlier and earlier.state.cooling and earlier.state.cooling.finished and not rule.cooldown
        )
        if earlier is not None and self.leaves_cooldown:
            warn("The checkpoint ends a cooldown, and this run has none: the schedule takes over again.")
            earlier.state.cooling = None

        if earlier is not None and self._cools_on_plateau:
            earlier.state.readings.exhausted = False  # The run now ends with that cooldown.

        self.trigger: CooldownTrigger | None = None
        if rule.cooldown is not None and (earlier is None or earlier.state.cooling is None):
            limits = self._on_budget(run_length.measure(rule.interval, None, *past))
            self.trigger = CooldownTrigger(trainer, rule.cooldown, limits, progress, loop.cooldown_requested, warn)
        branch = self.trigger if rule.cooldown is not None and rule.cooldown.when == "resume" else None

        if earlier is not None:
            earlier.state.progress = progress
            if branch:  # Before the plans are compared, since the new one must not move where it starts.
                branch.begin(earlier.state, earlier.unscaled_values, "at the resume")
        lost = [group.description for group in given_up if group.was_in(earlier)]
        self.engine = Engine(plan, claim.binding, progress, earlier, rule.on_change, rule.new_group_warmup, late, lost)
        if branch and earlier is None:
            branch.begin(self.engine.controller.state, self.engine.held_values(), "at the resume")

        self.monitor: Monitor | None = None
        if (plateau := self.engine.controller.plan.plateau) is not None:
            same_metric = earlier is not None and goal_of(earlier.plateau)[0] == goal_of(plateau.to_dict())[0]
            remembered = loop.monitor if same_metric else replace(loop.monitor, seen=False, reading=None)
            self.monitor = Monitor(trainer, plateau, tracker, remembered, self._on_metric, warn)
            plateau_checks.check_early_stopping(trainer, plateau, self._cools_on_plateau, warn)
        self.handed_to_swa = loop.handed_to_swa and other_callbacks.find_swa(trainer) is not None
        self._write_failed = False
        self.last_used: list[float] = []
        self._last_moving_epoch = progress.epoch if loop.epoch_batches else None
        self._warn_of_plan()

    def _on_budget(self, run: Run) -> Run:
        return run if self.meter is None else replace(run, interval=self.meter.unit, budget=self.meter.size)

    def _resume_meter(self, meter: Meter, progress: Progress, saved: Saved | None) -> Progress:
        """A resume on another clock cannot know how much was consumed, unless the Trainer's Timer does."""
        if saved is not None and saved.loop.tally is not None and saved.rule.run.interval == meter.unit:
            meter.resume(saved.loop.tally)
            return replace(progress, consumed=saved.rule.state.progress.consumed)
        if progress.step and self.rule.budget is not None and self.rule.on_change != "restart":
            raise ValueError(
                f"The checkpoint does not say how many {meter.unit}s were consumed in its {progress.step:.0f} steps. "
                'Resume without budget=, or pass on_change="restart" to start the budget and the schedule here.'
            )
        return replace(progress, consumed=meter.total)

    @property
    def _cools_on_plateau(self) -> bool:
        return self.rule.cooldown is not None and self.rule.cooldown.when == "plateau"

    @property
    def ending(self) -> str | None:
        """Why this rule ends the run, if it does."""
        state, budget = self.engine.controller.state, self.engine.controller.plan.run.budget
        if budget is not None and self.rule.budget is not None and state.progress.consumed >= budget:
            return "budget" if state.cooling is None else "cooldown"
        if state.cooling is not None:
            return "cooldown" if state.cooling.ends_the_run else None
        return "plateau" if state.readings.exhausted else None

    def _warn_of_plan(self) -> None:
        controller, warmup = self.engine.controller, self.rule.new_group_warmup
        if self.engine.change_of_plan:
            self._warn(self.engine.change_of_plan)
        with converting_to_steps(f"new_group_warmup={warmup!r}"):
            controller.baseline.span.ticks(warmup)
        if self.rule.peak is not None and describe.ignores_peaks(controller):
            self._warn(f"peak= has no effect, since {controller.plan.schedule!r} has absolute rates: change those.")
        for warning in describe.plan_warnings(controller):
            self._warn.about_length(warning)
        if not self.handed_to_swa and (idle := describe.foreseen_idle_epoch(controller)):
            self._warn.about_length(idle, topic="idle epoch")

    def start(self) -> None:
        controller, binding = self.engine.controller, self.engine.binding
        if self.monitor is not None and controller.state.cooling is None:
            self.monitor.check_source()
            self._take_up_best_weights()
        self._write()
        step, cooling = controller.state.progress.step, controller.state.cooling
        parts = [
            describe.headline(controller),
            controller.plan.plateau,
            self.trigger,
            str(self._run_length),
            self.meter,
            step and f"resumed at step {step}",
        ]
        say("; ".join(str(part) for part in parts if part))
        if binding.missing():
            say(f"{binding.describe_missing()} Waiting for it to be added.")
        if cooling is not None and cooling.ends_the_run:
            self._warn("The checkpoint ends a cooldown, so the run stops here. Leave the Cooldown out to train on.")
        elif self.ending == "plateau":
            self._warn(
                "The checkpoint has stalled after its last cut, so the run stops here. Raise max_cuts to train on."
            )
        elif self.ending:
            self._warn("The checkpoint has spent its budget, so the run stops here. Raise the budget to train on.")
        if self.ending:
            self._trainer.should_stop = True
        self._steer(first=True)

    def _take_up_best_weights(self) -> None:
        plateau, best = self.engine.controller.plan.plateau, self.engine.controller.state.readings.best
        if plateau is not None and plateau.restore_best:
            BestWeights.check_strategy(self._trainer)
            if not self._best_weights.take_up(self._trainer, plateau.monitor, best) and best is not None:
                self._warn(
                    f"The snapshot of the best {plateau.monitor!r} is gone: the checkpoint was saved without it, or "
                    "in shards for another number of ranks. Until a better reading, a cut keeps the present weights."
                )

    def _steer(self, first: bool = False) -> None:
        controller = self.engine.controller
        if request := self.steering.due(self.batches_counted, controller.state.progress.step, first):
            announce(controller.set_scale(*request))
            self._write()

    @property
    def counts_readings(self) -> bool:
        controller = self.engine.controller
        return not controller.ignores_readings(controller.state.progress)

    def awaits_cooldown(self, batches: int, on_all_ranks: bool) -> bool:
        started = self.engine.controller.state.cooling is not None
        return self.trigger is not None and not started and self.trigger.is_requested(batches, on_all_ranks)

    def sync_before_batch(self) -> None:
        """Take up what only the hooks of an epoch, a resume or a validation can have changed."""
        self.read_pending_metric()
        if self.rule.sets_rate and not self.handed_to_swa and other_callbacks.swa_has_started(self._trainer):
            self.handed_to_swa = True
            announce(self.engine.controller.state.record("swa", value=first_value(self.engine.binding.written)))
        self.undo_other_writes()
        self._write()

    def before_batch(self) -> None:
        engine = self.engine
        state = engine.controller.state
        self._steer()
        if state.cooling is None:
            if self.trigger is not None and self.trigger.begin_if_due(engine, self._tracker.position.batches):
                self._write()
        elif state.cooling.second is not None:
            engine.controller.cool_to(cooldowns.elapsed(self._trainer) - state.cooling.second)
            self._write()
        if self._write_failed:
            self._write()
        self.last_used = values = engine.binding.written
        progress = state.progress
        if self._last_moving_epoch != progress.epoch and any(values):
            self._last_moving_epoch = progress.epoch
        if progress.step >= state.history.next_sample and values:
            state.history.sample(progress.step, progress.step if self.meter is None else progress.consumed, values[0])

    def advance(self, earlier: Position) -> None:
        controller, before, (progress, batches, *_) = self.engine.controller, earlier.progress, self._tracker.position
        self.undo_other_writes()
        if self.meter is not None:
            progress = self._metered(
                self.meter, progress, trained=batches != earlier.batches, moved=progress.step != before.step
            )
        self.batches_counted = batches
        controller.advance(progress)
        if progress.epoch != before.epoch:
            idle = self._last_moving_epoch != before.epoch and progress.step - before.epoch_start > 1
            if idle and self.rule.sets_rate and any(controller.baseline.peaks):
                self._warn.about_length(describe.idle_epoch(before.epoch, "was"), topic="idle epoch")
            if self.monitor is not None:
                self.monitor.after_last_batch()
        elif progress.step == before.step:
            return
        self._write_ahead()
        if self.ending:
            self._trainer.should_stop = True

    def _metered(self, meter: Meter, progress: Progress, *, trained: bool, moved: bool) -> Progress:
        """An update uses the amount consumed before its first batch, and the clock never goes back."""
        consumed = self.engine.controller.state.progress.consumed
        if trained:
            meter.after_batch()
        if not self._limits_checked and self.rule.budget is not None:
            self._limits_checked, limit = True, self.limits().total_steps
            meter.check_limits(None if limit is None else limit - progress.step, self._warn)
        return Progress(
            progress.step, progress.epoch, progress.epoch_start, max(consumed, meter.total) if moved else consumed
        )

    def limits(self) -> Run:
        """The run as the Trainer bounds it, whatever `total_steps` says."""
        run, progress = self.engine.controller.plan.run, self._tracker.position.progress
        return self._on_budget(self._run_length.measure(self.rule.interval, None, run.epoch_sizes, progress.epoch))

    def replan(self, *, epoch_ended: bool) -> None:
        """Compare the run with the plan, and take it up where it differs."""
        controller, progress = self.engine.controller, self.engine.controller.state.progress
        planned = controller.plan.run
        if self.handed_to_swa or (self.engine.change_of_plan and self.rule.on_change == "keep"):
            return
        past = self._run_length.real_past(planned, progress) if epoch_ended else planned.epoch_sizes
        run = self._on_budget(self._run_length.measure(self.rule.interval, self.rule.total_steps, past, progress.epoch))
        if run != planned:
            self.undo_other_writes()
            event = replan(controller, run)
            controller.advance(progress)
            self._write_ahead()
            if event is not None and not self._warn.has_warned(topic := f"replan of {self.claim.key}"):
                self._warn.about_length(f"{sentence(event)} To set the length yourself, pass total_steps=.", topic)
            else:
                announce(event)
        if self.trigger is not None:
            self.trigger.limits = self.limits()

    def after_validation(self) -> None:
        if self.monitor is not None and self.engine.controller.state.cooling is None:
            self.monitor.after_validation()

    def read_pending_metric(self, *, last_chance: bool = True) -> None:
        if self.monitor is not None:
            self.monitor.read_pending(last_chance)

    def _on_metric(self, metric: float) -> None:
        if self.handed_to_swa:
            return
        controller, trainer = self.engine.controller, self._trainer
        plateau, state = controller.plan.plateau, controller.state
        decision = controller.observe(metric, cools=self._cools_on_plateau)
        announce(decision.event)
        if plateau is not None and plateau.restore_best:
            if decision.improved:
                self._best_weights.keep(trainer, plateau.monitor, state.readings.best)
            elif decision.stalled and self._best_weights.restore(trainer, plateau.monitor):
                state.readings.recent = []  # Those were of the weights that are given up.
                announce(state.record("best_restored", monitor=plateau.monitor, best=state.readings.best))
        if decision.cooldown_reason is not None and self.trigger is not None:
            self.trigger.begin(state, self.engine.next_values(), decision.cooldown_reason)
        if decision.stalled:
            self._write_ahead()
        if self.ending:
            trainer.should_stop = True

    def rewind(self, to_step: float, factor: float, reason: str) -> Event:
        event = self.engine.controller.rewind(to_step, factor, reason)
        self._write_ahead()
        return event

    def join_new_groups(self) -> None:
        self.undo_other_writes()
        controller, events = self.engine.controller, self.engine.join_new_groups()
        for event in events.values():
            announce(event)
        if self.rule.sets_rate:
            for warning in describe.warnings_for(controller, [g for g in controller.state.groups if g.place in events]):
                self._warn(warning)
        self._write()

    def finish(self) -> None:
        controller, cooling = self.engine.controller, self.engine.controller.state.cooling
        if cooling is not None and cooling.second is not None:
            controller.cool_to(cooldowns.elapsed(self._trainer) - cooling.second + cooldowns.CLOCK_SLACK)

    def _write(self) -> None:
        binding, self._write_failed = self.engine.binding, False
        if self.handed_to_swa:
            binding.written = binding.read()
        else:
            self.engine.write()

    def _write_ahead(self) -> None:
        try:
            if not self.handed_to_swa:
                self.engine.write()
        except Exception:  # A user's function may fail beyond the last step. If it is needed, it fails again.
            self._write_failed = True

    def undo_other_writes(self) -> None:
        binding = self.engine.binding
        if self.handed_to_swa or not (changed := binding.overwritten()):
            return
        slot = binding.slots[changed[0]]
        self._warn(
            f"Other code wrote the {self.rule.hyperparameter} of group {group_labels(slot.optimizer)[slot.index]!r}, "
            "which ScheduleCallback owns and sets back. To leave a group to that code, "
            "list only the others in groups=. To change the rate during the run, call set_scale().",
            topic=f"other writer of {self.claim.key}",
        )
        binding.write(binding.written)
