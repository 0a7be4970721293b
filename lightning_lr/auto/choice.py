"""Chooses the schedule and the cooldown that suit a fit."""

import math
from typing import Any, Literal, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping

from lightning_lr.auto import length
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.optim import kinds
from lightning_lr.schedules.decays import Constant, Linear
from lightning_lr.trainer.adapters import other_callbacks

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
    warmup: int
    total_steps: int | None = None  # Set if the rule could not know it.

    @property
    def reason(self) -> str:
        return _REASONS[self.kind]

    def options(self) -> dict[str, Any]:
        """Return the arguments of the rule."""
        return self._curve() | ({"total_steps": self.total_steps} if self.total_steps else {})

    def _curve(self) -> dict[str, Any]:
        if self.kind == "own":
            return {}
        if self.kind == "known_length":
            return {"schedule": Linear(warmup=_WARMUP)}
        if self.kind == "schedule_free":
            return {"schedule": Constant(warmup=self.warmup)}
        return {"schedule": Constant(warmup=self.warmup), "cooldown": Cooldown(_COOLDOWN, when=self.kind)}


def choose(trainer: Trainer, saved: Choice | None, *, replace_scheduler: bool) -> Choice:
    """Return the first choice that suits the fit. A saved one stays for as long as it can be carried out."""
    steps, is_counted = length.of_the_fit(trainer)
    total_steps = int(steps) if steps and is_counted else None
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
            return saved._replace(total_steps=total_steps)
        if saved.kind in _CONSTANT:
            return Choice("request", saved.warmup, total_steps)
    if any(each.param_groups[0].get("warmup_steps") for each in schedule_free):
        return Choice(first, 0, total_steps)
    warmup = _LONGEST_WARMUP if steps is None else min(math.ceil(steps / 20), _LONGEST_WARMUP)
    return Choice(first, warmup, total_steps)
