"""Runs `DivergenceRecovery` through one fit. Every decision rests on sums over the ranks, so all decide alike."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.control.divergence import DivergenceDetector, is_far_above
from lightning_lr.optim import snapshot
from lightning_lr.trainer.adapters import listening, ranks
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.recovery import bad_steps, health, skips
from lightning_lr.trainer.recovery.evidence import Evidence
from lightning_lr.trainer.recovery.inspector import Inspector
from lightning_lr.trainer.recovery.options import RecoveryOptions
from lightning_lr.trainer.recovery.rewinder import Rewinder
from lightning_lr.trainer.recovery.step_guard import Fate, Step, StepGuard
from lightning_lr.trainer.reporter import say, warn

_EXPLAIN_A_RISE = ("group_joined", "plan_change", "peak_found", "swa")


class RecoveryRunner:
    """Passes the moments of each step to the guard and the rewinder. Create it before the first batch."""

    def __init__(
        self, trainer: Trainer, fit: Fit, options: RecoveryOptions, detector: DivergenceDetector, snapshot_loaded: Any
    ) -> None:
        self.fit = fit
        self._trainer = trainer
        self._options = options
        self._detector = detector
        self._rules = fit.rules_on_rate
        self._guard = StepGuard(trainer, detector, options.skip_outliers)
        self._inspector = Inspector(trainer, fit.training_state, self._guard)
        self._rewinder = Rewinder(trainer, fit, options, detector, self._guard, self._inspector)
        self._events_seen = [rule.controller.event_count for rule in self._rules]
        self._coming_batch: tuple[Any, int] | None = None
        self._has_updated = False
        self._idle_in_a_row = 0
        self._longest_harmless_pause = 0  # In steps with no gradient.
        self._is_guarding = False  # The module's own guard drops the present steps.
        if ranks.sums(trainer, [self._guard.weights.began_with_nan])[0]:
            self._guard.close()
            raise ValueError("The weights hold NaN before the first step, so there is nothing to recover: load others.")
        fit.training_state.start()
        if snapshot_loaded is not None and not snapshot.differs_by_rank(trainer.lightning_module, trainer.optimizers):
            self._rewinder.take_up(snapshot_loaded)
        for rule in self._rules:
            rule.controller.count_skip(self._rewinder.counts.skipped)
        if any(rule.engine.change_of_plan for rule in self._rules):
            detector.forget()
            detector.rises = []
        self._patches = [
            listening.to_steps(trainer, self._before_training_step, self._may_clip, self._guard.after_update),
            listening.to_checkpoints(trainer, self._before_checkpoint),
        ]

    def close(self) -> None:
        for patch in self._patches:
            patch.undo()
        self._guard.close()

    def save(self, checkpoint: dict[str, Any]) -> None:
        self._rewinder.save(checkpoint)

    # The moments of a step, in their order.

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._guard.leave_out_late_logs()
        self._coming_batch = batch, batch_idx

    def after_epoch(self) -> None:
        self._guard.leave_out_late_logs()

    def _before_training_step(self) -> None:
        """Keep what a skip or a replay would need. Every `on_train_batch_start` hook has run by now."""
        if self._coming_batch is None:  # This is a replay, a finder's batch, or a closure that is called again.
            return
        batch, index = self._coming_batch
        self._coming_batch = None
        self._rewinder.follow_restore_best()
        opens_step = self._guard.step is None
        if opens_step:
            self._rewinder.take_snapshot_if_due()
        self._guard.before_training_step()
        self._inspector.keep(batch, index, opens_step=opens_step)

    def _may_clip(self, optimizer: Optimizer) -> bool:
        if (step := self._guard.step) is None:
            return True
        self._follow_the_plan()
        is_sound = self._guard.may_clip(optimizer)
        if is_sound and not self._has_updated:
            self._has_updated = True
            self._rewinder.keep_what_the_first_batch_built(step)
        return is_sound

    def after_batch(self, outputs: Any) -> None:
        """Act on what the step has shown. After an update, this is a collective call."""
        if (step := self._guard.after_batch(outputs)) is None:
            return
        self.fit.after_batch()  # Our hook comes first, and what follows is about the next step.
        fate = self._guard.settle(step, self._inspector.is_scale_at_fault)
        if step.edit is not None and fate in (Fate.APPLIED, Fate.SKIPPED):
            self._rewinder.accept_edit(step)
        self._idle_in_a_row = self._idle_in_a_row + 1 if fate is Fate.IDLE else 0
        match fate:
            case Fate.APPLIED:
                self._detector.skips_in_a_row = 0
                self._detector.meets_garbage = False
                self._is_guarding = False
                self._inspector.note_applied()
                self._rewinder.after_update(step)
            case Fate.SKIPPED:
                self._after_skip(step)
            case Fate.IDLE:
                self._after_idle_step()
            case Fate.SPOILED:
                self._rewinder.rewind_spoiled_weights(on_all_ranks=True)
        if self._inspector.has_replayed():
            self._guard.after_own_changes()

    def before_validation(self) -> None:
        self._guard.leave_out_late_logs()
        self._check_now(on_all_ranks=True)

    def _before_checkpoint(self) -> None:
        """Let no spoiled value into a checkpoint. A signal may ask for one at any moment, on each rank apart."""
        self._inspector.interrupt()
        self._check_now(on_all_ranks=snapshot.is_sharded(self._trainer.lightning_module))

    def finish(self) -> None:
        self._check_now(on_all_ranks=True)
        counts = self._rewinder.counts
        if counts.skipped or counts.rewinds:
            say(counts.summary())
        self._warn_if_worse_than_at_first(counts.rewinds > 0)

    def _warn_if_worse_than_at_first(self, was_rewound: bool) -> None:
        is_automatic = self._trainer.lightning_module.automatic_optimization  # Then replays have cleared any skips.
        level = self._detector.level if is_automatic else self._detector.final_level
        first = self._detector.very_first_loss
        is_explained = self._detector.highest_cleared is not None or not self._inspector.can_replay
        is_explained |= self._options.rewind_on_loss is False
        if level is None or first is None or not self._detector.trusts_loss or (is_explained and not was_rewound):
            return
        if is_far_above(level, first, 1.25 if was_rewound else 10):
            warn(
                self._trainer,
                f"The run ends worse than it began: its loss is {level:.4g}, and was {first:.4g} at first. Unless it "
                'rises by design, lower the peak, or pass peak="auto".',
            )

    def after_error(self) -> None:
        """Mend what this rank can by itself, since a checkpoint may be saved next."""
        self._guard.mend_buffers()
        if not snapshot.is_sharded(self._trainer.lightning_module):
            self._rewinder.replace_spoiled_weights()

    def _check_now(self, *, on_all_ranks: bool) -> None:
        """Check the buffers and the weights at once. In a healthy step, the weights wait for the next gradient."""
        self._guard.mend_buffers()
        if not self._guard.weights.are_finite(on_all_ranks=on_all_ranks):
            self._rewinder.rewind_spoiled_weights(on_all_ranks=on_all_ranks)

    def _follow_the_plan(self) -> None:
        """Tell the detector of whatever would explain a higher loss or gradient."""
        counts = [rule.controller.event_count for rule in self._rules]
        for rule, now, seen in zip(self._rules, counts, self._events_seen, strict=True):
            if now > seen and any(event["kind"] in _EXPLAIN_A_RISE for event in rule.controller.events[seen - now :]):
                self._detector.forget()
        self._events_seen = counts
        # Too high a peak shows during the warmup, so the warmup explains nothing.
        self._detector.set_rates(
            [sum(rule.controller.baseline.peaks if _warms_up(rule) else rule.last_used) for rule in self._rules]
        )

    def _after_skip(self, step: Step) -> None:
        found = self._inspector.cause_of_skip(list(map(float, step.losses)))
        count = self._rewinder.counts.skipped + 1
        skips.record(self.fit, count, step.skipped_since, found)
        bad_steps.write(self._trainer, self._options, "skip", count, self._inspector.batch_of(found), found)
        self._detector.skips_in_a_row += 1
        if step.has_finite_gradient and (loss := health.mean_loss(self._trainer, step.losses)) is not None:
            self._detector.note_skipped_loss(loss)
        if not (self._detector.suspects_skips and self._rewinder.rewind_if_damaged()):
            skips.check_streak(self._trainer, self._detector.skips_in_a_row, found)

    def _after_idle_step(self) -> None:
        """Find out whether a row of steps without a gradient comes from a guard against a blow-up."""
        detector = self._detector
        detector.skips_in_a_row += 1
        in_a_row = detector.skips_in_a_row
        is_due = detector.suspects_skips or self._idle_in_a_row == 3  # Skips may have come before.
        if self._inspector.has_applied and is_due and in_a_row > self._longest_harmless_pause:
            if self._rewinder.rewind_if_damaged():
                return
            self._is_guarding = self._inspector.saw_bad_results
            if not self._is_guarding:
                self._longest_harmless_pause = in_a_row
        if self._is_guarding:
            skips.check_streak(self._trainer, in_a_row, Evidence.at(self._trainer, self._inspector.recent[-1]))


def _warms_up(rule: ActiveRule) -> bool:
    controller = rule.controller
    return not controller.baseline.origin and controller.tick < controller.baseline.curve.warmup
