"""Runs each trial on its own copy of the user's Trainer, model and data."""

import copy
import gc
import tempfile
import warnings
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy

from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.state import rehearsal
from lightning_lr.tuning import copies

_LARGE_MODEL = 2 * 10**7  # Parameters.


class TrialRunner:
    """Runs fits on copies. Creating it refuses what cannot work, and starts the other processes."""

    def __init__(
        self, trainer: Trainer, model: LightningModule, train: Any, val: Any, datamodule: LightningDataModule | None
    ) -> None:
        if is_a(train, LightningDataModule):
            train, datamodule = None, train
        self.trainer, self.model, self._loaders = trainer, internals.uncompiled(model), (train, val)
        self._datamodule, self._data_is_set_up = copies.of_data(datamodule), False
        self._check()
        if trainer.strategy.launcher is not None:  # By the real Trainer, which must be able to stop them later.
            trainer.strategy.launcher.launch(lambda: None, trainer=trainer)

    def _check(self) -> None:
        if not is_a(self.trainer, Trainer) or not is_a(self.model, LightningModule):
            raise TypeError("find_peak takes the Trainer, then the model: find_peak(trainer, model, train, val).")
        trainer, strategy = self.trainer, self.trainer.strategy
        other_callbacks.refuse_hidden_state(trainer, "find_peak")
        known = any(is_a(strategy, cls) for cls in (SingleDeviceStrategy, DDPStrategy, ModelParallelStrategy))
        if not known or internals.forks_or_spawns(strategy):
            raise ValueError(
                f"find_peak does not work under this {type(strategy).__name__}. Search on one device, with "
                'strategy="ddp" or with ModelParallelStrategy, and pass the result as peak=.'
            )
        if trainer.global_step or trainer.state.status == "running":
            raise ValueError("find_peak plans a whole run, and this Trainer has begun one: search with a new Trainer.")
        if other_callbacks.find(trainer, LearningRateFinder) is not None:
            raise ValueError("LearningRateFinder would replace the peak that find_peak chooses: keep one of them.")

    def fit(self, driver: Callback, peak: float | None = None, val_batches: int | None = None) -> None:
        """Fit copies until `driver` stops the run. `val_batches` limits each validation loader."""
        with rehearsal.unnoticed(), warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
            warnings.simplefilter("ignore")  # The real fit gives them.
            trainer, model = self._stand_in(driver, folder, val_batches), copies.of_model(self.model)
            Coordinator.of(trainer).found_peak = peak
            datamodule = copies.of_data(self._datamodule)
            for source in (model, datamodule) if datamodule is not None else (model,):
                rehearsal.spare_loaders(source, "train_dataloader", "val_dataloader")
            if datamodule is not None:
                self._set_up_once(datamodule)
            trainer.fit(model, *map(rehearsal.own_copy, self._loaders), datamodule=datamodule)
        is_large = sum(each.numel() for each in model.parameters()) > _LARGE_MODEL
        del trainer, model
        if is_large:  # A Trainer and its model refer to each other. For small ones this would cost more than a trial.
            gc.collect()

    def _set_up_once(self, datamodule: Any) -> None:
        """Set the datamodule up in the first trial only. Later trials get copies of what that one loaded."""
        setup = datamodule.setup

        def set_up_and_keep(stage: str) -> None:
            setup(stage=stage)
            hooks = ("setup", "teardown", "train_dataloader", "val_dataloader", "trainer")
            own = {name: value for name, value in vars(datamodule).items() if name not in hooks}
            vars(self._datamodule).update(copies.of_data(own))
            self._data_is_set_up = True

        datamodule.teardown = _do_nothing
        datamodule.setup = _do_nothing if self._data_is_set_up else set_up_and_keep
        if self._data_is_set_up:
            datamodule.prepare_data = _do_nothing

    def close(self) -> None:
        if self._data_is_set_up:
            self._datamodule.teardown("fit")

    def _stand_in(self, driver: Callback, folder: str, val_batches: int | None) -> Any:
        real, package = self.trainer, rehearsal.package_of(self.trainer)
        strategy: Any = copy.copy(real.strategy)
        strategy.precision_plugin = copy.deepcopy(real.precision_plugin)  # A gradient scaler has state.
        if hasattr(strategy, "parallel_devices"):  # A Trainer refuses a strategy with both these and an accelerator.
            strategy.parallel_devices = None
        process = strategy.process_dataloader

        def process_own_copy(loader: Any) -> Any:
            loader = copies.of_data(loader, is_read=True)
            if stand_in.validating and val_batches and real.limit_val_batches == 1.0:
                copies.spread(loader)
            return process(loader)

        strategy.process_dataloader = process_own_copy
        options = rehearsal.options_like(real, driver)
        options["callbacks"] = [each for each in options["callbacks"] if not is_a(each, StochasticWeightAveraging)]
        stand_in = package.Trainer(
            **options,
            **internals.constructor_options(real),
            strategy=strategy,
            devices=real.num_devices if real.strategy.root_device.type == "cpu" else real.device_ids,
            num_nodes=real.num_nodes,
            gradient_clip_val=real.gradient_clip_val,
            gradient_clip_algorithm=real.gradient_clip_algorithm,
            limit_val_batches=real.limit_val_batches if val_batches is None else val_batches,
            logger=package.loggers.logger.DummyLogger() if real.loggers else False,  # Modules call self.logger.
            default_root_dir=folder,
        )
        return stand_in


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
