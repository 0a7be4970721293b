"""`Rewinder`: takes the snapshots, decides when to go back to one, and carries that out."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_lr.control import damage
from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.divergence import DivergenceDetector, Rise
from lightning_lr.control.history import sentence, where
from lightning_lr.optim import snapshot
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.recovery import bad_steps, health
from lightning_lr.trainer.recovery.evidence import Evidence
from lightning_lr.trainer.recovery.inspector import Damage, Inspector
from lightning_lr.trainer.recovery.options import RecoveryOptions
from lightning_lr.trainer.recovery.snapshots import SavedStep, Snapshots
from lightning_lr.trainer.recovery.step_guard import Step, StepGuard
from lightning_lr.trainer.reporter import announce, say, warn
from lightning_lr.trainer.state import layout, training_state
from lightning_lr.trainer.state.weights import MODEL

SNAPSHOT_KEY = "lightning_lr_snapshot"


class Rewinder:
    """Puts a snapshot back and lowers the rate of every rule, within the limit on rewinds."""

    def __init__(
        self,
        trainer: Trainer,
        fit: Fit,
        options: RecoveryOptions,
        detector: DivergenceDetector,
        guard: StepGuard,
        inspector: Inspector,
    ) -> None:
        self._trainer = trainer
        self._fit = fit
        self._options = options
        self._detector = detector
        self._guard = guard
        self._inspector = inspector
        self._controller = fit.rules_on_rate[0].controller
        self._snapshots = Snapshots(options.snapshot_every, self._controller.plan.run.total_steps)
        self._restores_seen = fit.best_weights.restores
        self.leaps_in_a_row = 0
        self._calmed_down_from: float | None = None

    @property
    def counts(self) -> Recovery:
        return self._controller.adjustment(Recovery) or Recovery()

    @property
    def _step(self) -> float:
        return self._controller.progress.step

    @property
    def _judges_by_loss(self) -> bool:
        wanted = self._options.rewind_on_loss
        if wanted is None:
            wanted = self._trainer.lightning_module.automatic_optimization
        return wanted and self._detector.trusts_loss and self._inspector.can_replay

    # Snapshots.

    def follow_restore_best(self) -> None:
        """Drop the snapshots if `restore_best` has abandoned their weights."""
        if self._restores_seen != self._fit.best_weights.restores:
            self._restores_seen = self._fit.best_weights.restores
            self._snapshots.clear()
            self._detector.forget()
            self._guard.start_over()

    def take_snapshot_if_due(self) -> None:
        detector = self._detector
        is_troubled = detector.skips_in_a_row or (self._judges_by_loss and detector.has_risen())
        if self._snapshots and (is_troubled or not self._snapshots.is_due(self._step)):
            return
        if self._snapshots and not self._guard.weights.are_finite(on_all_ranks=True):
            return
        self._snapshots.make_room(self._step, lambda saved: detector.is_a_rise(detector.level, saved.level))
        saved = SavedStep(
            self._step,
            self._trainer.global_step,
            self._fit.training_state.take(self._guard.buffers.constants()),
            batches=[each.on_host() for each in self._inspector.recent],
            best_loss=detector.best,
            highest_norms={number: each.highest_level for number, each in detector.norms.items()},
            during_a_rise=self._judges_by_loss and detector.has_risen(1 / 3),
            losses=[],
        )
        self._snapshots.add(saved)

    def accept_edit(self, step: Step) -> None:
        """Make what the user's code has done to the model the new baseline, unless it has wrecked it."""
        loss = health.mean_loss(self._trainer, step.losses)
        first = self._detector.first_loss
        is_wrecked = loss is not None and damage.is_wrecked_by_an_edit(loss, first, step.edit == "grown")
        if not is_wrecked and self._guard.weights.are_finite(on_all_ranks=True):
            self._snapshots.clear()
            self._detector.forget()
            self.take_snapshot_if_due()

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Add a snapshot to a checkpoint whose own weights are in doubt. It asks no other rank."""
        trainer = self._trainer
        detector = self._detector
        if not self._snapshots or snapshot.differs_by_rank(trainer.lightning_module, trainer.optimizers):
            return
        latest = max([*detector.window[-3:], *self._guard.unread_losses()], default=None)
        is_rising = detector.is_a_rise(latest, detector.first_loss if detector.best is None else detector.best)
        if is_rising or detector.skips_in_a_row or self.leaps_in_a_row or self._guard.has_moved_abruptly():
            saved = self._snapshots.candidates(self._step)[0]
            state = training_state.for_checkpoint(saved.state, trainer)
            checkpoint[SNAPSHOT_KEY] = saved._replace(state=state, batches=[], losses=list(saved.losses))._asdict()

    def take_up(self, loaded: dict[str, Any]) -> None:
        saved = SavedStep(**loaded)
        self._fit.training_state.adopt(saved.state)
        self._snapshots.add(saved)

    def keep_what_the_first_batch_built(self, step: Step) -> None:
        """Take the first snapshot again if the first batch has built a mask or the like. That may happen only once."""
        first = self._snapshots.candidates(self._step)[-1]
        if first.step < self._step - 1 and first.losses:  # It comes from the checkpoint.
            return
        layout_then = first.state["modules"][MODEL]["layout"]
        if step.spoiled_buffers or layout.has_built_something(layout_then, self._trainer.lightning_module):
            self._guard.mend_buffers()
            self._snapshots.clear()
            self._snapshots.add(first._replace(state=self._fit.training_state.take(self._guard.buffers.constants())))

    # When to go back. Each of these is a collective call, unless it says otherwise.

    def after_update(self, step: Step) -> None:
        detector = self._detector
        if not self._snapshots:
            return
        self._snapshots.lend_batch(self._inspector.recent[-1])
        if detector.window and self._step > self._snapshots.newest.step + 1:  # A loss is read one step late.
            self._snapshots.count_loss(detector.window[-1])
        self.leaps_in_a_row = self.leaps_in_a_row + 1 if step.has_leapt else 0
        if self.leaps_in_a_row == 3 and self._judges_by_loss and self.rewind_if_damaged():
            return
        is_due = detector.suspects_loss
        if detector.has_calmed_down and detector.highest_cleared != self._calmed_down_from:
            self._calmed_down_from = detector.highest_cleared
            is_due |= any(
                detector.is_a_rise(detector.level, each.level) for each in self._snapshots.candidates(self._step)
            )
        if self._judges_by_loss and is_due and not self.rewind_if_damaged():
            if self._judges_by_loss and detector.highest_cleared is None:
                say(
                    f"At step {self._step:.0f} the loss had risen to {detector.level:.4g}. A replay showed that the "
                    "weights had not lost what they had learnt, so nothing was changed."
                )
            detector.clear()

    def rewind_if_damaged(self) -> bool:
        """Rewind if a replay shows that the weights have got worse, unless that is no cure. Say whether it did."""
        detector = self._detector
        first_loss = detector.first_loss if self._judges_by_loss else None
        candidates = self._snapshots.candidates(self._step)
        found = self._inspector.find_damage(
            candidates, first_loss, leapt=detector.skips_in_a_row + self.leaps_in_a_row > 2
        )
        if found is None:
            return False
        losses = found.losses
        if losses.is_broken:
            self._rewind(found.saved, "the weights gave results that were no longer finite", found.evidence)
            return True
        if self._gives_up_on(found):
            detector.trusts_loss = False
            return False
        reason = f"the loss had blown up to {losses.present:.4g}, from {losses.saved:.4g} on the same batches"
        self._rewind(found.saved, reason, found.evidence)
        return True

    def rewind_spoiled_weights(self, *, on_all_ranks: bool) -> None:
        if self._snapshots:
            found = self._inspector.cause_of_spoiled(self._guard.weights.first_spoiled(), on_all_ranks=on_all_ranks)
            self._rewind(self._snapshots.candidates(self._step)[0], "the weights were no longer finite", found)

    def replace_spoiled_weights(self) -> None:
        """Put a snapshot back if this rank's weights are not finite. It counts no rewind, and asks no other rank."""
        if self._snapshots and not self._guard.weights.are_finite(on_all_ranks=False):
            self._restore(self._snapshots.candidates(self._step)[0])

    def _gives_up_on(self, found: Damage) -> bool:
        """Say whether the loss is to be judged no longer: rewinds have not cured its rise, or are used up."""
        detector = self._detector
        loss = found.losses.present
        took = self._step - max(found.saved.step, detector.rises[-1].step if detector.rises else 0)
        rate = sum(sum(rule.last_used) for rule in self._fit.rules_on_rate)
        comes_back = detector.comes_back_alike(Rise(self._step, took, loss, rate))
        if damage.is_hopeless(found.losses, detector.first_loss or 0):
            return False
        if comes_back:
            self._give_the_cuts_back(len(detector.rises) - 1)
            return True
        if self.counts.rewinds < self._options.max_rewinds:
            return False
        warn(
            self._trainer,
            f"The loss has risen again, to {loss:.4g}, and max_rewinds={self._options.max_rewinds} is used up. "
            "It is finite, so the run goes on, and is no longer judged by its loss. If your loss rises by design, "
            "pass rewind_on_loss=False. Otherwise lower the peak.",
        )
        return True

    # Going back.

    def _restore(self, saved: SavedStep) -> None:
        self._snapshots.go_back_to(saved, self._step)
        self._fit.training_state.restore(saved.state)
        self._detector.rewind(saved.best_loss, saved.highest_norms)
        self._guard.after_rewind()
        self.leaps_in_a_row = 0

    def _rewind(self, saved: SavedStep, reason: str, evidence: Evidence) -> None:
        """Go back to a snapshot at a lower rate. If `max_rewinds` is used up, go back all the same, and raise."""
        options = self._options
        details = evidence._asdict()
        self._restore(saved)
        if self.counts.rewinds >= options.max_rewinds:
            story = [sentence(event) for event in self._controller.events if event["kind"] == "rewind"]
            story.append(f"At step {self._step:.0f}, {reason}.{where(details)}")
            raise RuntimeError(
                f"The run has diverged, and max_rewinds={options.max_rewinds} is used up. {' '.join(story)} In all, "
                f"{self.counts.skipped} updates were skipped. The model now holds the last healthy weights, of step "
                f"{saved.step:.0f}. Check the data and the loss, or lower the peak."
            )
        rules = self._fit.rules_on_rate
        events = [rule.rewind(options.factor, to_step=saved.step, reason=reason, **details) for rule in rules]
        announce(events[0])
        for rule in self._fit.rules:
            rule.note_abandoned_loss()
        self._fit.log.refresh()
        batch = self._inspector.batch_of(evidence)
        bad_steps.write(self._trainer, options, "rewind", self.counts.rewinds, batch, evidence)

    def _give_the_cuts_back(self, rewinds: int) -> None:
        events = [rule.undo_cuts(self._options.factor**rewinds, rewinds=rewinds) for rule in self._fit.rules_on_rate]
        self._fit.log.refresh()
        warn(
            self._trainer,
            f"Rewinding is no cure here. {sentence(events[0])} Pass rewind_on_loss=False to avoid those rewinds.",
        )
