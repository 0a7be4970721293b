"""`preview`: a real fit of a copy of the model, in one process, that stops before its first batch."""

import contextlib
import copy
import warnings
from collections.abc import Sized
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    LearningRateFinder,
    StochasticWeightAveraging,
)
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_lr.report.preview import Preview, unknowns_of
from lightning_lr.report.track import Track
from lightning_lr.schedules import checks
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.fit import diagnostics
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.recovery import DivergenceRecovery
from lightning_lr.trainer.state import model_copy, rehearsal

_DECIDED_IN_THE_RUN = {
    StochasticWeightAveraging: "the rates after StochasticWeightAveraging takes over.",
    BaseFinetuning: "groups that fine-tuning adds later.",
    LearningRateFinder: "the peak that LearningRateFinder will choose.",
    BatchSizeFinder: "the length after BatchSizeFinder has chosen a batch size.",
    DivergenceRecovery: "rewinds, each of which lowers the rate.",
}
_PREFIX = "lightning_lr: "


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
    if is_a(train_dataloaders, LightningDataModule):
        train_dataloaders, datamodule = None, train_dataloaders
    original, model, datamodule = model, model_copy.of_model(model), copy.copy(datamodule)
    for source in (model, datamodule):
        if source is not None and train_dataloaders is None:
            rehearsal.spare_loaders(source, "train_dataloader")
    if is_a(trainer.strategy, ModelParallelStrategy) and any(True for _ in model.parameters()):
        model.configure_model = lambda: None  # type: ignore[method-assign]  # Sharding needs the other processes.
    with rehearsal.unnoticed(uses_cuda=False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            _stand_in(trainer, original).fit(
                model, rehearsal.own_copy(train_dataloaders), datamodule=datamodule, ckpt_path=ckpt_path
            )
        except _Planned as planned:
            result = planned.preview
        else:
            raise ValueError(rehearsal.NO_STEP)
    ours = [str(warning.message) for warning in caught if str(warning.message).startswith(_PREFIX)]
    result.warnings = [message.removeprefix(_PREFIX) for message in ours]
    result.unknowns += [what for cls, what in _DECIDED_IN_THE_RUN.items() if other_callbacks.find(trainer, cls)]
    for message in result.warnings:
        checks.warn(message)
    return result


class _Planned(Exception):
    def __init__(self, preview: Preview) -> None:
        self.preview = preview


def _plan(trainer: Trainer) -> Preview:
    result = Preview([], [], [])
    if not (specs := specs_in(trainer)):
        raise ValueError("There is nothing to preview: neither the Trainer nor the module has a schedule.")
    fit = Coordinator.of(trainer).plan(specs[0][0])
    for rule in fit.rules:
        controller, run = rule.controller, rule.controller.plan.run
        limits = rule.limits()
        if (
            limits.total is not None
            and run.budget is None
            and rule.rule.cooldown is None
            and controller.cooling is None
        ):
            if line := diagnostics.describe_other_length(controller, limits.total):
                Warner(trainer).about_length(line)
        result._tracks.append(Track(controller, run.end if limits.end is None else limits.end))
        result.unknowns += unknowns_of(rule.rule, controller)
    return result


def _stand_in(real: Trainer, original: LightningModule) -> Any:
    """A Trainer with the real one's limits, which splits its data as if the other processes were there."""
    package: Any = rehearsal.package_of(real)

    class Probe(package.Callback):  # type: ignore[misc]
        def setup(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
            other_callbacks.set_callbacks(trainer, [self, *rehearsal.shaping_the_plan(trainer)])

        def on_train_start(self, trainer: Trainer, *args: Any) -> None:
            raise _Planned(_plan(trainer))

    class LengthsOnly(package.strategies.SingleDeviceStrategy):  # type: ignore[misc]
        is_distributed = internals.uses_distributed_sampler(real)
        handles_gradient_accumulation = real.strategy.handles_gradient_accumulation

        def process_dataloader(self, dataloader: Any) -> object:
            with contextlib.suppress(TypeError, NotImplementedError):
                if isinstance(dataloader, Sized):
                    return range(len(dataloader))
            return iter(())

    class StandIn(package.Trainer):  # type: ignore[misc]
        num_devices, num_nodes, world_size = real.num_devices, real.num_nodes, real.num_devices * real.num_nodes
        distributed_sampler_kwargs = {"num_replicas": internals.data_parallel_size(real), "rank": 0}  # noqa: RUF012

    stand_in = StandIn(
        **rehearsal.options_like(real, Probe()),
        accelerator="cpu",
        strategy=LengthsOnly(),
        default_root_dir=real.default_root_dir,
        limit_val_batches=0,
        logger=False,
    )
    Coordinator.of(stand_in).found_peak = (Coordinator.latest(real) or Coordinator(None, {})).peak_found_for(original)
    Coordinator.of(stand_in).is_search_settled = True
    internals.leave_out_sanity_check(stand_in)
    stand_in.fast_dev_run = other_callbacks.is_dev_run(real)
    return stand_in
