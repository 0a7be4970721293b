"""Carries out what a plateau rule decides at each reading."""

from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_lr.control.controller import Controller, Decision
from lightning_lr.control.plateau import Plateau
from lightning_lr.trainer.messages import Warner, announce
from lightning_lr.trainer.plateau import plateau_checks
from lightning_lr.trainer.plateau.best_weights import BestWeights


class PlateauHandler:
    """Gives the readings to the controller, announces its decisions, and keeps or restores the best weights."""

    def __init__(
        self,
        trainer: Trainer,
        controller: Controller,
        plateau: Plateau,
        best_weights: BestWeights,
        cools: bool,
        warn: Warner,
    ) -> None:
        self._trainer, self._controller, self._plateau = trainer, controller, plateau
        self._best_weights, self._cools, self._warn = best_weights, cools, warn
        plateau_checks.check_early_stopping(trainer, plateau, cools, warn)

    def start(self) -> None:
        """Find the best weights of the run that is resumed."""
        monitor, best = self._plateau.monitor, self._controller.readings.best
        if self._plateau.restore_best:
            BestWeights.check_strategy(self._trainer)
            if not self._best_weights.take_up(self._trainer, monitor, best) and best is not None:
                self._warn(
                    f"The snapshot of the best {monitor!r} is gone: the checkpoint was saved without it, or "
                    "in shards for another number of ranks. Until a better reading, a cut keeps the present weights."
                )

    def handle(self, metric: float) -> Decision:
        controller, monitor = self._controller, self._plateau.monitor
        decision = controller.observe(metric, cools=self._cools)
        announce(decision.event)
        if self._plateau.restore_best and decision.improved:
            self._best_weights.keep(self._trainer, monitor, controller.readings.best)
        elif self._plateau.restore_best and decision.stalled and self._best_weights.restore(self._trainer, monitor):
            controller.set_readings(replace(controller.readings, recent=[]))  # Those came from the abandoned weights.
            announce(controller.record("best_restored", monitor=monitor, best=controller.readings.best))
        return decision
