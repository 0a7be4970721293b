"""`Rewinder`: takes the snapshots, decides when to go back to one, and carries that out."""

from lightning.pytorch import Trainer

from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.divergence import DivergenceDetector, Rise, is_far_above
from lightning_lr.control.history import sentence, where
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.recovery import bad_steps
from lightning_lr.trainer.recovery.evidence import Evidence
from lightning_lr.trainer.recovery.inspector import Damage, Inspector
from lightning_lr.trainer.recovery.options import RecoveryOptions
from lightning_lr.trainer.recovery.snapshots import SavedStep, Snapshots
from lightning_lr.trainer.recovery.step_guard import Step, StepGuard
from lightning_lr.trainer.reporter import announce, say, say_once, warn
from lightning_lr.trainer.state import layout
from lightning_lr.trainer.state.weights import MODEL

_HOPELESS = 100  # Times the first loss, and the snapshot's. A run whose loss is that high is not learning.
_THE_SWITCH = "If your loss rises by design, as in Q-learning, pass DivergenceRecovery(rewind_on_loss=False)."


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
        self._snapshots.make_room()
        saved = SavedStep(
            self._step,
            self._fit.training_state.take(self._guard.buffers.constants()),
            batches=[each.on_host() for each in self._inspector.recent],
            best_loss=detector.best,
            highest_norms={number: each.highest_level for number, each in detector.norms.items()},
            during_a_rise=self._judges_by_loss and detector.has_risen(1 / 3),
        )
        self._snapshots.add(saved)

    def keep_what_the_first_batch_built(self, step: Step) -> None:
        """Take the first snapshot again if the first batch has built a mask or the like. That may happen only once."""
        first = self._snapshots.candidates(self._step)[-1]
        layout_then = first.state["modules"][MODEL]["layout"]
        if step.spoiled_buffers or layout.has_built_something(layout_then, self._trainer.lightning_module):
            self._guard.mend_buffers()
            self._snapshots.clear()
            self._snapshots.add(first._replace(state=self._fit.training_state.take(self._guard.buffers.constants())))

    # When to go back. Each of these is a collective call, unless it says otherwise.

    def after_update(self) -> None:
        detector = self._detector
        self._snapshots.lend_batch(self._inspector.recent[-1])
        if self._judges_by_loss and detector.suspects_loss and not self.rewind_if_damaged():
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
        damage = self._inspector.find_damage(candidates, first_loss, leapt=detector.skips_in_a_row > 0)
        if damage is None:
            return False
        losses = damage.losses
        if losses.is_broken:
            self._rewind(damage.saved, "the weights gave results that were no longer finite", damage.evidence)
            return True
        if self._gives_up_on(damage):
            detector.trusts_loss = False
            return False
        reason = f"the loss had blown up to {losses.present:.4g}, from {losses.saved:.4g} on the same batches"
        self._rewind(damage.saved, reason, damage.evidence)
        say_once(self._trainer, _THE_SWITCH)
        return True

    def rewind_spoiled_weights(self, *, on_all_ranks: bool) -> None:
        if self._snapshots:
            found = self._inspector.cause_of_spoiled(self._guard.weights.first_spoiled(), on_all_ranks=on_all_ranks)
            self._rewind(self._snapshots.candidates(self._step)[0], "the weights were no longer finite", found)

    def replace_spoiled_weights(self) -> None:
        """Put a snapshot back if this rank's weights are not finite. It counts no rewind, and asks no other rank."""
        if self._snapshots and not self._guard.weights.are_finite(on_all_ranks=False):
            self._restore(self._snapshots.candidates(self._step)[0])

    def _gives_up_on(self, damage: Damage) -> bool:
        """Say whether the loss is to be judged no longer: rewinds have not cured its rise, or are used up."""
        detector = self._detector
        loss = damage.losses.present
        took = self._step - max(damage.saved.step, detector.rises[-1].step if detector.rises else 0)
        rate = sum(sum(rule.last_used) for rule in self._fit.rules_on_rate)
        comes_back = detector.comes_back_alike(Rise(self._step, took, loss, rate))
        if is_far_above(loss, max(damage.losses.saved, detector.first_loss or 0), _HOPELESS):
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
