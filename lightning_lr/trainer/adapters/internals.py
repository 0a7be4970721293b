"""Lightning's private attributes. Only this file and the workarounds touch them, and a test pins each use."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import lightning
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.utilities.seed import isolate_rng
from torch.optim import Optimizer

# By the name of the class that has them: a release that drops one is refused before the first step.
REQUIRED = {
    "Trainer": (
        "_accelerator_connector.is_distributed",
        "_accelerator_connector._layer_sync",
        "_accelerator_connector.use_distributed_sampler",
        "_checkpoint_connector._hpc_resume_path",
        "_checkpoint_connector._loaded_checkpoint",
        "_checkpoint_connector.dump_checkpoint",
        "_logger_connector._callback_metrics",
        "_logger_connector._progress_bar_metrics",
        "_logger_connector._first_loop_iter",
        "_logger_connector.log_metrics",
        "_run_stage",
        "fit_loop._data_fetcher",
        "fit_loop._data_source",
        "fit_loop.epoch_progress.total.processed",
        "fit_loop.epoch_loop._batches_that_stepped",
        "fit_loop.epoch_loop._results",
        "fit_loop.epoch_loop._should_accumulate",
        "fit_loop.epoch_loop._should_check_val_fx",
        "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed",
        "fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed",
        "fit_loop.epoch_loop.batch_progress.total.processed",
        "fit_loop.epoch_loop.val_loop._data_source",
        "fit_loop.epoch_loop.val_loop._results",
        "fit_loop.epoch_loop.val_loop._stage",
        "fit_loop.epoch_loop.val_loop._trainer_fn",
        "precision_plugin._clip_gradients",
        "strategy._launcher",
    ),
    "LightningModule": ("_current_fx_name", "_metric_attributes"),
    "DDPStrategy": ("_start_method",),
    "ModelParallelStrategy": ("_data_parallel_size",),
    "MLFlowLogger": ("_tracking_uri",),
    "EarlyStopping": ("_check_on_train_epoch_end",),
    "ModelCheckpoint": (
        "_enable_version_counter",
        "_every_n_train_steps",
        "_last_checkpoint_saved",
        "_last_global_step_saved",
        "_monitor_candidates",
        "_save_topk_checkpoint",
        "_save_last_checkpoint",
    ),
    "StochasticWeightAveraging": ("_average_model", "_max_epochs"),
    "WeightAveraging": ("_average_model",),
}

# The private attributes of other libraries, each with a module in which a test looks it up.
OF_OTHER_LIBRARIES = {
    **dict.fromkeys(["_foreach_add_", "_foreach_norm", "_foreach_zero_"], "torch"),
    **dict.fromkeys(["_optimizer_load_state_dict_pre_hooks", "_optimizer_step_post_hooks"], "torch.optim.optimizer"),
    **dict.fromkeys(["_local_shard", "_params", "_shapes"], "torch.distributed.fsdp._flat_param"),
    **dict.fromkeys(["_get_module_state", "_insert_module_state"], "torch.distributed._composable_state"),
    "_backward_hooks": "torch._tensor",
    "_buffers": "torch.nn.modules.module",
    "_flatten_dense_tensors": "torch._utils",
    "_fsdp_flattened": "torch.distributed.fsdp._common_utils",
    "_flat_param": "torch.distributed.fsdp.fully_sharded_data_parallel",
    "_handle": "torch.distributed.fsdp._common_utils",
    "_get_default_store": "torch.distributed.distributed_c10d",
    "_iterator": "torch.utils.data.dataloader",
    "_option_string_actions": "argparse",
    "_orig_mod": "torch._dynamo.eval_frame",
    "_parse_loop_limits": "lightning.pytorch.loops.utilities",
    "_reduce_lr": "torch.optim.lr_scheduler",
    "_step_supports_amp_scaling": "torch.amp.grad_scaler",
    "_torchdynamo_orig_callable": "torch._dynamo.eval_frame",
    "_utils": "torch",
    "_version": "torch.autograd.grad_mode",
}


def _classes_of_lightning(part: object) -> list[type]:
    return [cls for cls in type(part).__mro__ if cls.__module__.startswith(("lightning.", "pytorch_lightning."))]


def probe(*parts: object) -> None:
    for part in parts:
        lightnings = _classes_of_lightning(part)
        for name, path in ((cls.__name__, path) for cls in lightnings for path in REQUIRED.get(cls.__name__, ())):
            try:
                *owners, last = path.split(".")
                inspect.getattr_static(functools.reduce(getattr, owners, part), last)  # A property is not run.
            except AttributeError:
                raise RuntimeError(
                    f"lightning_lr needs {name}.{path}, which Lightning {lightning.__version__} does not have. "
                    "Upgrade lightning_lr, or install a Lightning from 2.4 to 2.6."
                ) from None


def listen_to_logging(
    trainer: Trainer,
    before_read: Callable[[], None],
    around_logging: Callable[[dict[str, Any]], AbstractContextManager[None]],
) -> None:
    """Call back before `callback_metrics` is read, and around each logging. Lightning has no hook for either."""
    stop_listening(trainer)
    base: Any = type(trainer._logger_connector)

    class Listening(base):  # type: ignore[misc]
        listens_for = base

        @property
        def callback_metrics(self) -> Any:
            before_read()
            return super().callback_metrics

        def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
            with around_logging(metrics):
                super().log_metrics(metrics, step)

        def __reduce__(self) -> tuple[Any, ...]:
            return base, (trainer,), vars(self)

    trainer._logger_connector.__class__ = Listening


def is_logging_a_batch(trainer: Trainer) -> bool:
    return trainer._logger_connector._first_loop_iter is not None


def logged_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs now, unless the module logs a `step` of its own."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logged_by_training(trainer: Trainer) -> dict[str, bool]:
    """Return the keys that training sends to the loggers, and of each whether it does so by epoch."""
    results = trainer.fit_loop.epoch_loop._results.values()
    return {each.meta.name: each.meta.on_epoch for each in results if each.meta.logger is not False}


def stop_listening(trainer: Trainer) -> None:
    connector = trainer._logger_connector
    connector.__class__ = getattr(connector, "listens_for", type(connector))


class SkipUpdate(Exception):
    """Leaves the optimizer's step before it has changed anything. `StepListener.before_clipping` may raise it."""


