"""Chooses the schedule and the cooldown that suit a fit."""

import math
from typing import Any, Literal, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import CombinedLoader

from lightning_lr.control.cooldown import Cooldown
from lightning_lr.optim import kinds
from lightning_lr.schedules.decays import Constant, Linear
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.rehearsal import model_copy
from lightning_lr.trainer.rehearsal.data_state import DataState
from lightning_lr.trainer.state.parts import Moment
from lightning_lr.trainer.state.random_state import RandomState
from lightning_lr.trainer.workarounds import default_epochs

Kind = Literal["own", "schedule_free", "early_stop", "known_length", "deadline", "request"]

_WARMUP = "5%"
_LONGEST_WARMUP = 100  # Steps, in a run that may end long before its limit.
_COOLDOWN = "20%"
_CONSTANT = ("early_stop", "deadline")
_REASONS = {
    "own": "The module has its own scheduler",
    "schedule_free": "The optimizer is schedule-free",
    "early_stop": "EarlyStopping ends this run",
    "known_length": "The run's length is known",
    "deadline": "max_time ends this run",
    "request": "The run's end is not known",
}


class Choice(NamedTuple):
    """The fields are saved in checkpoints."""

    kind: Kind
    warmup: int | str

    @property
    def reason(self) -> str:
        return _REASONS[self.kind]

    def options(self) -> dict[str, Any]:
        """Return the arguments of the rule."""
        if self.kind == "own":
            return {}
        if self.kind == "known_length":
            return {"schedule": Linear(warmup=_WARMUP)}
        if self.kind == "schedule_free":
            return {"schedule": Constant(warmup=self.warmup)}
        return {"schedule": Constant(warmup=self.warmup), "cooldown": Cooldown(_COOLDOWN, when=self.kind)}


def choose(trainer: Trainer, saved: Choice | None, *, replace_scheduler: bool) -> Choice:
    """Return the first choice that suits the fit. A saved one stays for as long as it can be carried out."""
    steps = trainer.strategy.broadcast(_rough_steps(trainer))
    schedule_free = kinds.schedule_free(trainer.optimizers)
    suits: dict[Kind, bool] = {
        "own": bool(trainer.lr_scheduler_configs) and not replace_scheduler,
        "schedule_free": bool(schedule_free),
        "early_stop": other_callbacks.find(trainer, EarlyStopping) is not None,
        "known_length": steps is not None,
        "deadline": other_callbacks.max_time(trainer) is not None,
        "request": True,
    }
    first = next(kind for kind, holds in suits.items() if holds)
    if saved is not None and (first != "own" or saved.kind == "own"):
        if suits.get(saved.kind):
            return saved
        if saved.kind in _CONSTANT:
            return Choice("request", saved.warmup)
    if any(each.param_groups[0].get("warmup_steps") for each in schedule_free):
        return Choice(first, 0)
    return Choice(first, _LONGEST_WARMUP if steps is None else min(math.ceil(steps / 20), _LONGEST_WARMUP))


def _rough_steps(trainer: Trainer) -> float | None:
    """Return about how many steps the Trainer's limits allow, or None if that cannot be known in advance."""
    limits: list[float] = [trainer.max_steps] if trainer.max_steps >= 0 else []
    epochs = trainer.max_epochs
    if epochs is not None and 0 <= epochs < math.inf and not default_epochs.is_default(trainer, epochs):
        limits.append(epochs * _rough_batches(trainer) / trainer.accumulate_grad_batches)
    steps = min(limits, default=math.inf)
    return steps if steps < math.inf else None


def _rough_batches(trainer: Trainer) -> float:
    if trainer.train_dataloader is not None:  # The fit has set its data up already.
        return trainer.num_training_batches
    limit = trainer.limit_train_batches
    length = _length_of_the_loader(trainer) / trainer.world_size
    return min(length, limit) if isinstance(limit, int) else length * limit


def _length_of_the_loader(trainer: Trainer) -> float:
    """Ask for the loader and leave no trace. Letting the loop set it up now would lose a stateful one's position."""
    data = DataState(*internals.given_loaders(trainer), *model_copy.data_in(trainer.lightning_module))
    with Moment(data, RandomState(trainer.strategy.root_device)):
        loaders = internals.request_train_loader(trainer)
        combined = loaders if other_callbacks.is_a(loaders, CombinedLoader) else CombinedLoader(loaders)
        try:
            return max(map(len, combined.flattened))
        except (NotImplementedError, TypeError):
            return math.inf
