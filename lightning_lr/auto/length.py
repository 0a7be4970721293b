"""Finds out how long a fit will be, before its loop has set the data up. It leaves no trace."""

import contextlib
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.rehearsal import model_copy
from lightning_lr.trainer.rehearsal.data_state import DataState
from lightning_lr.trainer.state.parts import Moment
from lightning_lr.trainer.state.random_state import RandomState
from lightning_lr.trainer.workarounds import default_epochs

_MOST_COUNTED = 2000  # Batches of a stream.


class Length(NamedTuple):
    steps: float | None  # Roughly, or None if it cannot be known in advance.
    is_counted: bool = False  # It comes from reading a stream, so a rule would not know it.


def of_the_fit(trainer: Trainer) -> Length:
    """Return the steps that the Trainer's limits allow. This is a collective call."""
    step_limit = trainer.max_steps if trainer.max_steps >= 0 else math.inf
    epochs = trainer.max_epochs
    if epochs is None or not 0 <= epochs < math.inf or default_epochs.is_default(trainer, epochs):
        return Length(step_limit if step_limit < math.inf else None)
    batches = _declared_batches(trainer)
    is_counted = batches == step_limit == math.inf
    if is_counted:
        batches = _counted_batches(trainer)
    in_an_epoch = math.ceil(batches / trainer.accumulate_grad_batches) if 0 < batches < math.inf else math.inf
    steps = min(step_limit, epochs * in_an_epoch)
    return trainer.strategy.broadcast(Length(steps, is_counted) if steps < math.inf else Length(None))


def _declared_batches(trainer: Trainer) -> float:
    if trainer.train_dataloader is not None:  # The fit has set its data up already.
        return trainer.num_training_batches
    limit = trainer.limit_train_batches
    length = math.inf
    with contextlib.suppress(NotImplementedError, TypeError, ValueError), _borrowed_loaders(trainer) as loaders:
        length = max(map(len, loaders)) / trainer.world_size
    return min(length, limit) if isinstance(limit, int) else length * limit


def _counted_batches(trainer: Trainer) -> float:
    """Read a short stream to its end, unless that would use it up."""
    with contextlib.suppress(ValueError), _borrowed_loaders(trainer) as loaders, Moment(DataState(*loaders)):
        if len(loaders) == 1 and not isinstance(loaders[0], Iterator) and trainer.train_dataloader is None:
            count = sum(1 for _ in islice(loaders[0], _MOST_COUNTED + 1))
            return count if count <= _MOST_COUNTED else math.inf
    return math.inf


@contextlib.contextmanager
def _borrowed_loaders(trainer: Trainer) -> Iterator[list[Any]]:
    """Ask for the loaders. Letting the loop set them up now would lose a stateful one's position."""
    data = DataState(*internals.given_loaders(trainer), *model_copy.data_in(trainer.lightning_module))
    with Moment(data, RandomState(trainer.strategy.root_device)):
        loaders = internals.request_train_loader(trainer)
        yield (loaders if other_callbacks.is_a(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