class StepListener(Protocol):
    """Takes the moments of a step for which Lightning has no hook."""

    def before_training_step(self) -> None: ...
    def before_clipping(self, optimizer: Optimizer) -> bool: ...
    def before_checkpoint(self) -> None: ...


def listen_to_steps(trainer: Trainer, listener: StepListener) -> None:
    """Call a listener after all hooks that come before `training_step` or an update, and before each checkpoint."""
    stop_listening_to_steps(trainer)
    plugin: Any = type(trainer.precision_plugin)
    connector: Any = type(trainer._checkpoint_connector)

    class Plugin(plugin):  # type: ignore[misc]
        listens_for = plugin

        def train_step_context(self) -> Any:
            listener.before_training_step()
            return super().train_step_context()

        def _clip_gradients(self, model: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            if listener.before_clipping(optimizer):
                super()._clip_gradients(model, optimizer, *args, **kwargs)

        def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().optimizer_step(*args, **kwargs)
            except SkipUpdate:
                if (scaler := gradient_scaler(trainer)) is not None:  # It must forget that it has unscaled.
                    scaler.update(float(scaler.scale(torch.ones((), device=trainer.strategy.root_device))))
                return None

        def __reduce__(self) -> tuple[Any, ...]:
            return object.__new__, (plugin,), vars(self)

    class Connector(connector):  # type: ignore[misc]
        listens_for = connector

        def dump_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
            listener.before_checkpoint()
            return super().dump_checkpoint(*args, **kwargs)

        def __reduce__(self) -> tuple[Any, ...]:
            return object.__new__, (connector,), vars(self)

    Plugin.__qualname__ = plugin.__qualname__  # The key of its state in a checkpoint.
    trainer.precision_plugin.__class__, trainer._checkpoint_connector.__class__ = Plugin, Connector


def stop_listening_to_steps(trainer: Trainer) -> None:
    parts: list[Any] = [trainer.precision_plugin, trainer._checkpoint_connector]
    for part in parts:
        part.__class__ = getattr(part, "listens_for", type(part))


def free_gathered_weights(trainer: Trainer) -> None:
    """Make FSDP gather the weights anew. After a validation it keeps a whole copy, which it would use again."""
    for module in trainer.model.modules() if trainer.model is not None else ():
        if hasattr(module, "_flat_param") and (handle := vars(module).get("_handle")) is not None:
            if hasattr(handle.flat_param, "_local_shard"):  # It has run at least once.
                handle.reshard(handle.uses_sharded_strategy)


def set_global_step(trainer: Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    else:
        loop.manual_optimization.optim_step_progress.total.completed = step


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """Say whether this is a fused optimizer, whose gradients keep the scaler's factor until its step."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def gradient_scaler(trainer: Trainer) -> Any:
    """Return the gradient scaler of 16-bit training, or None if there is none or it is disabled."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def state_of_average(callback: Callback) -> list[str] | None:
    """Return the attributes in which one of Lightning's callbacks keeps a weight average, or None for any other."""
    names = {cls.__name__ for cls in _classes_of_lightning(callback)}
    if "StochasticWeightAveraging" in names:
        return ["_average_model", "n_averaged"]
    return ["_average_model"] if "WeightAveraging" in names else None


def empty_average(callback: Any) -> Any:
    """Return the average model of one of Lightning's callbacks, if it has not averaged any weights yet."""
    if state_of_average(callback) is None or (average := callback._average_model) is None:
        return None
    if hasattr(callback, "n_averaged"):
        return None if callback.n_averaged else average
    return None if average.n_averaged else average.module


def logged_by_validation(trainer: Trainer, key: str) -> bool:
    name, results = key.partition("/dataloader_idx_")[0], trainer.fit_loop.epoch_loop.val_loop._results.values()
    return any(name in (each.meta.name, f"{each.meta.name}_epoch") for each in results)


def may_be_updating(trainer: Trainer) -> bool:
    """Say whether the optimizer's step may be running, because none of the user's other hooks is."""
    return trainer.lightning_module._current_fx_name in (None, "optimizer_step")


def metric_stores(trainer: Trainer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts behind `callback_metrics` and the progress bar, without computing any metric again."""
    connector = trainer._logger_connector
    return connector._callback_metrics, connector._progress_bar_metrics


def batches_processed(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined, no-any-return]


def batches_in_epoch(trainer: Trainer) -> int:
    """Count this epoch's batches, including the running one. With `dataloader_iter`, a hook's `batch_idx` lags."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def is_closing_epoch(trainer: Trainer) -> bool:
    """Say whether the `on_train_epoch_end` hooks are running."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return bool(epochs.started == epochs.processed > epochs.completed)


def logged_for_the_epoch(trainer: Trainer) -> set[str]:
    """Return the keys that training has logged with `on_epoch=True`. They have no value before the epoch ends."""
    results = trainer.fit_loop.epoch_loop._results.values()
    return {each.meta.name + suffix for each in results if each.meta.on_epoch for suffix in ("", "_epoch")}


def logged_metric(trainer: Trainer, key: str) -> object:
    """Return the object that was given to `self.log` for a key of `callback_metrics`."""
    loop, name = trainer.fit_loop.epoch_loop, key.partition("/dataloader_idx_")[0]
    results = [*loop.val_loop._results.values(), *loop._results.values()]
    return next((each.value for each in results if name in (each.meta.name, f"{each.meta.name}_epoch")), None)


def stops_at_epoch_ends(early_stopping: Any) -> bool:
    return bool(early_stopping._check_on_train_epoch_end)


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint that is being resumed. It is empty if Lightning has not loaded it yet."""
    return trainer._checkpoint_connector._loaded_checkpoint


def validation_is_scheduled(trainer: Trainer) -> bool:
    """Say whether a validation follows the batch that was just trained, in a run that nobody stops."""
    if batches_in_epoch(trainer) > trainer.fit_loop.epoch_loop.batch_progress.current.processed:  # type: ignore[attr-defined]
        return False  # The next batch has begun.
    fetcher, stopping = trainer.fit_loop._data_fetcher, trainer.should_stop
    trainer.should_stop = False
    try:
        return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)
    finally:
        trainer.should_stop = stopping


def run_validation(trainer: Trainer, callbacks: list[Callback], epoch: int) -> None:
    """Run one whole validation as of that epoch. It has its own loop, so that no saved progress changes."""
    epoch_loop, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress.current
    real = epoch_loop.val_loop
    spare = type(real)(trainer, real._trainer_fn, real._stage, verbose=False, inference_mode=False)
    spare._data_source = real._data_source
    all_callbacks, counted = trainer.callbacks, epochs.state_dict()  # type: ignore[attr-defined]
    epoch_loop.val_loop, trainer.callbacks, trainer.validating = spare, callbacks, True  # type: ignore[attr-defined]
    epochs.load_state_dict({"processed": epoch, "completed": epoch})
    try:
        with isolate_rng():
            spare.run()
    finally:
        spare.teardown()
        epochs.load_state_dict(counted)
        epoch_loop.val_loop, trainer.callbacks, trainer.training = real, all_callbacks, True  # type: ignore[attr-defined]


def epochs_before_swa_added_one(swa: Any) -> int:
    """Return the user's `max_epochs`. SWA adds one epoch, in which it only updates the batch norms."""
    return int(swa._max_epochs)


def last_saved_step(model_checkpoint: Any) -> int:
    return int(model_checkpoint._last_global_step_saved)


def count_versions(model_checkpoint: Any) -> None:
    """Make it add a version to a name that is taken."""
    vars(model_checkpoint)["_enable_version_counter"] = True


def forget_saved_files(model_checkpoint: Any) -> None:
    """Make it forget the files that it has saved or has been told of, so that it removes none of them."""
    vars(model_checkpoint).update(
        best_k_models={},
        best_model_path="",
        best_model_score=None,
        kth_best_model_path="",
        last_model_path="",
        _last_checkpoint_saved="",
    )


def free_path(model_checkpoint: Any, trainer: Trainer, name: str) -> str:
    """Return a path in its folder, with a version where it would add one. This is a collective call."""
    path: str = model_checkpoint.format_checkpoint_name({}, name)
    version = model_checkpoint.STARTING_VERSION
    while model_checkpoint._enable_version_counter and model_checkpoint.file_exists(path, trainer):
        path = model_checkpoint.format_checkpoint_name({}, name, ver=version)
        version += 1
    return path


def save_as_final(model_checkpoint: Any, trainer: Trainer, path: str | None, *, ranks_it: bool) -> None:
    """Let it save this step as its last, and as its best if it is. `path` is a checkpoint of this step, if any."""
    candidates = model_checkpoint._monitor_candidates(trainer)
    if path is not None:
        vars(model_checkpoint)["_last_checkpoint_saved"] = path  # What `save_last="link"` points at.
    if ranks_it and (model_checkpoint.monitor in candidates or (model_checkpoint.monitor is None and path is None)):
        model_checkpoint._save_topk_checkpoint(trainer, candidates)
    model_checkpoint._save_last_checkpoint(trainer, candidates)


def data_parallel_size(trainer: Trainer) -> int:
    """Return the number of processes among which the data is split. It works before they are launched."""
    size = getattr(trainer.strategy, "_data_parallel_size", trainer.num_devices * trainer.num_nodes)
    return trainer.num_nodes if size == "auto" else int(size)


def uses_distributed_sampler(trainer: Trainer) -> bool:
    connector = trainer._accelerator_connector
    return connector.use_distributed_sampler and connector.is_distributed


def constructor_options(trainer: Trainer) -> dict[str, Any]:
    """Return those arguments of a Trainer for which it has no public attribute."""
    connector = trainer._accelerator_connector
    return {
        "use_distributed_sampler": connector.use_distributed_sampler,
        "plugins": connector._layer_sync and [connector._layer_sync],
        "reload_dataloaders_every_n_epochs": getattr(trainer, "reload_dataloaders_every_n_epochs", 0),
    }


def forks_or_spawns(strategy: object) -> bool:
    return getattr(strategy, "_start_method", "popen") != "popen"


def uncompiled(model: Any) -> Any:
    """Return the module inside a compiled model. A copy of the compiled model would be compiled again."""
    return getattr(model, "_orig_mod", model)


def forget_workers(loader: Any) -> None:
    """Keep the copy of a loader from reading from the persistent workers of the original."""
    vars(loader)["_iterator"] = None


def source_of_compiled(function: Any) -> Any:
    """Return the function that `torch.compile` was given, or None if this is no compiled function."""
    return vars(function).get("_torchdynamo_orig_callable")


def forget_logged_metrics(model: Any) -> None:
    """Let a copied module look its torchmetrics up again. Lightning knows them by the ids of the original's."""
    vars(model)["_metric_attributes"] = None


def given_loaders(trainer: Trainer) -> tuple[Any, Any, Any]:
    """Return the training loaders, the validation loaders and the datamodule that the running fit was given."""
    sources = trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source
    train, val = (None if source.is_module() else source.instance for source in sources)
    return train, val, trainer.datamodule  # type: ignore[attr-defined]


def checkpoint_to_resume(trainer: Trainer) -> Any:
    """Return the checkpoint that the next fit will resume by itself: one that was set, or that of a SLURM requeue."""
    return trainer.ckpt_path or (trainer._checkpoint_connector._hpc_resume_path if SLURMEnvironment.detect() else None)


def leave_out_sanity_check(trainer: Trainer) -> None:
    """Let a fit go straight to its loop. Even with no sanity batches, Lightning starts CUDA for its random state."""
    vars(trainer)["_run_stage"] = trainer.fit_loop.run


def use_running_processes(trainer: Trainer) -> None:
    """Keep a Trainer from starting processes, because it is made within one that is running."""
    vars(trainer.strategy)["_launcher"] = None


def takes_load_hooks(optimizer: Optimizer) -> bool:
    """Say whether an optimizer takes hooks on `load_state_dict`. A wrapper, such as DeepSpeed's, may not."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def key_value_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def stores_keys_as_files(logger: object) -> bool:
    """Say whether a logger uses each key as a path, as MLflow's file store does."""
    uri = getattr(logger, "_tracking_uri", None)
    return isinstance(uri, str) and (uri.startswith("file:") or (":" not in uri and uri != "databricks"))
