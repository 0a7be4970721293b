"""`Rehearsal`: fits copies of a model and its data, and leaves the process as it found it."""

import contextlib
import gc
import logging
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader

from lightning_lr.trainer import trials
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.adapters.patch import Patch, silence
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.rehearsal import data_copy, model_copy, stand_ins
from lightning_lr.trainer.rehearsal.original import Original
from lightning_lr.trainer.rehearsal.stand_ins import Driver
from lightning_lr.trainer.state.attributes import Attributes
from lightning_lr.trainer.state.parts import Moment
from lightning_lr.trainer.state.random_state import RandomState

NO_STEP = "This fit would train no step: check the Trainer's limits and the loader's length."

_AT_THE_END = ("on_train_end", "on_fit_end", "teardown")  # A module may save its final weights in these.
_ALREADY_RUN = ("prepare_data", "setup", "configure_model")  # By the fit that is running.


class Rehearsal:
    """Takes the arguments of a fit, before that fit or at its start. Use it in a `with` block."""

    def __init__(self, trainer: Trainer, model: LightningModule, train: Any, val: Any, datamodule: Any) -> None:
        if is_a(train, LightningDataModule):
            datamodule = train
            train = None
        self.trainer = trainer
        self.model = internals.uncompiled(model)
        self._train = train
        self._val = val
        self._is_within_fit = trainer.state.status == "running"
        self._datamodule = data_copy.of_data(datamodule)
        self._is_set_up = self._is_within_fit
        self._silenced = [*_AT_THE_END]
        self._doubts_fit_start = False
        self._cleanup = contextlib.ExitStack()
        if self._is_within_fit:
            self._silenced += _ALREADY_RUN
            is_overridden = stand_ins.package_of(trainer).utilities.model_helpers.is_overridden
            self._doubts_fit_start = is_overridden("on_fit_start", self.model)
        elif datamodule is not None:  # Its copy shares the data, which `setup` may change.
            self._cleanup.enter_context(Moment(Attributes(vars(datamodule))))

    def __enter__(self) -> "Rehearsal":
        if not gc.get_freeze_count():  # Collecting after each fit then looks only at what that fit has made.
            gc.freeze()
            self._cleanup.callback(gc.unfreeze)
        self._cleanup.callback(gc.collect)
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def preview(self, driver: Driver, peak: float | None, ckpt_path: Any) -> None:
        """Begin a fit in this one process, on the host. `driver` must end it before the first batch."""
        with _unnoticed(torch.device("cpu")):
            model = self._copy_of_model()
            if is_a(self.trainer.strategy, ModelParallelStrategy) and any(True for _ in model.parameters()):
                silence(model, "configure_model")  # Sharding needs the other processes.
            self._fit(stand_ins.for_preview(self.trainer, driver), model, peak, None, ckpt_path)

    def trial(self, driver: Driver, peak: float | None = None, val_batches: int | None = None) -> None:
        """Train until `driver` stops the run. `val_batches` limits each validation loader."""
        gc.collect()  # A Trainer and its model refer to each other, so only this frees the last trial's.
        with (
            _unnoticed(self.trainer.strategy.root_device),
            warnings.catch_warnings(),
            tempfile.TemporaryDirectory() as folder,
        ):
            warnings.simplefilter("ignore")  # The real fit gives them.
            stand_in = stand_ins.for_trial(self.trainer, driver, folder, val_batches)
            with trials.marked(stand_in):
                self._fit(stand_in, self._copy_of_model(), peak, self._val)

    def _fit(self, stand_in: Trainer, model: Any, peak: float | None, val: Any, ckpt_path: Any = None) -> None:
        Coordinator.of(stand_in).choice = PeakChoice("rehearsal", peak)
        datamodule = self._copy_of_datamodule(tears_down=trials.in_trial(stand_in))
        stand_in.fit(model, _own(self._train), _own(val), datamodule=datamodule, ckpt_path=ckpt_path)

    def _copy_of_model(self) -> Any:
        model = model_copy.of_model(self.model)
        silence(model, *self._silenced)
        _spare_loaders(model)
        if self._doubts_fit_start:
            self._doubts_fit_start = False
            self._try_fit_start(model)
        return model

    def _try_fit_start(self, model: Any) -> None:
        """Find out if the module's `on_fit_start` can be repeated. If it cannot, later copies go without it.

        The running fit has called it. A second call gives a trial its own folders and optimizers, but it may also
        scale the weights or add a hook again.
        """
        hook = model.on_fit_start

        def on_fit_start() -> None:
            before = Original(model)
            is_repeatable = False
            with contextlib.suppress(Exception):  # It worked the first time, so only the repeat is at fault.
                hook()
                is_repeatable = not before.has_changed()
            if ranks.sums(self.trainer, [not is_repeatable])[0]:
                self._silenced.append("on_fit_start")

        Patch(model, on_fit_start=on_fit_start)

    def _copy_of_datamodule(self, *, tears_down: bool) -> Any:
        """Return a copy. Only the first is set up, and later ones are copies of what that has loaded."""
        if (datamodule := data_copy.of_data(self._datamodule)) is None:
            return None
        setup = datamodule.setup

        def set_up_and_keep(stage: str) -> None:
            setup(stage=stage)
            self._datamodule = data_copy.of_data(datamodule)
            self._datamodule.trainer = None
            self._is_set_up = True
            if tears_down:
                self._cleanup.callback(self._datamodule.teardown, "fit")

        if self._is_set_up:
            silence(datamodule, "prepare_data", "setup")
        else:
            Patch(datamodule, setup=set_up_and_keep)
        silence(datamodule, "teardown")
        _spare_loaders(datamodule)
        return datamodule


def _own(loaders: Any) -> Any:
    """Copy a `CombinedLoader`, because Lightning writes into it."""
    return data_copy.of_data(loaders) if is_a(loaders, CombinedLoader) else loaders


def _spare_loaders(source: Any) -> None:
    """Make a copied module or datamodule return its own `CombinedLoader`."""
    for name in ("train_dataloader", "val_dataloader"):
        hook = getattr(source, name)
        if name in vars(source) or not internals.is_lightnings(hook):
            Patch(source, **{name: lambda hook=hook: _own(hook())})


@contextlib.contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    """Silence Lightning, and put the random state back. Ctrl-C stays a KeyboardInterrupt."""
    if device.type == "cpu" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        device = torch.device("cuda")  # Only then, since reading its random state would start it.
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.root.manager.disable, logging.INFO))
        handler = signal.getsignal(signal.SIGINT)
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)  # After one Ctrl-C, Lightning ignores the rest.
        stack.enter_context(Moment(RandomState(device)))
        try:
            yield
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
