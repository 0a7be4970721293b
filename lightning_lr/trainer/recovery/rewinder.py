"""Carries out a rewind, or decides that one more would not help."""

from lightning.pytorch import Trainer

from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.divergence import DivergenceDetector, Rise, is_far_above
from lightning_lr.control.history import sentence, where
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.messages import Warner, announce, say
from lightning_lr.trainer.recovery.evidence import Evidence
from lightning_lr.trainer.recovery.inspector import Damage
from lightning_lr.trainer.recovery.snapshots import SavedStep, Snapshots

_HOPELESS = 100  # Times the first loss, and the snapshot's. A run whose loss is that high is not learning.


class Rewinder:
    """Puts a snapshot back and lowers the rate of every rule, within the limit on rewinds."""

    def __init__(
        self,
        trainer: Trainer,
        fit: Fit,
        snapshots: Snapshots,
        detector: DivergenceDetector,
        factor: float,
        max_rewinds: int,
    ) -> None:
        self._fit, self._snapshots, self._detector, self._warn = fit, snapshots, detector, Warner(trainer)
        self._factor, self._max_rewinds = factor, max_rewinds
        self._rules = [rule for rule in fit.rules if rule.rule.sets_rate]
        self._controller = self._rules[0].controller
        self._has_named_the_switch = False

    @property
    def counts(self) -> Recovery:
        return self._controller.adjustment(Recovery) or Recovery()

    @property
    def step(self) -> float:
        return self._controller.progress.step

    def restore(self, saved: SavedStep) -> None:
        self._snapshots.go_back_to(saved, self.step)
        self._fit.training_state.restore(saved.state)
        self._detector.rewind(saved.best_loss, saved.highest_norms)

    def rewind(self, saved: SavedStep, reason: str, evidence: Evidence) -> None:
        """Go back to a snapshot at a lower rate.

        Raises:
            RuntimeError: If `max_rewinds` is used up. The snapshot is put back all the same.
        """
        self.restore(saved)
        step, details = saved.step, evidence._asdict()
        if self.counts.rewinds >= self._max_rewinds:
            story = [sentence(event) for event in self._controller.events if event["kind"] == "rewind"]
            story.append(f"At step {self.step:.0f}, {reason}.{where(details)}")
            raise RuntimeError(
                f"The run has diverged, and max_rewinds={self._max_rewinds} is used up. {' '.join(story)} In all, "
                f"{self.counts.skipped} updates were skipped. The model now holds the last healthy weights, of step "
                f"{step:.0f}. Check the data and the loss, or lower the peak."
            )
        events = [rule.rewind(self._factor, to_step=step, reason=reason, **details) for rule in self._rules]
        announce(events[0])
        for rule in self._fit.rules:
            rule.note_abandoned_loss()
        self._fit.log.refresh()

    def answer(self, damage: Damage) -> bool:
        """Rewind for weights that a replay has shown to be worse, unless that is no cure. Say whether it did."""
        losses, detector = damage.losses, self._detector
        if losses.is_broken:
            self.rewind(damage.saved, "the weights gave results that were no longer finite", damage.evidence)
            return True
        took = self.step - max(damage.saved.step, detector.rises[-1].step if detector.rises else 0)
        rise = Rise(self.step, took, losses.present, sum(sum(rule.last_used) for rule in self._rules))
        is_hopeless = is_far_above(losses.present, max(losses.saved, detector.first_loss or 0), _HOPELESS)
        if detector.comes_back_alike(rise) and not is_hopeless:
            self._give_the_cuts_back(len(detector.rises) - 1)
        elif self.counts.rewinds >= self._max_rewinds and not is_hopeless:
            self._warn(
                f"The loss has risen again, to {losses.present:.4g}, and max_rewinds={self._max_rewinds} is used up. "
                "It is finite, so the run goes on, and is no longer judged by its loss. If your loss rises by design, "
                "pass rewind_on_loss=False. Otherwise lower the peak."
            )
        else:
            reason = f"the loss had blown up to {losses.present:.4g}, from {losses.saved:.4g} on the same batches"
            self.rewind(damage.saved, reason, damage.evidence)
            self._name_the_switch()
            return True
        detector.trusts_loss = False
        return False

    def _name_the_switch(self) -> None:
        if not self._has_named_the_switch:
            say("If your loss rises by design, as in Q-learning, pass DivergenceRecovery(rewind_on_loss=False).")
        self._has_named_the_switch = True

    def _give_the_cuts_back(self, rewinds: int) -> None:
        events = [rule.undo_cuts(self._factor**rewinds, rewinds=rewinds) for rule in self._rules]
        self._fit.log.refresh()
        self._warn(
            f"Rewinding is no cure here. {sentence(events[0])} Pass rewind_on_loss=False to avoid those rewinds."
        )
