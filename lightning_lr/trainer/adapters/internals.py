"""Reads and sets the private attributes of Lightning and torch. `probe.py` lists those of Lightning."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment  # type: ignore[attr-defined]
from lightning_utilities.core.apply_func import apply_to_collection
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_lr.trainer.adapters.patch import Patch


def lightning_class_names(part: object) -> set[str]:
    """Return the names of Lightning's classes among an object's own and their bases."""
    return {cls.__name__ for cls in type(part).__mro__ if is_lightnings(cls)}


def is_lightnings(class_or_function: Any) -> bool:
    return (class_or_function.__module__ or "").startswith(("lightning.", "pytorch_lightning."))


def is_logging_a_batch(trainer: Trainer) -> bool:
    return trainer._logger_connector._first_loop_iter is not None


def logged_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs now, unless the module logs a `step` of its own."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logged_by_training(trainer: Trainer) -> dict[str, bool]:
    """Return the keys that training sends to the loggers, and of each whether it does so by epoch."""
    results = trainer.fit_loop.epoch_loop._results.values()
    return {each.meta.name: each.meta.on_epoch for each in results if each.meta.logger is not False}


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


@contextlib.contextmanager
def standing_at(trainer: Trainer, step: int, epoch: int) -> Iterator[None]:
    """Let `global_step` and `current_epoch` have other values for a while."""
    epochs = trainer.fit_loop.epoch_progress.current
    counted = epochs.state_dict()
    real_step = trainer.global_step
    epochs.load_state_dict({"processed": epoch, "completed": epoch})
    set_global_step(trainer, step)
    try:
        yield
    finally:
        set_global_step(trainer, real_step)
        epochs.load_state_dict(counted)


@contextlib.contextmanager
def without_gradient_sync(trainer: Trainer) -> Iterator[None]:
    """Let each rank run batches by itself, past the wrapper of DDP. A static graph would count them, so it stays."""
    wrapper = trainer.model
    if not isinstance(wrapper, DistributedDataParallel) or wrapper.static_graph:
        yield
        return
    trainer.strategy.model = trainer.lightning_module
    try:
        yield
    finally:
        trainer.strategy.model = wrapper
        if wrapper.find_unused_parameters:  # It has noted the parameters that were used, for its next step.
            wrapper.reducer._reset_state()


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """Say whether this is a fused optimizer, whose gradients keep the scaler's factor until its step."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def gradient_scaler(trainer: Trainer) -> Any:
    """Return the gradient scaler of 16-bit training, or None if there is none or it is disabled."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def state_of_average(callback: Callback) -> list[str] | None:
    """Return the attributes in which one of Lightning's callbacks keeps a weight average, or None for any other."""
    names = lightning_class_names(callback)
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
    name = key.partition("/dataloader_idx_")[0]
    results = trainer.fit_loop.epoch_loop.val_loop._results.values()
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


def training_fetcher(trainer: Trainer) -> Any:
    return trainer.fit_loop._data_fetcher


def skip_epochs(trainer: Trainer, count: int) -> None:
    progress = trainer.fit_loop.epoch_progress
    for tracker in (progress.total, progress.current):
        tracker.load_state_dict({name: value + count for name, value in tracker.state_dict().items()})


def is_closing_epoch(trainer: Trainer) -> bool:
    """Say whether the `on_train_epoch_end` hooks are running."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return bool(epochs.started == epochs.processed > epochs.completed)


def logged_for_the_epoch(trainer: Trainer) -> set[str]:
    """Return the keys that training has logged with `on_epoch=True`. They have no value before the epoch ends."""
    results = trainer.fit_loop.epoch_loop._results.values()
    return {each.meta.name + suffix for each in results if each.meta.on_epoch for suffix in ("", "_epoch")}


def running_means(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Return the sums behind what training has logged. Lightning replaces them at each step, and never changes one."""
    results = trainer.fit_loop.epoch_loop._results
    names = "value", "cumulated_batch_size", "has_reset"
    return {key: {name: vars(each)[name] for name in names if name in vars(each)} for key, each in results.items()}


def set_running_means(trainer: Trainer, means: dict[str, dict[str, Any]]) -> None:
    """Put them back, and withdraw the values that were logged for the present step."""
    for key, each in trainer.fit_loop.epoch_loop._results.items():
        each._forward_cache = None
        if each.is_tensor and key not in means:
            each.reset()
        elif each.is_tensor:
            vars(each).update(means[key])


def means_of_validation(trainer: Trainer) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Return the sum and the count so far of each plain mean that the validation logs, by its key."""
    means = [each for each in trainer.fit_loop.epoch_loop.val_loop._results.values() if each.is_tensor]
    loaders = {each.meta.dataloader_idx for each in means}
    return {
        each.meta.name + "_epoch" * each.meta.forked: (each.value, each.cumulated_batch_size)
        for each in means
        if each.meta.on_epoch and each.meta.is_mean_reduction and len(loaders) == 1
    }


def count_of_collective_calls() -> int | None:
    """Return how many this rank has made in the default group, if its backend counts them."""
    with contextlib.suppress(RuntimeError, AttributeError):
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return None


def logged_metric(trainer: Trainer, key: str) -> object:
    """Return the object that was given to `self.log` for a key of `callback_metrics`."""
    loop = trainer.fit_loop.epoch_loop
    name = key.partition("/dataloader_idx_")[0]
    results = [*loop.val_loop._results.values(), *loop._results.values()]
    return next((each.value for each in results if name in (each.meta.name, f"{each.meta.name}_epoch")), None)


def change_logged_hyperparameters(source: Any, change: Callable[[str], str]) -> None:
    """Change each text that the loggers will get from a module or a datamodule. Its `hparams` stay as they are."""
    if hasattr(source, "_hparams_initial"):
        source._hparams_initial = apply_to_collection(source._hparams_initial, str, change)


def stops_at_epoch_ends(early_stopping: Any) -> bool:
    return bool(early_stopping._check_on_train_epoch_end)


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint that is being resumed. It is empty if Lightning has not loaded it yet."""
    return trainer._checkpoint_connector._loaded_checkpoint


