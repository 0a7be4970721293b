"""`preview`: a real fit of a copy of the model, in one process, that stops before its first batch."""

import contextlib
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    LearningRateFinder,
    StochasticWeightAveraging,
)

from lightning_lr.report.preview import Preview, unknowns_of
from lightning_lr.report.track import Track
from lightning_lr.schedules import checks
from lightning_lr.schedules.secrets import hidden_in_errors
from lightning_lr.trainer.adapters import other_callbacks, probe
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.fit import diagnostics
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.recovery import DivergenceRecovery
from lightning_lr.trainer.rehearsal.rehearsal import NoStepError, Rehearsal
from lightning_lr.trainer.rehearsal.stand_ins import Done, Driver
from lightning_lr.trainer.reporter import warn_of_length

_DECIDED_IN_THE_RUN = {
    StochasticWeightAveraging: "the rates after StochasticWeightAveraging takes over.",
    BaseFinetuning: "groups that fine-tuning adds later.",
    LearningRateFinder: "the peak that LearningRateFinder will choose.",
    BatchSizeFinder: "the length after BatchSizeFinder has chosen a batch size.",
    DivergenceRecovery: "rewinds, each of which lowers the rate.",
}


def preview(
    trainer: Trainer,
    model: LightningModule,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: LightningDataModule | None = None,
    ckpt_path: str | Path | None = None,
) -> Preview:
    """Show the rates that `trainer.fit` would use, given the same arguments.

    It trains nothing, reads no batch and changes none of its arguments. It copies the model once.

    Args:
        trainer: The Trainer, with its limits and callbacks.
        model: The LightningModule.
        train_dataloaders: As for `fit`. Only their length is asked for.
        val_dataloaders: Accepted as `fit` accepts them, and not used.
        datamodule: As for `fit`.
        ckpt_path: Preview a resume from this checkpoint.

    Returns:
        The planned values, to print, save or read.

    Raises:
        ValueError: If there is no rule, or the fit would be refused or train no step.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import Linear, ScheduleCallback, preview
        >>> from lightning_lr.demo import DemoModel
        >>> trainer = Trainer(max_steps=4, callbacks=[ScheduleCallback(Linear())])
        >>> preview(trainer, DemoModel(lr=1.0)).values()
        {'lr': [1.0, 0.75, 0.5, 0.25]}
    """
    probe.require("preview", trainer)
    planner = _Planner()
    coordinator = Coordinator.latest(trainer)
    choice = coordinator.choice if coordinator and coordinator.choice.is_for(model) else PeakChoice()
    with (
        hidden_in_errors(),
        checks.held_warnings() as warnings,
        Rehearsal(trainer, model, train_dataloaders, val_dataloaders, datamodule, on_host=True) as rehearsal,
        contextlib.suppress(Done),
    ):
        rehearsal.preview(planner, choice, ckpt_path)
    if (result := planner.preview) is None:
        raise NoStepError
    result.warnings = warnings
    result.unknowns += [what for cls, what in _DECIDED_IN_THE_RUN.items() if other_callbacks.find(trainer, cls)]
    for message in result.warnings:
        checks.warn(message)
    return result


class _Planner(Driver):
    preview: Preview | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.preview = _plan(trainer)
        raise Done


def _plan(trainer: Trainer) -> Preview:
    result = Preview([], [], [])
    if not (specs := specs_in(trainer)):
        raise ValueError("There is nothing to preview: neither the Trainer nor the module has a schedule.")
    fit = Coordinator.of(trainer).plan(specs[0][0])
    for rule in fit.rules:
        controller = rule.controller
        run = rule.controller.plan.run
        limits = rule.limits()
        if (
            limits.total is not None
            and run.budget is None
            and rule.rule.cooldown is None
            and controller.cooling is None
        ):
            if line := diagnostics.describe_other_length(controller, limits.total):
                warn_of_length(trainer, line)
        result._tracks.append(Track(controller, run.end if limits.end is None else limits.end))
        result.unknowns += unknowns_of(rule.rule, controller)
    return result
