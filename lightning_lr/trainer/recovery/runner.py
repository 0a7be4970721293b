"""Runs `DivergenceRecovery` through one fit. Every decision rests on sums over the ranks, so all decide alike."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.control.divergence import DivergenceDetector
from lightning_lr.optim import snapshot
from lightning_lr.trainer.adapters import listening, ranks
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.recovery import bad_steps, skips
from lightning_lr.trainer.recovery.inspector import Inspector
from lightning_lr.trainer.recovery.options import RecoveryOptions
from lightning_lr.trainer.recovery.rewinder import Rewinder
from lightning_lr.trainer.recovery.step_guard import Fate, Step, StepGuard
from lightning_lr.trainer.reporter import say

_EXPLAIN_A_RISE = ("group_joined", "plan_change", "peak_found", "swa")


class RecoveryRunner:
    """Passes the moments of each step to the guard and the rewinder. Create it before the first batch."""

    def __init__(self, trainer: Trainer, fit: Fit, options: RecoveryOptions, detector: DivergenceDetector) -> None:
        self.fit = fit
        self._trainer = trainer
        self._options = options
        self._detector = detector
        self._rules = fit.rules_on_rate
        self._guard = StepGuard(trainer, detector, options.skip_outliers)
        self._inspector = Inspector(trainer, fit.training_state, self._guard.buffers)
        self._rewinder = Rewinder(trainer, fit, options, detector, self._guard, self._inspector)
        self._events_seen = [rule.controller.event_count for rule in self._rules]
        self._coming_batch: tuple[Any, int] | None = None
        self._has_updated = False
        if ranks.sums(trainer, [self._guard.weights.began_with_nan])[0]:
            raise ValueError("The weights hold NaN before the first step, so there is nothing to recover: load others.")
        fit.training_state.start()
        for rule in self._rules:
            rule.controller.count_skip(self._rewinder.counts.skipped)
        if any(rule.engine.change_of_plan for rule in self._rules):
            detector.forget()
            detector.rises = []
        self._patches = [
            listening.to_steps(trainer, self._before_training_step, self._may_clip),
            listening.to_checkpoints(trainer, self._before_checkpoint),
        ]

    def close(self) -> None:
        for patch in self._patches:
            patch.undo()

    # The moments of a step, in their order.

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._coming_batch = batch, batch_idx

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
        match self._guard.settle(step, self._inspector.is_scale_at_fault):
            case Fate.APPLIED:
                self._detector.skips_in_a_row = 0
                self._inspector.note_applied()
                self._rewinder.after_update()
            case Fate.SKIPPED:
                self._after_skip(step)
            case Fate.SPOILED:
                self._rewinder.rewind_spoiled_weights(on_all_ranks=True)

    def before_validation(self) -> None:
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
        if step.has_finite_gradient:
            for rule in self.fit.rules:
                rule.note_abandoned_loss()
        self._detector.skips_in_a_row += 1
        if not (self._detector.suspects_skips and self._rewinder.rewind_if_damaged()):
            skips.check_streak(self._trainer, self._detector.skips_in_a_row, found)


def _warms_up(rule: ActiveRule) -> bool:
    controller = rule.controller
    return not controller.baseline.origin and controller.tick < controller.baseline.curve.warmup
