"""Notes where the data stood, if a fit begins to read it before its loop. `estimated_stepping_batches` does that."""

from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.rehearsal import model_copy
from lightning_lr.trainer.rehearsal.data_state import DataState
from lightning_lr.trainer.state.parts import Moment
from lightning_lr.trainer.state.random_state import RandomState


class EarlyRead:
    """Stands in for the loop's `setup_data` from a fit's `setup` until its loop."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._setup_data = trainer.fit_loop.setup_data
        self._patch = Patch(trainer.fit_loop, setup_data=self)
        self._before: Moment | None = None

    def __call__(self) -> None:
        trainer = self._trainer
        if self._before is None:
            data = DataState(*internals.given_loaders(trainer), *model_copy.data_in(trainer.lightning_module))
            self._before = Moment(data, RandomState(trainer.strategy.root_device))
        self._setup_data()

    @classmethod
    def watch(cls, trainer: Trainer) -> None:
        cls.end(trainer)
        cls(trainer)

    @classmethod
    def end(cls, trainer: Trainer) -> Moment | None:
        """Stop watching. Return the data and the random state as they were before any early read."""
        watch = vars(trainer.fit_loop).get("setup_data")
        if not isinstance(watch, cls):
            return None
        watch._patch.undo()
        return watch._before
