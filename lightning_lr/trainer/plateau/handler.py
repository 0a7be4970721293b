"""Carries out what a plateau rule decides at each reading."""

import math
from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.controller import Controller, Decision
from lightning_lr.control.direction import Direction, doubt_of
from lightning_lr.control.plateau import Plateau
from lightning_lr.trainer.adapters import internals, other_callbacks, probe
from lightning_lr.trainer.plateau import plateau_checks
from lightning_lr.trainer.plateau.best_weights import Best, BestWeights
from lightning_lr.trainer.reporter import announce, say, warn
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
    ) -> None:
        self._trainer = trainer
        self._key = key
        self._controller = controller
        self._plateau = plateau
        self._best_weights = best_weights
        self._training_state = state
        self._cools = cools
        self.saw_abandoned_loss = False  # Since the last reading, recovery has dropped a step with a far higher loss.
        self._direction: Direction | None = None
        self._knows_direction = False

    def start(self) -> None:
        """Find the best weights of the run that is resumed."""
        monitor = self._plateau.monitor
        best = self._controller.readings.very_best
        if self._plateau.restore_best:
            probe.require("restore_best", self._trainer)
            other_callbacks.refuse_hidden_state(self._trainer, "Plateau(restore_best=True)")
            self._training_state.start()
            found = self._best_weights.take_up(self._trainer, self._training_state, self._key, monitor, best)
            if not found and best is not None and self._controller.cooling is None:
                say(
                    f"The snapshot of the best {monitor!r} is gone: the checkpoint was saved without it, or "
                    "in shards for another number of ranks. Until a better reading, a cut keeps the present weights."
                )

    def handle(self, metric: float, batches: int) -> Decision:
        controller = self._controller
        monitor = self._plateau.monitor
        if self._is_spoiled(metric):
            warn(
                self._trainer,
                f"Plateau ignored a reading of {monitor!r}, {metric:.6g}, because it includes batches that "
                "DivergenceRecovery dropped. If every epoch has such a batch, the rate is never cut: monitor a "
                "validation metric instead.",
                topic=f"spoiled {monitor}",
            )
            return Decision()
        decision = controller.observe(metric, cools=self._cools, direction=self._find_direction())
        if decision.doubt is not None:
            warn(self._trainer, decision.doubt)
        announce(decision.event)
        best = controller.readings.very_best
        if self._plateau.restore_best and decision.is_best:
            self._best_weights.keep(self._trainer, self._training_state, self._key, Best(monitor, best, []), batches)
        elif self._plateau.restore_best and decision.stalled and self._best_weights.ask_to_restore(self._key):
            controller.set_readings(replace(controller.readings, recent=[]))  # Those came from the abandoned weights.
            announce(controller.record("best_restored", monitor=monitor, best=best))
        return decision

    def _find_direction(self) -> Direction | None:
        """Return the metric's direction. The ranks agree on it at the first reading, since only some may log it."""
        monitor = self._plateau.monitor
        mode = self._plateau.mode
        if not self._knows_direction:
            self._knows_direction = True
            self._direction = plateau_checks.direction_in(self._trainer, monitor)
            if mode is not None and (doubt := doubt_of(monitor, mode, self._direction)):
                warn(self._trainer, doubt)
            if mode is None and self._direction is not None and self._direction.mode == "max":
                say(f"Plateau takes a higher {monitor} for better, as {self._direction.source} says.")
        return self._direction

    def _is_spoiled(self, metric: float) -> bool:
        """Say whether a training metric has failed to improve, and may owe that to batches that made no update."""
        abandoned = self.saw_abandoned_loss
        self.saw_abandoned_loss = False
        controller = self._controller
        recovery = self._controller.adjustment(Recovery)
        if recovery is None or controller.ignores_readings():
            return False
        if internals.logged_by_validation(self._trainer, self._plateau.monitor):
            return False
        if not math.isfinite(metric):
            return recovery.skipped + recovery.rewinds > 0
        return abandoned and not self._plateau._improves(metric, controller.readings)
