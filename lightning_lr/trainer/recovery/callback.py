"""`DivergenceRecovery` holds its options, and forwards Lightning's hooks to the runner of the fit."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import LBFGS
from typing_extensions import override

from lightning_lr.control.divergence import DivergenceDetector
from lightning_lr.schedules import checks
from lightning_lr.schedules.value import PICKLED, shown
from lightning_lr.trainer.adapters import other_callbacks, probe
from lightning_lr.trainer.callback import EitherCallback, ScheduleCallback
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.recovery.options import RecoveryOptions
from lightning_lr.trainer.recovery.rewinder import SNAPSHOT_KEY
from lightning_lr.trainer.recovery.runner import RecoveryRunner
from lightning_lr.trainer.reporter import say
from lightning_lr.trainer.state.training_state import from_checkpoint
from lightning_lr.upgrades.pickles import upgrade_recovery


class DivergenceRecovery(EitherCallback):
    """Skips updates with a bad gradient, and goes back to healthy weights at a lower rate when the weights blow up.

    A rise of the loss alone changes nothing. The callback first runs the present and the saved weights on the same
    batches, and rewinds only if the present ones are much worse. It works alone, with the module's own scheduler, or
    beside any rule on the rate.

    Args:
        factor: What each rewind multiplies the rate by, for the rest of the run.
        max_rewinds: Number of rewinds to allow. The next blow-up stops the run with a RuntimeError. If the loss has
            only risen, the run goes on with a warning.
        skip_outliers: Also skip an update whose gradient is finite, but far larger than any that is usual in this run.
        snapshot_every: The steps between copies of the training state, rounded up to a multiple of 16. By default 1%
            of the run and at most 1,000, or 200 in a run of unknown length, and fewer early in the run.
        rewind_on_loss: Whether a confirmed rise of the loss brings a rewind. By default it does under automatic
            optimization, and not under manual. Weights that are not finite are always rewound.
        save_bad_steps: A folder into which the first few bad batches are written, with their random state.

    Raises:
        ValueError: If an argument is not valid. At the start of a fit, if the strategy, the optimizer or the
            module's scheduler is not supported.
        RuntimeError: During a fit, if it blows up again after `max_rewinds`, or 500 batches in a row are bad.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import DivergenceRecovery, Linear, ScheduleCallback
        >>> from lightning_lr.demo import DemoModel
        >>> callbacks = [ScheduleCallback(Linear(warmup="10%")), DivergenceRecovery()]
        >>> trainer = Trainer(max_epochs=3, callbacks=callbacks, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(DemoModel())
    """

    state_key = "DivergenceRecovery"

    def __init__(
        self,
        factor: float = 0.5,
        *,
        max_rewinds: int = 8,
        skip_outliers: bool = True,
        snapshot_every: int | None = None,
        rewind_on_loss: bool | None = None,
        save_bad_steps: str | Path | None = None,
    ) -> None:
        if save_bad_steps is not None and not (isinstance(save_bad_steps, str | Path) and str(save_bad_steps).strip()):
            raise ValueError(
                f'save_bad_steps={checks.brief(save_bad_steps)} is not valid: give a folder, such as "bad_steps".'
            )
        self._options = RecoveryOptions(
            checks.number("factor", factor, above=0, at_most=1),
            checks.whole_number("max_rewinds", max_rewinds),
            checks.flag("skip_outliers", skip_outliers),
            None if snapshot_every is None else checks.whole_number("snapshot_every", snapshot_every, at_least=1),
            None if rewind_on_loss is None else checks.flag("rewind_on_loss", rewind_on_loss),
            None if save_bad_steps is None else str(save_bad_steps),
        )
        self._detector = DivergenceDetector()
        self._runner: RecoveryRunner | None = None
        self._snapshot_loaded: Any = None

    @property
    def options(self) -> RecoveryOptions:
        """The arguments that it was given, after their checks."""
        return self._options

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={shown(value)!r}" for name, value in self._options._asdict().items())
        return f"{type(self).__name__}({arguments})"

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments and the saved state. A copy has no snapshots."""
        pickled = {"options": self._options._asdict(), "state": self.state_dict()}
        inner = ("_options", "_detector", "_runner", "_snapshot_loaded")
        return other_callbacks.own_attributes(self, inner) | {PICKLED: pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if PICKLED in state else upgrade_recovery(state))
        pickled = vars(self).pop(PICKLED)
        DivergenceRecovery.__init__(self, **pickled["options"])
        if "state" in pickled:
            DivergenceRecovery.load_state_dict(self, pickled["state"])

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Go first among the callbacks, so that a rewind is done before the others see the end of a batch."""
        if stage == "fit":
            other_callbacks.refuse_hidden_state(trainer, "DivergenceRecovery")
            other_callbacks.put_first(trainer, self)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Add a rule if there is none, since the rate is lowered through one. It keeps the module's own rates."""
        if not any(spec.rule.sets_rate for _, spec in specs_in(trainer)):
            probe.require("with_schedule", trainer)
            ScheduleCallback()._join(trainer)

    @staticmethod
    def _check(trainer: Trainer) -> None:
        other_callbacks.refuse_hidden_state(trainer, "DivergenceRecovery")
        if any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
            raise ValueError(
                "DivergenceRecovery cannot skip a step of LBFGS, which moves many times in one: leave it out."
            )

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        probe.require("DivergenceRecovery", trainer)
        self._check(trainer)
        if not pl_module.automatic_optimization and self._options.rewind_on_loss is None:
            say(
                "Under manual optimization, DivergenceRecovery skips bad gradients and rewinds weights that are not "
                "finite. With rewind_on_loss=True, it also watches the loss that training_step returns."
            )
        if trainer.global_step == 0:
            self._detector = DivergenceDetector()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        fit = Coordinator.of(trainer).current_fit(specs_in(trainer)[0][0])
        if self._runner is None or self._runner.fit is not fit:
            self._close()
            self._runner = RecoveryRunner(trainer, fit, self._options, self._detector, self._snapshot_loaded)
            self._snapshot_loaded = None
        self._runner.before_batch(batch, batch_idx)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._runner is not None:
            self._runner.after_batch(outputs)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._runner is not None:
            self._runner.before_validation()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._runner is not None:
            self._runner.after_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._runner is not None:
            self._runner.finish()
        self._close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._runner is not None:
            self._runner.after_error()
        self._close()

    def _close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._runner is not None:
            self._runner.save(checkpoint)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._snapshot_loaded = from_checkpoint(checkpoint.get(SNAPSHOT_KEY)) if trainer.state.fn == "fit" else None

    @override
    def state_dict(self) -> dict[str, Any]:
        """Return the recent losses and gradient norms. The rule's own state has the rewinds and the lowered rate."""
        return self._detector.to_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._detector = DivergenceDetector.from_dict(state_dict)
        self._close()
