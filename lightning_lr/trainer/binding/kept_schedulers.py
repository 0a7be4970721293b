"""Follows the schedulers that a module returns: copies of them are stepped on a stand-in, when Lightning would."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.compat.replay import StandIn
from lightning_lr.optim.slots import Slot
from lightning_lr.schedules import functions
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.binding.dropped_peaks import may_read_the_trainers_step

_PROGRESS = {"last_epoch", "base_lrs", "base_values", "verbose"}  # These say nothing of a scheduler's plan.


class CannotFollow(ValueError):
    def __init__(self, scheduler: object, reason: str) -> None:
        self.cause = f"The module's {type(scheduler).__name__} cannot be followed, since {reason}."
        super().__init__(f"{self.cause} Give ScheduleCallback a schedule and replace_scheduler=True.")


class KeptSchedulers:
    """A factory for the schedulers of one optimizer. They keep their own rates, times each peak over its `tops`."""

    def __init__(self, trainer: Trainer, configs: list[Any]) -> None:
        self._trainer = trainer
        module = trainer.lightning_module
        optimizer = configs[0].scheduler.optimizer
        self.interval = "epoch" if all(each.interval == "epoch" for each in configs) else "step"
        self.has_own_hook = not internals.is_lightnings(module.lr_scheduler_step)
        self.reads_the_trainer = self.has_own_hook or any(
            may_read_the_trainers_step(each.scheduler) for each in configs
        )
        self.tops = [Slot(optimizer, (0, index), "lr").peak for index in range(len(optimizer.param_groups))]
        self._at_present: Follower | None = None
        self._shared = {id(trainer): trainer, id(module): module}
        stand_in = StandIn([{key: _plain(value) for key, value in group.items()} for group in optimizer.param_groups])
        places = {id(optimizer): stand_in, id(optimizer.param_groups): stand_in.param_groups}
        places |= dict(zip(map(id, optimizer.param_groups), stand_in.param_groups, strict=True))
        try:
            self._launched = stand_in, copy.deepcopy(configs, self._shared | places)
        except Exception as error:
            raise CannotFollow(configs[0].scheduler, f"it cannot be copied ({error!r})") from error
        self._description = " and ".join(map(_described, configs))

    def __repr__(self) -> str:
        return self._description

    def __call__(self, optimizer: Optimizer) -> "Follower":
        return Follower(self, self._trainer, optimizer, *copy.deepcopy(self._launched, dict(self._shared)))

    def state_of(self, index: int) -> Any:
        """Return the state that one of the schedulers would have now, in stock Lightning."""
        trainer = self._trainer
        ticks = trainer.global_step
        if self.interval == "epoch":
            steps = trainer.num_training_batches / trainer.accumulate_grad_batches
            ticks = ticks // math.ceil(steps) if 0 < steps < math.inf else trainer.current_epoch
        if self._at_present is None or self._at_present.ticks > ticks:
            self._at_present = self(StandIn([{"lr": top} for top in self.tops]))
        while self._at_present.ticks < ticks:
            self._at_present.step()
        return self._at_present.configs[index].scheduler.state_dict()


class Follower:
    """Steps its own copies, and writes their rates to the `optimizer` of a replay. A tick is a step or an epoch."""

    def __init__(
        self, kept: KeptSchedulers, trainer: Trainer, optimizer: Optimizer, stand_in: Optimizer, configs: list[Any]
    ) -> None:
        self.optimizer = optimizer
        self.configs = configs
        self._kept = kept
        self._trainer = trainer
        self._stand_in = stand_in
        self.ticks = 0
        self._launched = [dict(group) for group in optimizer.param_groups]
        self._write()

    def _write(self) -> None:
        own_groups = self._stand_in.param_groups
        tops = self._kept.tops
        for index, (group, launched) in enumerate(zip(self.optimizer.param_groups, self._launched, strict=True)):
            own = index if index < len(own_groups) else 0  # A late group follows the first.
            group["lr"] = float(own_groups[own]["lr"]) * (launched["lr"] / tops[own] if tops[own] else 1)
            for key in {"momentum", "betas"} & own_groups[own].keys() if "max_momentum" in own_groups[own] else ():
                group[key] = own_groups[own][key]

    def step(self) -> None:
        self.ticks += 1
        epoch, batches, ends_epoch = self._position()
        for config in self.configs:
            count = batches if config.interval == "step" else epoch + 1
            is_used_up = getattr(config.scheduler, "last_epoch", 0) >= getattr(
                config.scheduler, "total_steps", math.inf
            )
            is_at_its_end = is_used_up and type(config.scheduler).__name__ == "OneCycleLR"
            if count % config.frequency == 0 and (ends_epoch or config.interval == "step") and not is_at_its_end:
                with self._as_of(epoch):
                    self._trainer.lightning_module.lr_scheduler_step(config.scheduler, None)
        self._write()

    def _position(self) -> tuple[int, int, bool]:
        """Return the epoch of the tick that has just ended, its batches so far, and whether it has ended too."""
        if self._kept.interval == "epoch":
            return self.ticks - 1, 0, True
        trainer = self._trainer
        batches = trainer.num_training_batches
        is_regular = batches < math.inf and not other_callbacks.find(trainer, GradientAccumulationScheduler)
        if not is_regular and any(each.interval == "epoch" or each.frequency > 1 for each in self.configs):
            raise CannotFollow(
                self.configs[0].scheduler, "its steps depend on the size of an epoch, which is not known"
            )
        if not is_regular:
            return 0, self.ticks, False
        steps = math.ceil(batches / trainer.accumulate_grad_batches)
        epoch, done = divmod(self.ticks - 1, steps)
        return epoch, int(min((done + 1) * trainer.accumulate_grad_batches, batches)), done + 1 == steps

    @contextlib.contextmanager
    def _as_of(self, epoch: int) -> Iterator[None]:
        """Let the module's code see the Trainer as it stands at this tick, and with the copies as its schedulers."""
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            if any(map(_is_at_its_first_step, self.configs)):  # torch misses the optimizer's step.
                stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")
            if self._kept.reads_the_trainer:
                per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
                step = self.ticks * (math.ceil(min(per_epoch, 2**53)) if self._kept.interval == "epoch" else 1)
                stack.enter_context(internals.standing_at(trainer, step, epoch))
                stack.enter_context(Patch(trainer.strategy, lr_scheduler_configs=self.configs))
                stack.enter_context(self._real_rates_unchanged())
            yield

    @contextlib.contextmanager
    def _real_rates_unchanged(self) -> Iterator[None]:
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        before = [group["lr"] for group in groups]
        yield
        if any(group["lr"] is not rate for group, rate in zip(groups, before, strict=True)):
            raise CannotFollow(self.configs[0].scheduler, "lr_scheduler_step writes to the optimizer by itself")


