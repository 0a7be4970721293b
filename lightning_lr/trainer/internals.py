"""The only file that touches Lightning's private attributes. A test pins each function."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng


def logging_step(trainer: Trainer) -> int | None:
    """The step under which Lightning logs this batch's loss, or None if it does not log it."""
    loop, every = trainer.fit_loop.epoch_loop, trainer.log_every_n_steps  # type: ignore[attr-defined]
    step = loop._batches_that_stepped
    due = every and ((step + 1) % every == 0 or trainer.should_stop)
    return step if (due or trainer.fast_dev_run) and not loop._should_accumulate() else None  # type: ignore[attr-defined]


def metric_stores(trainer: Trainer) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts behind `callback_metrics` and the progress bar. The properties recompute every metric."""
    connector = trainer._logger_connector
    return connector._callback_metrics, connector._progress_bar_metrics


def batches_processed(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined, no-any-return]


def is_first_batch(trainer: Trainer) -> bool:
    """Of its epoch. The `batch_idx` given to hooks lags where `training_step` takes a `dataloader_iter`."""
    return trainer.fit_loop.epoch_loop.batch_idx == 0


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """The checkpoint being resumed, while `configure_optimizers` runs. Empty if it is not loaded yet."""
    return trainer._checkpoint_connector._loaded_checkpoint


def validation_is_scheduled(trainer: Trainer) -> bool:
    """Whether the batch just trained is followed by a validation in a run that nobody stops."""
    fetcher, stopping = trainer.fit_loop._data_fetcher, trainer.should_stop
    trainer.should_stop = False
    try:
        return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)
    finally:
        trainer.should_stop = stopping


def run_validation(trainer: Trainer, callbacks: list[Callback], epoch: int) -> None:
    """One whole validation as of that epoch, on a loop of its own so that no saved progress is disturbed."""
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


def count_saved_batch(trainer: Trainer) -> None:
    """Call before the first batch. Lightning 2.4 would train a step checkpoint's last batch a second time,
    which moves every later epoch and validation by a step."""
    loop = trainer.fit_loop.epoch_loop
    total: Any = loop.batch_progress.total
    if hasattr(loop, "restarted_on_train_batch_end") or total.processed != total.completed + 1:
        return
    loop.batch_progress.increment_completed()
    loop._batches_that_stepped += not loop._should_accumulate()
    if loop.batch_progress.is_last_batch:
        epochs = trainer.fit_loop.epoch_progress
        epochs.increment_processed()
        epochs.increment_completed()
        epochs.reset_on_restart()
        loop.restarting = False


def mend_epoch_counters(trainer: Trainer) -> bool:
    """Call within an epoch. After a resume from its last batch, Lightning enters the next epoch without
    counting it as started; a later resume would then train too many steps or too few. Says whether it did."""
    progress = trainer.fit_loop.epoch_progress
    trackers: list[Any] = [progress.total, progress.current]
    uncounted = [tracker for tracker in trackers if tracker.started == tracker.ready == tracker.processed]
    for tracker in uncounted:
        tracker.started = tracker.ready = tracker.processed + 1
    return bool(uncounted)


def epochs_before_swa_added_one(swa: Any) -> int:
    """SWA raises `max_epochs` for a pass that only updates batch norms."""
    return int(swa._max_epochs)


def last_saved_step(model_checkpoint: Any) -> int:
    return int(model_checkpoint._last_global_step_saved)


def data_parallel_size(trainer: Trainer) -> int:
    """Among how many processes the data is split, known before they are launched."""
    size = getattr(trainer.strategy, "_data_parallel_size", trainer.num_devices * trainer.num_nodes)
    return trainer.num_nodes if size == "auto" else int(size)


def uses_distributed_sampler(trainer: Trainer) -> bool:
    connector = trainer._accelerator_connector
    return connector.use_distributed_sampler and connector.is_distributed
