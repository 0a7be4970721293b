"""Builds the Trainers that stand in for the user's. They have its plan, and none of its output."""

import contextlib
import copy
import importlib
from collections.abc import Sized
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler, StochasticWeightAveraging, Timer

from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.adapters.patch import Patch, silence
from lightning_lr.trainer.callback import EitherCallback
from lightning_lr.trainer.options import RuleOptions, specs_in
from lightning_lr.trainer.rehearsal import data_copy

_SHAPE_THE_PLAN = (GradientAccumulationScheduler, Timer, StochasticWeightAveraging, BaseFinetuning)


class Done(Exception):
    """Lets a driver end a rehearsal at once."""


class Driver(EitherCallback):
    """Drives a rehearsal, as its first callback. It removes the callbacks that do not shape the plan."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = [self, *_shaping_the_plan(trainer)]
        if trainer.checkpoint_callback is not None:  # A module may ask for its folder.
            callbacks.append(package_of(trainer).callbacks.ModelCheckpoint(trainer.default_root_dir, save_top_k=0))
        other_callbacks.set_callbacks(trainer, callbacks)


def package_of(trainer: Trainer) -> Any:
    """Return the package of a Trainer: `lightning.pytorch` or `pytorch_lightning`. Their classes do not mix."""
    base = next(cls for cls in other_callbacks.under_both_names(Trainer) if isinstance(trainer, cls))
    return importlib.import_module(base.__module__.removesuffix(".trainer.trainer"))


def for_preview(real: Trainer, driver: Driver) -> Trainer:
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
        callbacks=[driver, *_own_callbacks(real)],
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


def for_trial(real: Trainer, driver: Driver, folder: str, val_batches: int | None) -> Trainer:
    """Return a Trainer that trains as the real one does, in its processes. `val_batches` limits each loader."""
    package = package_of(real)
    stand_in: Trainer = package.Trainer(
        **_limits_of(real),
        **internals.constructor_options(real),
        callbacks=[driver, *(each for each in _own_callbacks(real) if not is_a(each, StochasticWeightAveraging))],
        strategy=_own_strategy(real),
        devices=real.num_devices if real.strategy.root_device.type == "cpu" else real.device_ids,
        num_nodes=real.num_nodes,
        gradient_clip_val=real.gradient_clip_val,
        gradient_clip_algorithm=real.gradient_clip_algorithm,
        default_root_dir=folder,
        enable_checkpointing=real.checkpoint_callback is not None,  # The driver makes it save nothing.
        limit_val_batches=real.limit_val_batches if val_batches is None else val_batches,
        logger=[_silent_logger(package, folder) for _ in real.loggers] or False,  # Modules call self.logger.
    )
    internals.use_running_processes(stand_in)
    _read_copies(stand_in, spreads_validation=bool(val_batches) and real.limit_val_batches == 1.0)
    return stand_in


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


def _shaping_the_plan(trainer: Trainer) -> list[Callback]:
    callbacks = other_callbacks.callbacks_of(trainer)
    return [c for c in callbacks if isinstance(c, RuleOptions) or any(is_a(c, cls) for cls in _SHAPE_THE_PLAN)]


def _own_callbacks(real: Trainer) -> list[Callback]:
    """Copy the callbacks that shape the plan, except those that the model's copy will bring."""
    from_module = [callback for callback, spec in specs_in(real) if spec.origin in ("mixin", "helper")]
    shared = {id(real): real, id(real.lightning_module): real.lightning_module}  # A callback holds the module's `log`.
    return [copy.deepcopy(each, dict(shared)) for each in _shaping_the_plan(real) if each not in from_module]


def _own_strategy(real: Trainer) -> Any:
    strategy: Any = copy.copy(real.strategy)
    strategy.precision_plugin = copy.deepcopy(real.precision_plugin)  # A gradient scaler has state.
    if hasattr(strategy, "parallel_devices"):  # A Trainer refuses a strategy with both these and an accelerator.
        strategy.parallel_devices = None
    if real.state.status == "running":  # A second call would make new process groups, which are never freed.
        silence(strategy, "setup_environment")
    return strategy


def _read_copies(stand_in: Trainer, *, spreads_validation: bool) -> None:
    """Make a Trainer read a copy of each loader, so that the user's keeps its position and its random state."""
    process = stand_in.strategy.process_dataloader

    def process_a_copy(loader: Any) -> Any:
        loader = data_copy.of_data(loader, is_read=True)
        if stand_in.validating and spreads_validation:
            data_copy.spread(loader)
        return process(loader)

    Patch(stand_in.strategy, process_dataloader=process_a_copy)


def _silent_logger(package: Any, folder: str) -> Any:
    """Return a logger that logs nothing, and whose folders are all the given one."""
    folders = dict.fromkeys(("root_dir", "log_dir", "save_dir"), folder)
    return type("TrialLogger", (package.loggers.logger.DummyLogger,), folders)()
