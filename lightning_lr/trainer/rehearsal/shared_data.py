"""Lends the user's own data to each rehearsal, from the same position."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_lr.optim.tensors import mapped
from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.adapters.patch import Patch, do_nothing
from lightning_lr.trainer.rehearsal import validation_sample
from lightning_lr.trainer.rehearsal.data_state import DataState, at_same_position
from lightning_lr.trainer.state.parts import Moment
from lightning_lr.trainer.state.random_state import RandomState


class SharedData:
    """Holds a datamodule, and `others` such as loaders. A datamodule is set up once, by the first fit that uses it."""

    def __init__(self, datamodule: Any, others: list[Any], is_set_up: bool, random_state: RandomState) -> None:
        self._datamodule = datamodule
        self._state = DataState(datamodule, *others)
        self._start = Moment(self._state)
        self._random_state = random_state
        self._is_set_up = is_set_up
        self._draws_after_setup = Moment()
        self._tears_down = False
        self._needs_teardown = False
        self._patch: Patch | None = None

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Give the data back as it is now, after any number of fits."""
        with Moment(self._state):
            try:
                yield
            finally:
                if self._needs_teardown:
                    self._start.restore()
                    self._datamodule.teardown("fit")

    def rewind(self, moment: Moment | None = None) -> None:
        """Go back to the start, or to another moment. The datamodule stays with the fit that is under way."""
        trainer = getattr(self._datamodule, "trainer", None)
        self._take_back()
        (moment or self._start).restore()
        if self._datamodule is not None:
            self._datamodule.trainer = trainer
            self._lend()

    @contextlib.contextmanager
    def lent(self, *, tears_down: bool) -> Iterator[Any]:
        """Yield the datamodule for one fit. With `tears_down`, a `setup` is followed by one `teardown` at the end."""
        self._tears_down = tears_down
        self.rewind()
        try:
            yield self._datamodule
        finally:
            self._take_back()

    def _lend(self) -> None:
        hooks: dict[str, Any] = {"setup": self._set_up, "teardown": do_nothing}
        if self._is_set_up:
            hooks |= {"prepare_data": do_nothing, "setup": lambda stage: self._draws_after_setup.restore()}
        self._patch = Patch(self._datamodule, **hooks)

    def _take_back(self) -> None:
        if self._patch is not None:
            self._patch.undo()

    def _set_up(self, stage: str) -> None:
        self._take_back()
        self._datamodule.setup(stage=stage)
        self._is_set_up = True
        self._needs_teardown = self._tears_down
        self._start = Moment(self._state)
        self._draws_after_setup = Moment(self._random_state)
        self._lend()

    @contextlib.contextmanager
    def keeping_combined(self, stand_in: Trainer) -> Iterator[None]:
        """Put back the parts of any `CombinedLoader` that a hook returns. A fit replaces them in place."""

        def keep(loaders: Any) -> None:
            if is_a(loaders, CombinedLoader):
                stack.callback(setattr, loaders, "flattened", list(loaders.flattened))

        with contextlib.ExitStack() as stack:
            internals.on_each_loader(stand_in, keep)
            yield

    @contextlib.contextmanager
    def read_by(self, stand_in: Trainer, spread_over: int | None) -> Iterator[None]:
        """Let a Trainer read without a trace. Its validation has `spread_over` batches from all over the set."""
        strategy = stand_in.strategy
        process = strategy.process_dataloader
        to_device = strategy.batch_to_device

        def process_dataloader(loader: Any) -> Any:
            if stand_in.current_epoch == 0:  # A hook may have built it from data that nothing else has shown us.
                stack.enter_context(Moment(DataState(loader)))
            internals.forget_workers(loader)
            if stand_in.validating and spread_over:
                loader = validation_sample.spread(stand_in, loader, spread_over)
            return process(at_same_position(loader))

        def batch_to_device(batch: Any, *args: Any, **kwargs: Any) -> Any:
            if strategy.root_device.type == "cpu":  # It may be a view of the data set, and be changed in place.
                batch = mapped(batch, lambda tensor: tensor.clone(), lambda other: other)
            return to_device(batch, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            Patch(strategy, process_dataloader=process_dataloader, batch_to_device=batch_to_device)
            yield
