"""Carries out what a plateau rule decides at each reading."""

import math
from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.controller import Controller, Decision
from lightning_lr.control.plateau import Plateau
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.messages import Warner, announce
from lightning_lr.trainer.plateau import plateau_checks
from lightning_lr.trainer.plateau.best_weights import Best, BestWeights
from lightning_lr.trainer.state.training_state import TrainingState


class PlateauHandler:
    """Gives the readings to the controller, announces its decisions, and keeps the best weights or asks for them."""

    def __init__(
        self,
        trainer: Trainer,
        key: str,
        controller: Controller,
        plateau: Plateau,
        best_weights: BestWeights,
        state: TrainingState,
        cools: bool,
        warn: Warner,
    ) -> None:
        self._trainer, self._key, self._controller, self._plateau = trainer, key, controller, plateau
        self._best_weights, self._training_state, self._cools, self._warn = best_weights, state, cools, warn
        self.saw_abandoned_loss = False  # Since the last reading, recovery has dropped a step with a far higher loss.
        plateau_checks.check_early_stopping(trainer, plateau, cools, warn)

    def start(self) -> None:
        """Find the best weights of the run that is resumed."""
        monitor, best = self._plateau.monitor, self._controller.readings.best
        if self._plateau.restore_best:
            other_callbacks.refuse_hidden_state(self._trainer, "Plateau(restore_best=True)")
            self._training_state.start()
            found = self._best_weights.take_up(self._trainer, self._training_state, self._key, monitor, best)
            if not found and best is not None and self._controller.cooling is None:
                self._warn(
                    f"The snapshot of the best {monitor!r} is gone: the checkpoint was saved without it, or "
                    "in shards for another number of ranks. Until a better reading, a cut keeps the present weights."
                )

    def handle(self, metric: float, batches: int) -> Decision:
        controller, monitor = self._controller, self._plateau.monitor
        if self._is_spoiled(metric):
            self._warn(
                f"Plateau ignored a reading of {monitor!r}, {metric:.6g}, because it includes batches that "
                "DivergenceRecovery dropped. If every epoch has such a batch, the rate is never cut: monitor a "
                "validation metric instead.",
                topic=f"spoiled {monitor}",
            )
            return Decision()
        decision = controller.observe(metric, cools=self._cools)
        announce(decision.event)
        if self._plateau.restore_best and decision.improved:
            best = Best(monitor, controller.readings.best, [])
            self._best_weights.keep(self._trainer, self._training_state, self._key, best, batches)
        elif self._plateau.restore_best and decision.stalled and self._best_weights.ask_to_restore(self._key):
            controller.set_readings(replace(controller.readings, recent=[]))  # Those came from the abandoned weights.
            announce(controller.record("best_restored", monitor=monitor, best=controller.readings.best))
        return decision

    def _is_spoiled(self, metric: float) -> bool:
        """Say whether a training metric has failed to improve, and may owe that to batches that made no update."""
        abandoned, self.saw_abandoned_loss = self.saw_abandoned_loss, False
        controller, recovery = self._controller, self._controller.adjustment(Recovery)
        if recovery is None or controller.ignores_readings():
            return False
        if internals.logged_by_validation(self._trainer, self._plateau.monitor):
            return False
        if not math.isfinite(metric):
            return recovery.skipped + recovery.rewinds > 0
        return abandoned and not self._plateau._improves(metric, controller.readings.best)
