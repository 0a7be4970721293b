"""Builds the Trainers that stand in for the user's. They have its plan, and none of its output."""

import contextlib
import importlib
from collections.abc import Sized
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.callback import EitherCallback


class Done(Exception):
    """Lets a driver end a rehearsal at once."""


class Driver(EitherCallback):
    """Drives a rehearsal, as its first callback."""

    is_whole_run = False  # Whether it lets the fit validate and stop as the real one will.


def package_of(trainer: Trainer) -> Any:
    """Return the package of a Trainer: `lightning.pytorch` or `pytorch_lightning`. Their classes do not mix."""
    base = next(cls for cls in other_callbacks.under_both_names(Trainer) if isinstance(trainer, cls))
    return importlib.import_module(base.__module__.removesuffix(".trainer.trainer"))


def for_preview(real: Trainer, callbacks: list[Callback]) -> Trainer:
    """Return a Trainer that reads only the lengths of the data, split as if the other processes were there."""
    package = package_of(real)

    class LengthsOnly(package.strategies.SingleDeviceStrategy):  # type: ignore[misc, name-defined]
        is_distributed = internals.uses_distributed_sampler(real)
        handles_gradient_accumulation = real.strategy.handles_gradient_accumulation

        def process_dataloader(self, dataloader: Any) -> object:
            with contextlib.suppress(TypeError, NotImplementedError):
                if isinstance(dataloader, Sized):
                    return range(len(dataloader))
            return iter(())

    class StandIn(package.Trainer):  # type: ignore[misc, name-defined]
        num_devices = real.num_devices
        num_nodes = real.num_nodes
        world_size = real.num_devices * real.num_nodes
        distributed_sampler_kwargs = {"num_replicas": internals.data_parallel_size(real), "rank": 0}  # noqa: RUF012

    stand_in = StandIn(
        **_limits_of(real),
        callbacks=callbacks,
        accelerator="cpu",
        strategy=LengthsOnly(),
        default_root_dir=real.default_root_dir,
        enable_checkpointing=False,
        limit_val_batches=0,
        logger=False,
    )
    internals.leave_out_sanity_check(stand_in)
    stand_in.fast_dev_run = other_callbacks.is_dev_run(real)
    return stand_in


def for_trial(real: Trainer, callbacks: list[Callback], strategy: Any, folder: str, **options: Any) -> Trainer:
    """Return a Trainer that trains as the real one does, in its processes. It writes only into `folder`."""
    package = package_of(real)
    saves = real.checkpoint_callback is not None  # A module may ask for its folder.
    stand_in: Trainer = package.Trainer(
        **_limits_of(real),
        **internals.constructor_options(real),
        **options,
        callbacks=[*callbacks, *[package.callbacks.ModelCheckpoint(folder, save_top_k=0)] * saves],
        accelerator=real.accelerator,
        strategy=strategy,
        devices=real.num_devices if real.strategy.root_device.type == "cpu" else real.device_ids,
        num_nodes=real.num_nodes,
        gradient_clip_val=real.gradient_clip_val,
        gradient_clip_algorithm=real.gradient_clip_algorithm,
        default_root_dir=folder,
        enable_checkpointing=saves,
        logger=[_silent_logger(package, folder) for _ in real.loggers] or False,  # Modules call self.logger.
    )
    stand_in.overfit_batches = real.overfit_batches  # type: ignore[attr-defined]
    internals.use_running_processes(stand_in)
    internals.leave_signals_alone(stand_in)
    return stand_in


def options_of_a_whole_run(real: Trainer) -> dict[str, Any]:
    names = "val_check_interval", "check_val_every_n_epoch", "limit_val_batches", "min_steps", "min_epochs"
    return {name: getattr(real, name) for name in names}


def _limits_of(real: Trainer) -> dict[str, Any]:
    is_scheduled = other_callbacks.find(real, GradientAccumulationScheduler) is not None
    return {
        "max_epochs": real.max_epochs,
        "max_steps": real.max_steps,
        "limit_train_batches": real.limit_train_batches,
        "accumulate_grad_batches": 1 if is_scheduled else real.accumulate_grad_batches,
        "num_sanity_val_steps": 0,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


def _silent_logger(package: Any, folder: str) -> Any:
    """Return a logger that logs nothing, and whose folders are all the given one."""
    folders = dict.fromkeys(("root_dir", "log_dir", "save_dir"), folder)
    return type("TrialLogger", (package.loggers.logger.DummyLogger,), folders | {"version": 0})()
