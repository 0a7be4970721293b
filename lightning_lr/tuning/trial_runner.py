"""Runs each trial on its own copy of the user's Trainer, model and data."""

import contextlib
import copy
import gc
import tempfile
import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader

from lightning_lr.trainer.adapters import internals, other_callbacks, ranks
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.state import data_copy, model_copy, rehearsal, trials
from lightning_lr.tuning.original import Original

_AT_THE_END = ("on_train_end", "on_fit_end", "teardown")  # A module may save its final weights in these.
_ALREADY_RUN = ("prepare_data", "setup", "configure_model")  # By the fit that is running.


def check_strategy(trainer: Trainer, feature: str) -> None:
    other_callbacks.refuse_hidden_state(trainer, feature)
    if not any(is_a(trainer.strategy, cls) for cls in (SingleDeviceStrategy, DDPStrategy, ModelParallelStrategy)):
        raise ValueError(
            f"{feature} does not work under this {type(trainer.strategy).__name__}. Search on one device, with "
            'strategy="ddp" or with ModelParallelStrategy, and pass the result as peak=.'
        )
    if other_callbacks.find(trainer, LearningRateFinder) is not None:
        raise ValueError(f"LearningRateFinder would replace the peak that {feature} chooses: keep one of them.")


class TrialRunner:
    """Runs fits on copies, before the real fit or at its start. Close it afterwards."""

    def __init__(self, trainer: Trainer, model: LightningModule, train: Any, val: Any, datamodule: Any) -> None:
        self.trainer, self.original, self._loaders = trainer, internals.uncompiled(model), (train, val)
        self._is_within_fit = self._data_is_set_up = trainer.state.status == "running"
        self._stubbed: tuple[str, ...] = _AT_THE_END + _ALREADY_RUN * self._is_within_fit
        self._datamodule, self.unchanged = data_copy.of_data(datamodule), Original(self.original)
        is_overridden = rehearsal.package_of(trainer).utilities.model_helpers.is_overridden
        self._doubts_fit_start = self._is_within_fit and is_overridden("on_fit_start", self.original)
        self._has_frozen = not gc.get_freeze_count()
        if self._has_frozen:  # Collecting after each trial then looks only at what the trial has made.
            gc.freeze()

    def fit(self, driver: Callback, peak: float | None = None, val_batches: int | None = None) -> None:
        """Fit copies until `driver` stops the run. `val_batches` limits each validation loader."""
        gc.collect()  # A Trainer and its model refer to each other, so only this frees the last trial's.
        uses_cuda = self.trainer.strategy.root_device.type == "cuda"
        with (
            rehearsal.unnoticed(uses_cuda=uses_cuda),
            warnings.catch_warnings(),
            tempfile.TemporaryDirectory() as folder,
        ):
            warnings.simplefilter("ignore")  # The real fit gives them.
            trainer, model = self._stand_in(driver, folder, val_batches), model_copy.of_model(self.original)
            coordinator = Coordinator.of(trainer)
            coordinator.found_peak, coordinator.is_search_settled = peak, True
            vars(model).update(dict.fromkeys(self._stubbed, _do_nothing))
            if self._doubts_fit_start:
                self._try_fit_start(model)
            datamodule = data_copy.of_data(self._datamodule)
            for source in (model, datamodule) if datamodule is not None else (model,):
                rehearsal.spare_loaders(source, "train_dataloader", "val_dataloader")
            if datamodule is not None:
                self._set_up_once(datamodule)
            loaders = [data_copy.of_data(each) if is_a(each, CombinedLoader) else each for each in self._loaders]
            with trials.marked(trainer):
                trainer.fit(model, *loaders, datamodule=datamodule)

    def _try_fit_start(self, model: Any) -> None:
        """Find out if the module's `on_fit_start` can be repeated. If it cannot, later copies go without it.

        The running fit has called it. A second call gives a trial its own folders and optimizers, but it may also
        scale the weights or add a hook again.
        """
        hook, self._doubts_fit_start = model.on_fit_start, False

        def on_fit_start() -> None:
            before, is_repeatable = Original(model), False
            with contextlib.suppress(Exception):  # It worked the first time, so only the repeat is at fault.
                hook()
                is_repeatable = not before.has_changed()
            if ranks.sums(self.trainer, [not is_repeatable])[0]:
                self._stubbed += ("on_fit_start",)

        model.on_fit_start = on_fit_start

    def _set_up_once(self, datamodule: Any) -> None:
        """Set the datamodule up in the first trial only. Later trials get copies of what that one loaded."""
        setup = datamodule.setup

        def set_up_and_keep(stage: str) -> None:
            setup(stage=stage)
            hooks = ("setup", "teardown", "train_dataloader", "val_dataloader", "trainer")
            own = {name: value for name, value in vars(datamodule).items() if name not in hooks}
            vars(self._datamodule).update(data_copy.of_data(own))
            self._data_is_set_up = True

        datamodule.teardown = _do_nothing
        datamodule.setup = _do_nothing if self._data_is_set_up else set_up_and_keep
        if self._data_is_set_up:
            datamodule.prepare_data = _do_nothing

    def close(self) -> None:
        gc.collect()
        if self._has_frozen:
            gc.unfreeze()
        if self._data_is_set_up and not self._is_within_fit:
            self._datamodule.teardown("fit")

    def _stand_in(self, driver: Callback, folder: str, val_batches: int | None) -> Any:
        real, package = self.trainer, rehearsal.package_of(self.trainer)
        strategy: Any = copy.copy(real.strategy)
        strategy.precision_plugin = copy.deepcopy(real.precision_plugin)  # A gradient scaler has state.
        if hasattr(strategy, "parallel_devices"):  # A Trainer refuses a strategy with both these and an accelerator.
            strategy.parallel_devices = None
        if self._is_within_fit:  # A second call would make new process groups, which are never freed.
            strategy.setup_environment = _do_nothing
        process = strategy.process_dataloader

        def process_own_copy(loader: Any) -> Any:
            loader = data_copy.of_data(loader, is_read=True)
            if stand_in.validating and val_batches and real.limit_val_batches == 1.0:
                data_copy.spread(loader)
            return process(loader)

        strategy.process_dataloader = process_own_copy
        options = rehearsal.options_like(real, driver)
        options["callbacks"] = [each for each in options["callbacks"] if not is_a(each, StochasticWeightAveraging)]
        options["enable_checkpointing"] = real.checkpoint_callback is not None  # The driver makes it save nothing.
        stand_in = package.Trainer(
            **options,
            **internals.constructor_options(real),
            strategy=strategy,
            devices=real.num_devices if real.strategy.root_device.type == "cpu" else real.device_ids,
            num_nodes=real.num_nodes,
            gradient_clip_val=real.gradient_clip_val,
            gradient_clip_algorithm=real.gradient_clip_algorithm,
            limit_val_batches=real.limit_val_batches if val_batches is None else val_batches,
            logger=[_silent_logger(package, folder) for _ in real.loggers] or False,  # Modules call self.logger.
            default_root_dir=folder,
        )
        internals.use_running_processes(stand_in)
        return stand_in


def _silent_logger(package: Any, folder: str) -> Any:
    """Return a logger that logs nothing, and whose folders are all the given one."""
    folders = dict.fromkeys(("root_dir", "log_dir", "save_dir"), folder)
    return type("TrialLogger", (package.loggers.logger.DummyLogger,), folders)()


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
