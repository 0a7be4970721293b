"""The rules while training runs: the tracker's events, passed on to each."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_lr.control import codec
from lightning_lr.control.progress import Progress
from lightning_lr.trainer import checkpoint, diagnostics, internals, run_length
from lightning_lr.trainer.active_rule import ActiveRule
from lightning_lr.trainer.checkpoint import Saved, SavedLoop
from lightning_lr.trainer.claims import Claim, refuse_overlap
from lightning_lr.trainer.logs import RateLog
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.tracker import LoopTracker, Phase, Position
from lightning_lr.trainer.workarounds import epoch_counters, late_groups, lost_validation, skipped_epoch_start


class Fit:
    """The next values are written as soon as a batch ends, so whoever reads the optimizer in between sees them."""

    def __init__(
        self, trainer: Trainer, claims: list[Claim], states: dict[str, Any], launched_counts: list[int], warn: Warner
    ) -> None:
        self._trainer, self._claims, self._launched_counts, self._warn = trainer, claims, launched_counts, warn
        found = [self._state_to_continue(claim, states) for claim in claims]
        saved = next(filter(None, found), None)
        self._earlier_late = {group.place for group in saved.loop.late_groups} if saved else set()
        self.tracker = LoopTracker(self, _position(trainer, saved), run_length.counts_batches(trainer))
        self.rules = [
            ActiveRule(trainer, claim, self.tracker, own, self._earlier_late, warn)
            for claim, own in zip(claims, found, strict=True)
        ]
        refuse_overlap(claims)
        self._log = RateLog(trainer, [rule.engine for rule in self.rules if rule.rule.log])

    def _state_to_continue(self, claim: Claim, states: dict[str, Any]) -> Saved | None:
        places = {slot.place for slot in claim.binding.slots}
        saved = checkpoint.choose(states, claim.key, claim.rule.hyperparameter, places)
        if saved is not None and (step := saved.rule.state.progress.step) > 0 and self._trainer.global_step == 0:
            self._warn(f"The saved schedule is at step {step:.0f}, but the Trainer is at 0: it starts afresh.")
            return None
        return saved

    def rule_of(self, callback: Callback) -> ActiveRule:
        return next(rule for rule in self.rules if rule.claim.callback is callback)

    def start(self) -> None:
        self._log.attach()
        for rule in self.rules:
            rule.start()
        lost_validation.run_it(
            self._trainer, [rule.monitor for rule in self.rules if rule.monitor and rule.counts_readings]
        )

    def on_first_batch(self) -> None:
        never_started = epoch_counters.mend(self._trainer)
        skipped_epoch_start.make_up(self._trainer, never_started, self._warn)

    def on_batch_start(self, after_other_hooks: bool) -> None:
        for rule in self.rules:
            if after_other_hooks:
                rule.sync_before_batch()
            if rule.engine.binding.has_new_groups():
                self._join(rule)
            rule.before_batch()
        self._log.show()

    def before_update(self) -> None:
        for rule in self.rules:
            if rule.engine.binding.has_new_groups():
                self._join(rule)
                self._log.show()
            rule.undo_other_writes()

    def _join(self, rule: ActiveRule) -> None:
        rule.join_new_groups()
        refuse_overlap(self._claims)
        self._log.rename()

    def after_batch(self) -> None:
        trainer = self._trainer
        self.tracker.batch_end(internals.batches_processed(trainer), trainer.global_step, trainer.is_last_batch)

    def on_progress(self, before: Position) -> None:
        for rule in self.rules:
            rule.advance(before.progress)

    def on_validation(self) -> None:
        for rule in self.rules:
            rule.after_validation()

    def before_epoch(self) -> None:
        self.tracker.epoch_start()
        for rule in self.rules:
            rule.read_pending_metric()

    def after_epoch(self) -> None:
        trainer = self._trainer
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        self.tracker.epoch_end(internals.batches_processed(trainer), stopped)

    def on_epoch_hooks(self) -> None:
        """The module's own hook comes after this one, so what that logs is read before the next epoch."""
        for rule in self.rules:
            rule.read_pending_metric(last_chance=False)

    def finish(self) -> None:
        for rule in self.rules:
            rule.read_pending_metric()
        if self.tracker.has_seen_a_batch:
            for rule in self.rules:
                rule.finish()
            diagnostics.check_end_of_fit(self.rules, self._warn)

    def stop(self) -> dict[str, Any]:
        """The final states, by key."""
        self._log.detach()
        for claim in self._claims:
            for slot in claim.binding.slots:
                slot.leave()
        return {rule.claim.key: self.state_of(rule, self._trainer.world_size == 1) for rule in self.rules}

    def state_of(self, rule: ActiveRule, on_all_ranks: bool) -> dict[str, Any]:
        """It may be asked for between an update and our hook: by a signal, on an error or by an earlier callback."""
        trainer, tracker = self._trainer, self.tracker
        position = tracker.position_after(
            internals.batches_processed(trainer), trainer.global_step, trainer.is_last_batch
        )
        after_batch = tracker.phase is Phase.AFTER_BATCH or position is not tracker.position
        loop = SavedLoop(
            batches=position.batches,
            epoch_batches=position.epoch_batches,
            validated_at=position.validated_at,
            late_groups=late_groups.describe(trainer, self._launched_counts, self._earlier_late),
            cooldown_requested=rule.trigger is not None and rule.trigger.requested,
            handed_to_swa=rule.handed_to_swa,
        )
        if rule.monitor is not None:
            counts = not rule.engine.controller.ignores_readings(position.progress)
            loop = replace(loop, monitor=rule.monitor.to_save(position, counts, after_batch, on_all_ranks))
        return codec.encode(rule.engine.controller, position.progress) | {"loop": checkpoint.encode_loop(loop)}


def _position(trainer: Trainer, saved: Saved | None) -> Position:
    processed = internals.batches_processed(trainer)
    loop = saved.loop if saved else SavedLoop(batches=processed)
    step = loop.batches if run_length.counts_batches(trainer) else trainer.global_step
    progress = (
        replace(saved.rule.state.progress, step=step)
        if saved
        else Progress(step, run_length.epochs_done(trainer, step), step)
    )
    return Position(progress, loop.batches, loop.epoch_batches, loop.validated_at, processed)