def _is_at_its_first_step(config: Any) -> bool:
    parts = [config.scheduler, *getattr(config.scheduler, "_schedulers", ())]
    return any(getattr(each, "_step_count", None) == 1 for each in parts)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _described(config: Any) -> str:
    """Return a scheduler as a call with its settings. Checkpoints compare plans by that."""
    call = _as_a_call(config.scheduler)
    return call if config.frequency == 1 else f"{call} at every {config.frequency} {config.interval}s"


def _as_a_call(scheduler: Any) -> str:
    settings = {name: _shown(value) for name, value in vars(scheduler).items() if name not in _PROGRESS}
    named = [f"{name.lstrip('_')}={each}" for name, each in settings.items() if each and _is_a_setting(name)]
    return f"{type(scheduler).__name__}({', '.join(named)})"


def _is_a_setting(name: str) -> bool:
    return not name.startswith("_") or name.lstrip("_") in ("schedulers", "milestones")


def _shown(value: Any) -> str | None:
    if isinstance(value, list | tuple):
        parts = list(map(_shown, value[:20]))
        return f"[{', '.join(filter(None, parts))}]" if any(parts) else None
    if isinstance(value, dict):
        return _shown(list(value))
    if hasattr(value, "optimizer") and hasattr(value, "step"):
        return _as_a_call(value)
    if hasattr(value, "func") and hasattr(value, "keywords"):
        return _shown(list(value.keywords.values()))
    if functions.is_local(value):
        return functions.name_of(value).rpartition(".")[2]
    return repr(value) if isinstance(value, int | float | str) else None
