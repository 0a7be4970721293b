"""Finds out by replays what is to blame for a skip or a rise of the loss: the data, the scaler or the weights."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_lr.control import damage
from lightning_lr.control.damage import Comparison
from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.recovery import evidence
from lightning_lr.trainer.recovery.batches import BATCHES_COMPARED, KeptBatch
from lightning_lr.trainer.recovery.evidence import Evidence
from lightning_lr.trainer.recovery.replay import CannotReplay, Replay
from lightning_lr.trainer.recovery.snapshots import SavedStep
from lightning_lr.trainer.recovery.step_guard import Overflow, StepGuard, is_above_one
from lightning_lr.trainer.reporter import warn
from lightning_lr.trainer.state.training_state import TrainingState
from lightning_lr.trainer.state.written_weights import WrittenWeights

_MOST_BATCHES_OF_A_STEP = 32
_SHOWN_BY_DESIGN = 4  # After so many times, the loss is known to move.
_TINY_SCALE = 2.0**-10  # No gradient that is sound overflows at this scale.


class Damage(NamedTuple):
    """Says that the present weights are worse than those of a snapshot."""

    saved: SavedStep
    losses: Comparison
    evidence: Evidence


class Inspector:
    """Keeps the latest batches, and replays them to answer questions. Each question is a collective call."""

    def __init__(self, trainer: Trainer, state: TrainingState, guard: StepGuard) -> None:
        self._trainer = trainer
        self._meeting = ranks.Meeting(trainer)
        self._guard = guard
        self._buffers = guard.buffers
        self._training_state = state
        self.recent: deque[KeptBatch] = deque(maxlen=BATCHES_COMPARED)
        self._of_this_step: deque[KeptBatch] = deque(maxlen=_MOST_BATCHES_OF_A_STEP)
        self._last_applied: KeptBatch | None = None
        self._replay: Replay | None = None
        self._times_by_design = 0
        self._has_replayed = False
        self.can_replay = True
        self.saw_bad_results = False  # In the latest search for damage.

    def keep(self, data: Any, index: int, *, opens_step: bool) -> None:
        if opens_step:
            self._of_this_step.clear()
        self.recent.append(KeptBatch.of(self._trainer, data, index))
        self._of_this_step.append(self.recent[-1])

    def note_applied(self) -> None:
        self._last_applied = self.recent[-1]

    @property
    def has_applied(self) -> bool:
        return self._last_applied is not None

    def batch_of(self, found: Evidence) -> KeptBatch | None:
        kept = [*self._of_this_step, *self.recent, *filter(None, [self._last_applied])]
        return next((each for each in kept if (each.epoch, each.index) == (found.epoch, found.batch_idx)), None)

    def interrupt(self) -> None:
        """Put the real state back at once, because a signal wants a checkpoint in the middle of a replay."""
        if self._replay is not None:
            self._replay.present.restore()

    @contextlib.contextmanager
    def _unless_impossible(self) -> Iterator[None]:
        try:
            yield
        except CannotReplay as reason:
            self.can_replay = False
            warn(
                self._trainer,
                f"DivergenceRecovery cannot replay a batch, because {reason}. It still skips bad updates, and rewinds "
                "weights that are not finite. It cannot confirm a rise of the loss, or name the module at fault.",
            )
        finally:
            self._replay = None
            self._has_replayed = True

    def has_replayed(self) -> bool:
        """Say whether there has been a replay since this was last asked."""
        has_replayed = self._has_replayed
        self._has_replayed = False
        return has_replayed

    def _start_replay(self) -> Replay:
        weights = self._training_state.weights.of_the_model(self._buffers.constants())
        self._replay = Replay(self._trainer, self._meeting, weights)
        return self._replay

    @property
    def _loss_scale(self) -> float:
        """A factor for the loss at which 16-bit gradients neither overflow nor vanish."""
        scaler = internals.gradient_scaler(self._trainer)
        return 1.0 if scaler is None else min(scaler.get_scale(), 1.0)

    def is_scale_at_fault(self, overflow: Overflow) -> bool:
        """Say whether the gradients of this step are finite at a far lower scale, so that the scaler was at fault.

        Healthy runs overflow too, so this replay copies only the weights that `training_step` itself writes to.
        """
        trainer = self._trainer
        scale = min(overflow.scaler["scale"], 1) * _TINY_SCALE
        if self.can_replay:
            with self._unless_impossible():
                weights = WrittenWeights(trainer.lightning_module)
                worthless = parameters_of(*overflow.optimizers)
                self._replay = Replay(trainer, self._meeting, weights, self._buffers, worthless=worthless)
                with self._replay.weights(), weights:
                    results = [self._replay.run(each, scale) for each in self._of_this_step]
                return not ranks.sums(trainer, [sum(not each.is_finite for each in results)])[0]
        return is_above_one(overflow)

    def cause_of_skip(self, losses: list[float]) -> Evidence:
        """Find the batch and the module at fault. `losses` are this rank's in this step, in case no replay tells."""
        trainer = self._trainer
        batches = list(self._of_this_step)
        if self.can_replay:
            with self._unless_impossible():
                found = evidence.of_batches(
                    trainer, self._start_replay(), batches, self._last_applied, self._loss_scale
                )
                if found.module is not None:
                    return found
        pairs = zip(reversed(losses or [0.0]), reversed(batches), strict=False)
        own = [(loss if math.isfinite(loss) else math.inf, Evidence.at(trainer, batch)) for loss, batch in pairs]
        return max((each for of_rank in ranks.gather(trainer, own) for each in of_rank), key=lambda pair: pair[0])[1]

    def cause_of_spoiled(self, parameter: str | None, *, on_all_ranks: bool) -> Evidence:
        """Name the last update, and the first rank with weights that are not finite. `parameter` is this rank's."""
        found = Evidence.at(self._trainer, self._last_applied or self.recent[-1])
        for rank, name in enumerate(ranks.gather(self._trainer, parameter) if on_all_ranks else [parameter]):
            if name is not None:
                return found._replace(rank=rank, module=evidence.owner_of(name), symptom="its weights were not finite")
        return found._replace(rank=0)

    def find_damage(self, candidates: list[SavedStep], first_loss: float | None, leapt: bool) -> Damage | None:
        """Return the first snapshot that the present weights are worse than.

        Without a `first_loss`, only results that are not finite count. `leapt` says that the gradients have.
        """
        self.saw_bad_results = False
        if self.can_replay:
            with self._unless_impossible():
                replay = self._start_replay()
                newest = list(self.recent)
                present = replay.losses(newest)
                self.saw_bad_results = math.inf in present
                for saved in candidates if first_loss is not None or self.saw_bad_results else ():
                    if (losses := self._damage_since(saved, replay, present, first_loss, leapt)) is not None:
                        found = evidence.of_weights(self._trainer, replay, newest[-1], saved.state, self._loss_scale)
                        return Damage(saved, losses, found)
        return None

    def _damage_since(
        self, saved: SavedStep, replay: Replay, present: list[float], first_loss: float | None, leapt: bool
    ) -> Comparison | None:
        newest = list(self.recent)
        then = replay.whole(saved.state) if self.saw_bad_results else replay.before_the_updates(saved.state)
        losses_then = replay.losses(newest, then)
        # The oldest of these batches may come from before the weights broke, so the last three decide that.
        if (last := Comparison.of(present[-3:], losses_then[-3:])) is not None and last.is_broken:
            return last
        now = Comparison.of(present, losses_then)  # It is None if the data is bad, which leaves the question open.
        if now is not None and (first_loss is None or not damage.is_worse_on_new_batches(now)):
            return None
        earlier = Comparison.of(replay.losses(saved.batches), replay.losses(saved.batches, then)) or now
        if earlier is None or earlier.is_broken:
            return earlier
        if (
            now is None
            or first_loss is None
            or not damage.has_lost_its_progress(earlier, first_loss, saved.best_loss, leapt)
        ):
            return None
        may_be_by_design = self._guard.edits.last_step < saved.global_step and not damage.is_hopeless(now, first_loss)
        return None if may_be_by_design and self._descends_a_moving_loss(replay, saved) else earlier

    def _descends_a_moving_loss(self, replay: Replay, saved: SavedStep) -> bool:
        """Say whether the gradients on the way from a snapshot point onwards, as when a network is its own target."""
        if self._times_by_design < _SHOWN_BY_DESIGN:
            if replay.rise_by_gradients(list(self.recent)[-2:], saved.state) >= 0:
                return False
            self._times_by_design += 1
        return True
