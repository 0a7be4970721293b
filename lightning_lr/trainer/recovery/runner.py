"""Runs `DivergenceRecovery` through one fit. Every decision rests on sums over the ranks, so all decide alike."""

import math
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.control.divergence import DivergenceDetector
from lightning_lr.optim import snapshot
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.messages import Warner, say
from lightning_lr.trainer.recovery import bad_steps, evidence, health, skips
from lightning_lr.trainer.recovery.evidence import Evidence
from lightning_lr.trainer.recovery.inspector import Inspector
from lightning_lr.trainer.recovery.rewinder import Rewinder
from lightning_lr.trainer.recovery.snapshots import SavedStep, Snapshots
from lightning_lr.trainer.recovery.update_check import Findings, UpdateCheck
from lightning_lr.trainer.state import training_state

_EXPLAIN_A_RISE = ("group_joined", "plan_change", "peak_found", "swa")


class RecoveryOptions(NamedTuple):
    factor: float
    max_rewinds: int
    skip_outliers: bool
    snapshot_every: int | None
    rewind_on_loss: bool | None
    save_bad_steps: str | None


class RecoveryRunner:
    """Skips bad updates and rewinds a diverged run. Create it before the first batch."""

    def __init__(self, trainer: Trainer, fit: Fit, options: RecoveryOptions, detector: DivergenceDetector) -> None:
        self._trainer, self.fit, self._options, self._detector = trainer, fit, options, detector
        self._rules = [rule for rule in fit.rules if rule.rule.sets_rate]
        self._check = UpdateCheck(trainer, detector, options.skip_outliers)
        self._inspector = Inspector(trainer, fit.training_state, Warner(trainer))
        self._snapshots = Snapshots(options.snapshot_every, self._rules[0].controller.plan.run.total_steps)
        self._rewinder = Rewinder(trainer, fit, self._snapshots, detector, options.factor, options.max_rewinds)
        self._events_seen = [rule.controller.event_count for rule in self._rules]
        self._restores_seen = fit.best_weights.restores
        self._coming_batch: tuple[Any, int] | None = None
        self._step: Findings | None = None
        self._has_updated = False
        if ranks.sums(trainer, [self._check.weights.began_with_nan])[0]:
            raise ValueError("The weights hold NaN before the first step, so there is nothing to recover: load others.")
        fit.training_state.start()
        for rule in self._rules:
            rule.controller.count_skip(self._rewinder.counts.skipped)
        if any(rule.engine.change_of_plan for rule in self._rules):
            detector.forget()
            detector.rises = []

    # The moments of a step, in their order.

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._coming_batch = batch, batch_idx

    def before_training_step(self) -> None:
        """Keep what a skip or a replay would need. Every `on_train_batch_start` hook has run by now."""
        if self._coming_batch is None:  # This is a replay, a finder's batch, or a closure that is called again.
            return
        (batch, index), self._coming_batch = self._coming_batch, None
        opens_step = self._step is None or self._follow_restore_best()
        if opens_step:
            self._follow_restore_best()
            self._take_snapshot_if_due()
            self._step = Findings(self._trainer.global_step)
            self._check.forward_state.keep()
        self._inspector.keep(batch, index, opens_step=opens_step)

    def before_clipping(self, optimizer: Optimizer) -> bool:
        """Return whether the gradients may be clipped, or raise `SkipUpdate`. This is a collective call."""
        if self._step is None:  # A finder is running, with other callbacks.
            return True
        self._follow_the_plan()
        is_sound = self._check.run(optimizer, self._step)
        if is_sound and not self._has_updated:
            self._has_updated = True
            self._keep_what_the_first_batch_built(self._step)
        return is_sound

    def after_batch(self, outputs: Any) -> None:
        """Act on what the step has shown. After an update, this is a collective call."""
        if (step := self._step) is None:
            return
        if (loss := health.loss_in(outputs)) is not None:
            step.losses.append(loss.detach())
        if step.global_step == self._trainer.global_step:
            return
        self._step = None
        self.fit.after_batch()  # Our hook comes first, and what follows is about the next step.
        if step.is_void:
            self._check.forward_state.put_back()
        elif step.spoiled_weights:
            self._rewind_spoiled_weights(on_all_ranks=True)
        elif step.skipped_since is not None and not self._was_only_an_overflow(step):
            self._after_skip(step, step.skipped_since)
        else:
            self._after_update(step)

    def before_validation(self) -> None:
        self._check_now(on_all_ranks=True)

    def before_checkpoint(self) -> None:
        """Let no spoiled value into a checkpoint. A signal may ask for one at any moment, on each rank apart."""
        self._inspector.interrupt()
        self._check_now(on_all_ranks=self._is_sharded)

    def finish(self) -> None:
        self._check_now(on_all_ranks=True)
        counts = self._rewinder.counts
        if counts.skipped or counts.rewinds:
            say(counts.summary())

    def after_error(self) -> None:
        """Mend what this rank can by itself, since a checkpoint may be saved next."""
        if self._step is not None:
            self._check.forward_state.put_back(only_spoiled=self._step.skipped_since is None)
        if self._snapshots and not self._is_sharded and not math.isfinite(self._norm_of_weights()):
            self._rewinder.restore(self._snapshots.candidates(self._rewinder.step)[0])

    # Snapshots.

    def _follow_restore_best(self) -> bool:
        """Drop the snapshots if `restore_best` has abandoned their weights, and say whether it has."""
        if self._restores_seen == self.fit.best_weights.restores:
            return False
        self._restores_seen, self._check.unread_losses = self.fit.best_weights.restores, []
        self._snapshots.clear()
        self._detector.forget()
        return True

    def _take_snapshot_if_due(self) -> None:
        detector, step = self._detector, self._rewinder.step
        is_troubled = detector.skips_in_a_row or (self._judges_by_loss and detector.has_risen())
        if self._snapshots and (is_troubled or not self._snapshots.is_due(step)):
            return
        self._snapshots.make_room()
        batches = [each.on_host() for each in self._inspector.recent]
        levels = {number: each.highest_level for number, each in detector.norms.items()}
        rising = self._judges_by_loss and detector.has_risen(1 / 3)
        self._snapshots.add(SavedStep(step, self.fit.training_state.take(), batches, detector.best, levels, rising))

    def _keep_what_the_first_batch_built(self, step: Findings) -> None:
        """Take the first snapshot again if the first batch has built a mask or the like. That may happen only once."""
        first = self._snapshots.candidates(self._rewinder.step)[-1]
        if step.spoiled_buffers or training_state.has_built_something(first.state, self._trainer):
            self._check.forward_state.put_back(only_spoiled=True)
            self._snapshots.clear()
            self._snapshots.add(first._replace(state=self.fit.training_state.take()))

    # Judging.

    @property
    def _judges_by_loss(self) -> bool:
        wanted = self._options.rewind_on_loss
        wanted = self._trainer.lightning_module.automatic_optimization if wanted is None else wanted
        return wanted and self._detector.trusts_loss and self._inspector.can_replay

    @property
    def _is_sharded(self) -> bool:
        return snapshot.is_sharded(self._trainer.lightning_module)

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

    def _was_only_an_overflow(self, step: Findings) -> bool:
        """Say whether the scaler was only finding its scale. If the batch was bad in itself, the scale goes back."""
        if step.scaler_before is None:
            return False
        bad_losses = ranks.sums(self._trainer, [sum(not math.isfinite(loss) for loss in step.losses)])[0]
        if not bad_losses and self._inspector.was_only_an_overflow(step.scaler_before["scale"]):
            return True
        internals.gradient_scaler(self._trainer).load_state_dict(step.scaler_before)
        return False

    def _after_update(self, step: Findings) -> None:
        self._detector.skips_in_a_row = 0
        self._check.unread_losses = step.losses
        self._inspector.last_applied = self._inspector.recent[-1]
        self._snapshots.lend_batch(self._inspector.recent[-1])
        if step.spoiled_buffers:
            self._check.forward_state.put_back(only_spoiled=True)
        if self._judges_by_loss and self._detector.suspects_loss and not self._rewind_if_damaged():
            if self._judges_by_loss and self._detector.highest_cleared is None:
                say(
                    f"At step {self._rewinder.step:.0f} the loss had risen to {self._detector.level:.4g}. A replay "
                    "showed that the weights had not lost what they had learnt, so nothing was changed."
                )
            self._detector.clear()

    def _after_skip(self, step: Findings, reason: str) -> None:
        self._check.forward_state.put_back()
        found, count = self._inspector.cause_of_skip(list(map(float, step.losses))), self._rewinder.counts.skipped + 1
        skips.record(self.fit, count, reason, found)
        self._write_bad_step("skip", count, found)
        for rule in self.fit.rules if step.has_finite_gradient else ():
            rule.note_abandoned_loss()
        self._detector.skips_in_a_row += 1
        if not (self._detector.suspects_skips and self._rewind_if_damaged()):
            skips.check_streak(self._trainer, self._detector.skips_in_a_row, found)

    def _rewind_if_damaged(self) -> bool:
        candidates = self._snapshots.candidates(self._rewinder.step)
        first_loss = self._detector.first_loss if self._judges_by_loss else None
        damage = self._inspector.find_damage(candidates, first_loss, leapt=self._detector.skips_in_a_row > 0)
        if damage is None or not self._rewinder.answer(damage):
            return False
        self._after_rewind(damage.evidence)
        return True

    def _norm_of_weights(self) -> float:
        return health.norm(self._check.weights.watched(self._trainer.optimizers))

    def _check_now(self, *, on_all_ranks: bool) -> None:
        """Check the buffers and the weights at once. In a healthy step, the weights wait for the next gradient."""
        if self._step is not None:
            self._check.forward_state.put_back(only_spoiled=self._step.skipped_since is None)
        norm = self._norm_of_weights()
        if self._snapshots and not math.isfinite(ranks.sums(self._trainer, [norm])[0] if on_all_ranks else norm):
            self._rewind_spoiled_weights(on_all_ranks=on_all_ranks)
            if self._step is not None:
                self._step.is_void = True
                self._check.forward_state.keep()

    def _rewind_spoiled_weights(self, *, on_all_ranks: bool) -> None:
        trainer, inspector = self._trainer, self._inspector
        found = Evidence.at(trainer, inspector.last_applied or inspector.recent[-1])._replace(rank=0)
        own = self._check.weights.first_spoiled(trainer.optimizers)
        for rank, name in enumerate(ranks.gather(trainer, own) if on_all_ranks else [own]):
            if name is not None and found.module is None:
                found = found._replace(rank=rank, module=evidence.owner_of(name), symptom="its weights were not finite")
        saved = self._snapshots.candidates(self._rewinder.step)[0]
        self._rewinder.rewind(saved, "the weights were no longer finite", found)
        self._after_rewind(found)

    def _after_rewind(self, found: Evidence) -> None:
        self._check.unread_losses = []
        self._write_bad_step("rewind", self._rewinder.counts.rewinds, found)

    def _write_bad_step(self, kind: str, count: int, found: Evidence) -> None:
        folder, batch = self._options.save_bad_steps, self._inspector.batch_of(found)
        if folder and batch and count <= bad_steps.FILES_WRITTEN and found.rank == self._trainer.global_rank:
            bad_steps.write(folder, kind, batch, found)


def _warms_up(rule: ActiveRule) -> bool:
    controller = rule.controller
    return not controller.baseline.origin and controller.tick < controller.baseline.curve.warmup
