"""`Rehearsal`: fits copies of a model on the user's own data, and leaves the process as it found it."""

import contextlib
import gc
import logging
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_lr.trainer import trials
from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.adapters.patch import Patch, silence
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.rehearsal import callback_choice, sharded_copy, stand_ins
from lightning_lr.trainer.rehearsal.cast import Cast
from lightning_lr.trainer.rehearsal.own_strategy import Strategies
from lightning_lr.trainer.rehearsal.shared_data import SharedData
from lightning_lr.trainer.rehearsal.stand_ins import Driver
from lightning_lr.trainer.state.parts import Moment
from lightning_lr.trainer.state.random_state import RandomState


class NoStepError(ValueError):
    def __init__(self) -> None:
        super().__init__("This fit would train no step: check the Trainer's limits and the loader's length.")


class Rehearsal:
    """Takes the arguments of a fit, before that fit or at the start of its loop. Use it in a `with` block.

    Every trial begins from the state of that moment, even if the real run has gone on since.
    """

    def __init__(
        self, trainer: Trainer, model: LightningModule, train: Any, val: Any, datamodule: Any, *, on_host: bool = False
    ) -> None:
        if is_a(train, LightningDataModule):
            datamodule = train
            train = None
        self.trainer = trainer
        self.model = internals.uncompiled(model)
        self.is_within_fit = trainer.state.status == "running"
        device = torch.device("cpu") if on_host else trainer.strategy.root_device
        self.cast = Cast(trainer, self.model)
        self._random_state = RandomState(_device_with_a_generator(device))
        self._first_draws = Moment(self._random_state)
        self._train = train
        self._val = val
        self._data = SharedData(datamodule, [train, val, *self.cast.data], self.is_within_fit, self._random_state)
        self.before_early_read: Moment | None = None
        self._strategies: Strategies | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Rehearsal":
        if not gc.get_freeze_count():  # Collecting after each fit then looks only at what that fit has made.
            gc.freeze()
            self._cleanup.callback(gc.unfreeze)
        self._cleanup.callback(gc.collect)
        self._cleanup.enter_context(Moment(self._random_state))
        self._cleanup.enter_context(self._data.borrowed())
        self._cleanup.enter_context(trials.marked(self.trainer))  # A closure may hold the real one.
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def preview(self, driver: Driver, choice: PeakChoice, ckpt_path: Any) -> None:
        """Begin a fit in this one process, on the host. `driver` must end it before the first batch."""
        with _unnoticed():
            model, callbacks = self.cast.copy(
                lambda each: callback_choice.shapes_the_plan(each) or is_a(each, EarlyStopping)
            )
            if is_a(self.trainer.strategy, ModelParallelStrategy) and any(True for _ in model.parameters()):
                silence(model, "configure_model")  # Sharding needs the other processes.
            stand_in = stand_ins.for_preview(self.trainer, [driver, *callbacks])
            self._fit(stand_in, model, choice, None, ckpt_path)

    def trial(self, driver: Driver, choice: PeakChoice, val_batches: int | None = None) -> None:
        """Train until `driver` stops the run. `val_batches` limits each validation loader."""
        gc.collect()  # A Trainer and its model refer to each other, so only this frees the last trial's.
        real = self.trainer
        self._strategies = self._strategies or Strategies(real)
        limit = real.limit_val_batches if val_batches is None else val_batches
        options = stand_ins.options_of_a_whole_run(real) if driver.is_whole_run else {"limit_val_batches": limit}
        spread_over = val_batches if real.limit_val_batches == 1.0 and not driver.is_whole_run else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(_unnoticed())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # The real fit gives them.
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            model, callbacks = self.cast.copy(self._takes_part_in(driver))
            stack.callback(sharded_copy.release, model)
            stand_in = stand_ins.for_trial(real, [driver, *callbacks], self._strategies.new(), folder, **options)
            stack.enter_context(trials.marked(stand_in))
            stack.enter_context(self._data.read_by(stand_in, spread_over))
            if self.is_within_fit:
                self._begin_loop_as_the_real_one(stand_in)
            self._fit(stand_in, model, choice, self._val)

    def _takes_part_in(self, driver: Driver) -> Callable[[Callback], bool]:
        return lambda each: self.cast.changes_training(each) or (driver.is_whole_run and is_a(each, EarlyStopping))

    def _begin_loop_as_the_real_one(self, stand_in: Trainer) -> None:
        """Undo the draws of the hooks that the real fit has been through already."""
        loop = stand_in.fit_loop.run

        def run() -> None:
            internals.set_up_validation_like(stand_in, self.trainer)
            self._data.rewind()
            self._first_draws.restore()
            loop()

        Patch(stand_in.fit_loop, run=run)
        if self.before_early_read is not None:

            def setup_data() -> None:
                early.undo()
                self._data.rewind(self.before_early_read)
                stand_in.fit_loop.setup_data()

            early = Patch(stand_in.fit_loop, setup_data=setup_data)

    def _fit(self, stand_in: Trainer, model: Any, choice: PeakChoice, val: Any, ckpt: Any = None) -> None:
        Coordinator.of(stand_in).choice = PeakChoice("rehearsal", choice.peak, factors=choice.factors)
        self._first_draws.restore()
        with self._data.lent(tears_down=trials.in_trial(stand_in)) as datamodule, self._data.keeping_combined(stand_in):
            stand_in.fit(model, self._train, val, datamodule=datamodule, ckpt_path=ckpt)


def _device_with_a_generator(device: torch.device) -> torch.device:
    if device.type == "cpu" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return torch.device("cuda")  # Only then, since reading its random state would start it.
    return device


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """Silence Lightning. Ctrl-C stays a KeyboardInterrupt."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.root.manager.disable, logging.INFO))
        handler = signal.getsignal(signal.SIGINT)
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)  # After one Ctrl-C, Lightning ignores the rest.
        try:
            yield
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