def validation_is_scheduled(trainer: Trainer) -> bool:
    """Say whether a validation follows the batch that was just trained, in a run that nobody stops."""
    if batches_in_epoch(trainer) > trainer.fit_loop.epoch_loop.batch_progress.current.processed:  # type: ignore[attr-defined]
        return False  # The next batch has begun.
    fetcher = trainer.fit_loop._data_fetcher
    stopping = trainer.should_stop
    trainer.should_stop = False
    try:
        return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)
    finally:
        trainer.should_stop = stopping


def run_validation(trainer: Trainer, callbacks: list[Callback], epoch: int) -> None:
    """Run one whole validation as of that epoch. It has its own loop, so that no saved progress changes."""
    epoch_loop = trainer.fit_loop.epoch_loop
    epochs = trainer.fit_loop.epoch_progress.current
    real = epoch_loop.val_loop
    spare = type(real)(trainer, real._trainer_fn, real._stage, verbose=False, inference_mode=False)
    spare._data_source = real._data_source
    counted = epochs.state_dict()
    epochs.load_state_dict({"processed": epoch, "completed": epoch})
    trainer.validating = True
    try:
        with Patch(epoch_loop, val_loop=spare), Patch(trainer, callbacks=callbacks):
            spare.run()
    finally:
        spare._results.clear()  # Or its teardown would move the module's metric objects to the CPU.
        spare.teardown()
        epochs.load_state_dict(counted)
        trainer.training = True


def epochs_before_swa_added_one(swa: Any) -> int:
    """Return the user's `max_epochs`. SWA adds one epoch, in which it only updates the batch norms."""
    return int(swa._max_epochs)


def has_taken_over(swa: Any, trainer: Trainer) -> bool:
    """Say whether SWA has put its own scheduler in place. The module may have returned an `SWALR` too."""
    return any(config.scheduler is swa._swa_scheduler for config in trainer.lr_scheduler_configs)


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


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    """Return the hooks of `register_hook` and those of `register_post_accumulate_grad_hook`: two dicts, or None."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def disconnect(strategy: Any) -> None:
    """Take from a shallow copy of a strategy all that belongs to a fit, or that a new Trainer must give it."""
    names = "_accelerator", "_checkpoint_io", "_launcher", "_lightning_module", "_lightning_optimizers", "_model"
    for name in vars(strategy).keys() & {*names, "_model_averager", "_parallel_devices"}:
        vars(strategy)[name] = None
    strategy.optimizers = []
    strategy.lr_scheduler_configs = []


def hand_over_device_mesh(strategy: Any) -> None:
    if hasattr(strategy, "_device_mesh"):
        strategy.lightning_module._device_mesh = strategy._device_mesh


def leave_signals_alone(trainer: Trainer) -> None:
    Patch(trainer._signal_connector, register_signal_handlers=lambda: None)


def set_up_validation_like(stand_in: Trainer, real: Trainer) -> None:
    """Ask for the validation loaders now, if the real Trainer's sanity check has already done so."""
    if real.val_dataloaders is not None:
        stand_in.validating = True
        stand_in.fit_loop.epoch_loop.val_loop.setup_data()
        stand_in.training = True


def forget_workers(loader: Any) -> None:
    """Make a loader start new workers, and leave its persistent ones alone."""
    if isinstance(loader, DataLoader):
        loader._iterator = None


def source_of_compiled(function: Any) -> Any:
    """Return the function that `torch.compile` was given, or None if this is no compiled function."""
    return vars(function).get("_torchdynamo_orig_callable")


def forget_logged_metrics(model: Any) -> None:
    """Let a copied module look its torchmetrics up again. Lightning knows them by the ids of the original's."""
    model._metric_attributes = None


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
    Patch(trainer, _run_stage=trainer.fit_loop.run)


def use_running_processes(trainer: Trainer) -> None:
    """Keep a Trainer from starting processes, because it is made within one that is running."""
    trainer.strategy._launcher = None


def takes_load_hooks(optimizer: Optimizer) -> bool:
    """Say whether an optimizer takes hooks on `load_state_dict`. A wrapper, such as DeepSpeed's, may not."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def key_value_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def stores_keys_as_files(logger: object) -> bool:
    """Say whether a logger uses each key as a path, as MLflow's file store does."""
    uri = getattr(logger, "_tracking_uri", None)
    return isinstance(uri, str) and (uri.startswith("file:") or (":" not in uri and uri != "databricks"))


def request_train_loader(trainer: Trainer) -> Any:
    """Return the training loaders as the user gives them, without setting the loop up."""
    return trainer.fit_loop._data_source.dataloader()


def on_each_loader(trainer: Trainer, action: Callable[[Any], object]) -> None:
    """Show `action` what the user's code gives as loaders, before the loop wraps or replaces any."""
    for source in (trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source):

        def dataloader(request: Callable[[], Any] = source.dataloader) -> Any:
            loaders = request()
            action(loaders)
            return loaders

        Patch(source, dataloader=dataloader)
