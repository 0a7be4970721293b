"""Refuses a feature before the first step, if this Lightning lacks a private attribute that the feature needs."""

import functools
import inspect
from typing import Literal

import lightning
from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters import internals, other_callbacks

Feature = Literal[
    "a schedule",
    "with_schedule",
    "Plateau",
    "restore_best",
    "ending a run",
    "a cooldown branch",
    "DivergenceRecovery",
    "AutoLR",
    "preview",
    "the peak search",
]

_EPOCH_LOOP = "Trainer.fit_loop.epoch_loop"
_OWN_VALIDATION = tuple(
    f"{_EPOCH_LOOP}.val_loop.{name}" for name in ("_data_source", "_results", "_stage", "_trainer_fn")
)
_AVERAGES = ("StochasticWeightAveraging._average_model", "WeightAveraging._average_model")

# Each path begins with the name of a class of Lightning.
NEEDS: dict[Feature, tuple[str, ...]] = {
    "a schedule": (
        "Trainer._logger_connector._callback_metrics",
        "Trainer._logger_connector._progress_bar_metrics",
        "Trainer._logger_connector._first_loop_iter",
        "Trainer._logger_connector.log_metrics",
        "Trainer.fit_loop.epoch_progress.total.processed",
        f"{_EPOCH_LOOP}._batches_that_stepped",
        f"{_EPOCH_LOOP}._results",
        f"{_EPOCH_LOOP}._should_accumulate",
        f"{_EPOCH_LOOP}.batch_progress.total.processed",
        "LightningModule._current_fx_name",
        "MLFlowLogger._tracking_uri",
        "StochasticWeightAveraging._max_epochs",
        "StochasticWeightAveraging._swa_scheduler",
    ),
    "with_schedule": ("Trainer._checkpoint_connector._loaded_checkpoint",),
    "Plateau": (
        "Trainer.fit_loop._data_fetcher",
        f"{_EPOCH_LOOP}._should_check_val_fx",
        "EarlyStopping._check_on_train_epoch_end",
        *_OWN_VALIDATION,
    ),
    "restore_best": _AVERAGES,
    "ending a run": (
        "ModelCheckpoint._enable_version_counter",
        "ModelCheckpoint._every_n_train_steps",
        "ModelCheckpoint._last_checkpoint_saved",
        "ModelCheckpoint._last_global_step_saved",
        "ModelCheckpoint._monitor_candidates",
        "ModelCheckpoint._save_topk_checkpoint",
        "ModelCheckpoint._save_last_checkpoint",
        *_OWN_VALIDATION,
    ),
    "a cooldown branch": ("ModelCheckpoint._enable_version_counter", "ModelCheckpoint._last_checkpoint_saved"),
    "DivergenceRecovery": (
        "Trainer._checkpoint_connector.dump_checkpoint",
        "Trainer.precision_plugin._clip_gradients",
        f"{_EPOCH_LOOP}.automatic_optimization.optim_progress.optimizer.step.total.completed",
        f"{_EPOCH_LOOP}.manual_optimization.optim_step_progress.total.completed",
        *_AVERAGES,
    ),
    "AutoLR": ("Trainer._checkpoint_connector._loaded_checkpoint", "Trainer.fit_loop._data_source.dataloader"),
    "preview": (
        "Trainer._accelerator_connector.is_distributed",
        "Trainer._accelerator_connector.use_distributed_sampler",
        "Trainer._run_stage",
        "Trainer.fit_loop._data_source.dataloader",
        f"{_EPOCH_LOOP}.val_loop._data_source.dataloader",
        "ModelParallelStrategy._data_parallel_size",
    ),
    "the peak search": (
        "Trainer._accelerator_connector._layer_sync",
        "Trainer._accelerator_connector.use_distributed_sampler",
        "Trainer._checkpoint_connector._hpc_resume_path",
        "Trainer.fit_loop._data_fetcher",
        "Trainer.fit_loop._data_source",
        "Trainer._signal_connector",
        "Trainer.strategy._accelerator",
        "Trainer.strategy._checkpoint_io",
        "Trainer.strategy._launcher",
        "Trainer.strategy._lightning_module",
        "Trainer.strategy._lightning_optimizers",
        "Trainer.strategy._model",
        f"{_EPOCH_LOOP}.val_loop._data_source",
        f"{_EPOCH_LOOP}.val_loop._results",
        "DDPStrategy._model_averager",
        "DDPStrategy._parallel_devices",
        "DDPStrategy._start_method",
        "ModelParallelStrategy._device_mesh",
        "LightningModule._metric_attributes",
    ),
}


def require(feature: Feature, trainer: Trainer) -> None:
    """Look the feature's needs up in the Trainer and in all that it holds. Some callbacks are whole only in a fit."""
    callbacks = other_callbacks.callbacks_of(trainer)
    for part in (trainer, trainer.lightning_module, trainer.strategy, *trainer.loggers, *callbacks):
        classes = internals.lightning_class_names(part)
        for path in NEEDS[feature]:
            cls, *names = path.split(".")
            if cls in classes and not _has(part, names):
                raise RuntimeError(
                    f"For {feature}, lightning_lr needs {path}, which Lightning {lightning.__version__} does not "
                    "have. Upgrade lightning_lr, or install a Lightning from 2.4 to 2.6."
                )


def _has(part: object, names: list[str]) -> bool:
    try:
        owner = functools.reduce(getattr, names[:-1], part)
        inspect.getattr_static(owner, names[-1])  # A property is not run.
    except AttributeError:
        return False
    return True
