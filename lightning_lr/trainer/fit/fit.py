"""Passes the tracker's events on to every rule while training runs."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.optim import Optimizer

from lightning_lr.control.progress import Progress
from lightning_lr.trainer import checkpoint
from lightning_lr.trainer.adapters import internals, listening, other_callbacks
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.binding import ownership
from lightning_lr.trainer.binding.claims import Claim, refuse_overlap
from lightning_lr.trainer.binding.finetuning import PeaksForFinetuning
from lightning_lr.trainer.binding.frozen import FrozenParameters
from lightning_lr.trainer.binding.launch import Launch
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.checkpoint import Saved
from lightning_lr.trainer.fit import diagnostics, final_checkpoint
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.gradient_watch import GradientWatch
from lightning_lr.trainer.fit.idle import IdleWatch
from lightning_lr.trainer.fit.logs import RateLog
from lightning_lr.trainer.fit.run_length import RunLength
from lightning_lr.trainer.fit.schedule_free import ScheduleFree
from lightning_lr.trainer.fit.shared import Shared
from lightning_lr.trainer.fit.tracker import EpochEnd, LoopTracker, Phase, Position, SavedPosition
from lightning_lr.trainer.plateau.best_weights import BestWeights
from lightning_lr.trainer.reporter import say, warn
from lightning_lr.trainer.requests.cooldowns import CLOCK_SLACK
from lightning_lr.trainer.requests.stoppers import Stoppers
from lightning_lr.trainer.rule import searched_among
from lightning_lr.trainer.state.training_state import TrainingState
from lightning_lr.trainer.trials import in_trial
from lightning_lr.trainer.workarounds import (
    default_epochs,
    epoch_counters,
    late_groups,
    lost_validation,
    skipped_epoch_start,
)
from lightning_lr.trainer.workarounds.unsynced_gradients import UnsyncedGradients

_CHECK_GROUPS_EVERY = 50  # Batches.


class Fit:
    """Holds the rules of a running fit.

    It writes the next values as soon as a batch ends, so that others can read them.
    """

    def __init__(
        self,
        trainer: Trainer,
        launch: Launch,
        states: dict[str, Any],
        best_weights: BestWeights,
        unsynced: UnsyncedGradients,
        choice: PeakChoice,
    ) -> None:
        self._trainer = trainer
        self._launch = launch
        self._unsynced = unsynced
        self.best_weights = best_weights
        self.training_state = TrainingState(trainer)
        self._restored_at: int | None = None  # The count of batches when the best weights last came back.

        found = [self._state_to_continue(claim, states) for claim in launch.claims]
        saved = next(filter(None, found), None)
        self._saved_position = None if saved is None else SavedPosition.load(saved.loop)
        self._earlier_late = set() if saved is None else set(late_groups.load(saved.loop))
        self.run_length = RunLength(trainer, saved)
        self.tracker = LoopTracker(self, self._first_position(saved), self.run_length.counts_batches)
        self._first_processed = self.tracker.position.processed

        for claim in launch.claims:
            claim.binding.adopt_new_groups()
        refuse_overlap(launch.claims)
        self._given_up = ownership.given_up(launch, states) if trainer.global_step or saved else []
        shared = self._shared()
        self.choice = choice.or_saved(found)
        self._late = shared.late
        self.choice.apply(launch.claims, found, shared.late)
        self.rules = [ActiveRule(claim, own, shared) for claim, own in zip(launch.claims, found, strict=True)]
        self.rules_on_rate = [rule for rule in self.rules if rule.rule.sets_rate]
        self._idle = IdleWatch(trainer, self.rules_on_rate, self.run_length)
        self._record_choice()
        if not in_trial(trainer):
            self.check_plans()

        self.schedule_free = ScheduleFree(trainer)
        self._gradients = GradientWatch(trainer, self.rules_on_rate)
        self._stoppers = Stoppers(trainer, self._is_warming_up, self._cool_instead_of_stopping)
        self._patches: list[Patch] = []
        self._meters = [rule.meter for rule in self.rules if rule.meter is not None]
        engines = [rule.engine for rule in self.rules_on_rate]
        self._frozen = FrozenParameters(trainer, engines, checkpoint.FRESH_LOOP if saved is None else saved.loop)
        self._finetuning = PeaksForFinetuning(trainer, engines)
        logged = [rule for rule in self.rules if rule.rule.log]
        meters = [rule.meter for rule in logged if rule.meter is not None]
        self.log = RateLog(trainer, [rule.engine for rule in logged], meters, launch.counts)

    def _shared(self) -> Shared:
        budgets = {claim.rule.budget for claim in self._launch.claims} - {None}
        return Shared(
            self._trainer,
            self.tracker,
            self.run_length,
            self.training_state,
            self.best_weights,
            late=self._earlier_late | self._launch.late_places(),
            given_up=self._given_up,
            budget=budgets.pop() if len(budgets) == 1 else None,
        )

    def _record_choice(self) -> None:
        for rule, is_searched in zip(self.rules, searched_among([rule.rule for rule in self.rules]), strict=True):
            if self.choice.peak is not None and is_searched:
                rule.controller.record("peak_searched", peak=(self.choice.search or self.choice).peak)

    def change_choice(self, choice: PeakChoice) -> None:
        """Take another peak, as if the run had begun with it. Call it before the first update."""
        self.choice = choice
        choice.apply(self._launch.claims, [None] * len(self.rules), self._late)
        for rule in self.rules:
            rule.controller.withdraw("peak_searched")
            rule.engine.read_peaks()
            rule.guard.write()
            rule.last_used = rule.engine.binding.written
        self._record_choice()
        self.log.show()

    def check_plans(self) -> None:
        """Refuse what cannot be meant, before any warning is given."""
        trainer = self._trainer
        for rule in self.rules:
            diagnostics.check_plan(trainer, rule)
        idle_warning = None if other_callbacks.is_dev_run(trainer) else self._idle.check_plan()
        for rule in self.rules:
            diagnostics.tell_of_plan(trainer, rule)
        if idle_warning is not None:
            warn(self._trainer, idle_warning)

    def _first_position(self, saved: Saved | None) -> Position:
        processed = internals.batches_processed(self._trainer)
        batches, epoch_batches, validated_at, _ = self._saved_position or SavedPosition(processed)
        step = batches if self.run_length.counts_batches else self._trainer.global_step
        if saved is None:
            progress = Progress(step, self.run_length.epochs_done(step), step)
        else:
            progress = replace(saved.rule.state.progress, step=step)
        return Position(progress, batches, epoch_batches, validated_at, processed)

    def _state_to_continue(self, claim: Claim, states: dict[str, Any]) -> Saved | None:
        places = {slot.place for slot in claim.binding.slots}
        saved = checkpoint.choose(states, claim.key, claim.rule.hyperparameter, places)
        if saved is not None and (step := saved.rule.state.progress.step) > 0 and self._trainer.global_step == 0:
            say(f"The saved schedule is at step {step:.0f}, but the Trainer is at 0: it starts afresh.")
            return None
        return saved

    def rule_of(self, callback: Callback) -> ActiveRule:
        return next(rule for rule in self.rules if rule.claim.callback is callback)

    def start(self) -> None:
        trainer = self._trainer
        saved = self._saved_position
        self.log.attach()
        self._finetuning.attach()
        self._stoppers.attach()
        if self.schedule_free.optimizers:
            self._patches.append(listening.to_checkpoints(trainer, self._show_average))
        self._frozen.thaw_again()
        if change := ownership.hand_back(self._given_up, [rule.earlier for rule in self.rules]):
            diagnostics.tell_of_lost_rule(trainer, self.rules, change)
        for rule in self.rules:
            if self._launch.resumed:
                diagnostics.check_resume(trainer, rule, self._launch.optimizers_loaded)
            rule.start()
            diagnostics.tell_of_finished_run(rule)
        self._idle.end_if_idle_for_good()
        if saved is not None and saved.has_unseen_epoch_end:
            self._compare_epoch_with_plan(saved.ahead_at or 0, EpochEnd.LAST_BATCH)
        monitors = [rule.monitor for rule in self.rules if rule.monitor and not rule.controller.ignores_readings()]
        self._show_average()
        lost_validation.run_it(trainer, monitors)
        self._restore_best(may_wait=not any(rule.ending for rule in self.rules))

    def _show_average(self) -> None:
        """Put a schedule-free optimizer's average into the model, unless a batch is waiting for its update."""
        tracker = self.tracker
        if (
            tracker.phase is not Phase.IN_BATCH
            or internals.batches_processed(self._trainer) > tracker.position.processed
        ):
            self.schedule_free.eval()

    def _is_warming_up(self) -> bool:
        return any(rule.controller.is_warming_up() for rule in self.rules_on_rate)

    def _cool_instead_of_stopping(self) -> bool:
        """Start the cooldowns that wait for `EarlyStopping`. Say whether there are any."""
        waiting = [rule for rule in self.rules if rule.rule.cools_on("early_stop") and rule.controller.cooling is None]
        for rule in waiting:
            rule.begin_cooldown("EarlyStopping ran out of patience")
        self._protect_cooldowns()
        return bool(waiting)

    def _restore_best(self, *, may_wait: bool = False) -> None:
        """Put the best weights back if a rule has asked. A checkpoint that is ranked by a score must be saved first."""
        if may_wait and other_callbacks.ranks_checkpoints(self._trainer):
            return
        keys = [rule.claim.key for rule in self.rules]
        if self.best_weights.restore_if_due(self._trainer, self.training_state, keys) and not may_wait:
            self._restored_at = self.tracker.position.batches

    @property
    def resumes_between_epochs(self) -> bool:
        return self._saved_position is not None and self._launch.resumed and not self._saved_position.epoch_batches

    @property
    def resumes_within_an_epoch(self) -> bool:
        return self._saved_position is not None and self._launch.resumed and self._saved_position.epoch_batches > 0

    def _mend_epoch_count(self) -> None:
        if self._saved_position is not None and self._launch.resumed:
            epochs_done = self.tracker.position.progress.epoch
            in_batch = self.tracker.has_seen_a_batch
            epoch_counters.uncount_extra_epoch(self._trainer, epochs_done, in_batch=in_batch)

    def on_first_batch(self) -> None:
        self._mend_epoch_count()
        epoch_counters.mend(self._trainer)
        skipped_epoch_start.make_up(self._trainer)

    def before_batch(self, batch: Any) -> None:
        if self.tracker.phase is not Phase.IN_BATCH:
            for meter in self._meters:
                meter.before_batch(batch)
        self.tracker.batch_start(internals.batches_in_epoch(self._trainer) == 1)

    def on_batch_start(self, after_other_hooks: bool) -> None:
        if after_other_hooks:
            for rule in self.rules:
                rule.sync_before_batch()
            self._restore_best()
        if self._trainer.should_stop:
            diagnostics.check_overrun(self._trainer, self.rules)
        self._compare_batch_with_plan()
        for rule in self.rules:
            if rule.engine.binding.has_new_groups():
                self._join(rule)
            rule.before_batch()
        if self.schedule_free.optimizers:
            self.schedule_free.train()
        self.log.show()

    def _compare_batch_with_plan(self) -> None:
        batches = internals.batches_in_epoch(self._trainer)
        expected = self.run_length.experience.batches
        if batches == 1 or self.tracker.position.processed == self._first_processed:
            self.run_length.read_loader()  # The Trainer's limits and accumulation may have been changed too.
        elif expected is not None and batches > expected:
            self.run_length.note_overrun(batches)
        else:
            return
        for rule in self.rules:
            rule.replan(epoch_ended=False)

    def _compare_epoch_with_plan(self, batches: int, how: EpochEnd) -> None:
        if how is not EpochEnd.ABANDONED:
            cut_short = how is EpochEnd.CUT_SHORT
            self.run_length.note_epoch(batches - cut_short, self.tracker.position.batches, cut_short=cut_short)
        for rule in self.rules:
            rule.replan(epoch_ended=True)

    def after_request(self) -> None:
        """Let a request from a hook that comes after ours still reach the update of this batch."""
        trainer = self._trainer
        tracker = self.tracker
        is_in_batch = (
            tracker.phase is Phase.IN_BATCH and internals.batches_processed(trainer) == tracker.position.processed
        )
        if is_in_batch and not internals.may_be_updating(trainer):  # A signal handler may run at any moment.
            for rule in self.rules:
                rule.take_requests(looks_at_files=False)
                rule.last_used = rule.engine.binding.written
            self.log.show()

    def after_backward(self) -> None:
        self._frozen.add_thawed()
        self._unsynced.average()

    def before_update(self, optimizer: Optimizer) -> None:
        self._gradients.before_update(optimizer)
        position = self.tracker.position
        self.training_state.before_update((position.progress.epoch, position.validated_at))
        self.undo_other_writes()

    def undo_other_writes(self) -> None:
        for rule in self.rules:
            if rule.engine.binding.has_new_groups():
                self._join(rule)
                self.log.show()
            rule.guard.undo_other_writes()

    def _join(self, rule: ActiveRule) -> None:
        rule.join_new_groups()
        refuse_overlap(self._launch.claims)
        self.log.rename()

    def after_batch(self) -> None:
        trainer = self._trainer
        self.tracker.batch_end(internals.batches_processed(trainer), trainer.global_step, trainer.is_last_batch)

    def on_progress(self, before: Position, epoch_end: EpochEnd | None) -> None:
        for rule in self.rules:
            rule.advance(before)
        if before.processed == self._first_processed:
            for rule in self.rules:
                rule.clock.check_limits(rule.limits(), rule.controller.progress)
            diagnostics.check_other_rules_end_too(self._trainer, self.rules)
        if epoch_end is not None or before.batches % _CHECK_GROUPS_EVERY == 0:
            self._check_groups()
        if epoch_end is not None:
            self._compare_epoch_with_plan(internals.batches_in_epoch(self._trainer), epoch_end)
        self._idle.end_if_idle_for_good()

    def _check_groups(self) -> None:
        self._frozen.check()
        diagnostics.check_lr_scales(self._trainer, self.rules_on_rate)

    def on_validation(self) -> None:
        for rule in self.rules:
            rule.after_validation()
        self._restore_best(may_wait=True)
        self._protect_cooldowns()

    def _protect_cooldowns(self) -> None:
        if any((cooling := rule.controller.cooling) and not cooling.finished for rule in self.rules):
            other_callbacks.hold_early_stopping(self._trainer)
            if any((cooling := rule.controller.cooling) and cooling.stop for rule in self.rules):
                default_epochs.lift(self._trainer)

    def before_epoch(self) -> None:
        self.tracker.epoch_start()
        for rule in self.rules:
            rule.read_pending_metric()
        self._restore_best()

    def after_epoch(self) -> None:
        self.tracker.epoch_end(internals.batches_processed(self._trainer), self._is_stopped())

    def _is_stopped(self) -> bool:
        return bool(self._trainer.should_stop or 0 <= self._trainer.max_steps <= self._trainer.global_step)

    def on_epoch_hooks(self) -> None:
        """Read a metric of the epoch's end.

        What the module's own hook logs comes later, and is read before the next epoch.
        """
        for rule in self.rules:
            rule.read_pending_metric(last_chance=False)
        self._restore_best(may_wait=True)
        self._protect_cooldowns()
        if not self.tracker.has_seen_a_batch and not self.tracker.position.epoch_batches:
            self._mend_epoch_count()

    def finish(self) -> None:
        for rule in self.rules:
            rule.read_pending_metric()
        self._restore_best()
        self.schedule_free.eval()
        if self.tracker.has_seen_a_batch:
            for rule in self.rules:
                rule.follow_deadline(CLOCK_SLACK)
                rule.guard.give_warning()
            if ending := next((rule.ending for rule in self.rules if rule.ending), None):
                position = self.tracker.position
                final_checkpoint.conclude(self._trainer, position, ending, self._restored_at == position.batches)
            self._check_groups()
            self._gradients.finish()
            diagnostics.check_end_of_fit(self._trainer, self.rules)

    def last_used(self, claim: Claim) -> list[float]:
        return self.rule_of(claim.callback).last_used

    def stop(self, *, for_good: bool) -> dict[str, Any]:
        """Stop logging, and return the final state of each rule by its key."""
        if not for_good:
            self.log.rename()  # The groups may come back under other names.
        self.log.detach()
        self._finetuning.detach()
        self._stoppers.detach()
        while self._patches:
            self._patches.pop().undo()
        self._show_average()
        for claim in self._launch.claims:
            for slot in claim.binding.slots:
                slot.leave()
        return {rule.claim.key: self.state_of(rule, self._trainer.world_size == 1) for rule in self.rules}

    def state_of(self, rule: ActiveRule, on_all_ranks: bool) -> dict[str, Any]:
        """Return a rule's state. A signal, an error or an earlier callback may ask between an update and our hook."""
        trainer = self._trainer
        tracker = self.tracker
        position = tracker.position_after(
            internals.batches_processed(trainer), trainer.global_step, trainer.is_last_batch
        )
        ahead_at = None if position is tracker.position else internals.batches_in_epoch(trainer)
        if position.epoch_batches and internals.is_closing_epoch(trainer) and not self._is_stopped():
            position = position.next_epoch()  # Its loader ran dry, which our hook is about to find.
            ahead_at = internals.batches_in_epoch(trainer)
        loop = SavedPosition(position.batches, position.epoch_batches, position.validated_at, ahead_at)._asdict()
        loop |= self.run_length.save()
        loop |= self._frozen.save()
        loop |= self.choice.save(rule.claim)
        loop |= late_groups.save(trainer, self._launch.counts, self._earlier_late)
        return rule.save(position, loop, on_all_ranks)
