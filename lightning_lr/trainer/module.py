"""The ways in from a LightningModule: `ScheduleMixin` and `with_schedule`. Both only build callbacks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plateau import Plateau
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.value import Value, is_form
from lightning_lr.trainer import internals, neighbours
from lightning_lr.trainer.callback import ScheduleCallback, schedule_callbacks
from lightning_lr.trainer.from_flags import FromFlags

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def with_schedule(module: Any, optimizer: AnyOptimizer, schedule: Any = None, **options: Any) -> AnyOptimizer:
    """Schedule an optimizer from within `configure_optimizers`, and return it.

    Args:
        module: The LightningModule: `self`.
        optimizer: The optimizer to schedule.
        schedule: As for `ScheduleCallback`.
        options: The other keywords of `ScheduleCallback`.
    """
    if not neighbours.is_a(module, "LightningModule") or not hasattr(optimizer, "param_groups"):
        raise TypeError("with_schedule takes the module, then the optimizer: with_schedule(self, optimizer, schedule).")
    callback = ScheduleCallback(schedule, **options)
    trainer = _trainer_of(module)
    if trainer is None:
        checks.warn("with_schedule has no effect outside a Trainer. In a loop of your own, use ScheduledLR.")
        return optimizer
    _install(trainer, callback, "helper")
    callback._given_optimizer = optimizer
    callback._continue_from(trainer, internals.loaded_checkpoint(trainer))
    return optimizer


class ScheduleMixin:
    """Gives a LightningModule a schedule. List it first: `class Model(ScheduleMixin, LightningModule)`."""

    schedule: Schedule | None = None
    plateau: Plateau | None = None
    cooldown: Cooldown | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        checks.listed_before(cls, ScheduleMixin, "LightningModule")
        # Wrapped rather than overridden, so that it also works if the module's own hook never calls super().
        hook = getattr(cls, "configure_callbacks", None)
        if hook is not None and not hasattr(hook, "installs_schedules"):
            cls.configure_callbacks = _installing(hook)  # type: ignore[attr-defined]

    def configure_schedules(self) -> ScheduleCallback | Sequence[ScheduleCallback]:
        """Override this for more options or several rules. By default it reads the three attributes."""
        saved = getattr(self, "hparams", {})
        parts = {name: getattr(self, name) for name in ("schedule", "plateau", "cooldown")}
        for name, part in parts.items():
            if part is None and isinstance(saved, Mapping) and _is_ours(saved.get(name)):
                parts[name] = saved[name]
        return [ScheduleCallback(**parts)] if any(part is not None for part in parts.values()) else []

    @property
    def current_lr(self) -> float | None:
        """The first scheduled group's rate for the update under way, or else the next. None before training."""
        trainer = _trainer_of(self)
        for fit in (callback._fit for callback in schedule_callbacks(trainer)) if trainer else ():
            if fit is not None and fit.rule.sets_rate and fit.binding.written:
                return fit.binding.written[0]
        return None


def _is_ours(setting: object) -> bool:
    return isinstance(setting, Value) or is_form(setting)


def _installing(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(hook)
    def configure_callbacks(module: Any) -> Any:
        returned = hook(module)
        if type(module).configure_callbacks is not configure_callbacks:
            return returned  # Reached through super(): the outermost call does the work.
        callbacks, schedules = _listed(returned), _listed(module.configure_schedules())
        for schedule in (each for each in schedules if not isinstance(each, ScheduleCallback)):
            raise TypeError(f"configure_schedules returned {checks.brief(schedule)}: wrap it in ScheduleCallback(...).")
        trainer = _trainer_of(module)
        if trainer is None:
            return callbacks + schedules
        # Returned from here, they would make Lightning drop every ScheduleCallback given to the Trainer.
        schedules += [callback for callback in callbacks if isinstance(callback, ScheduleCallback)]
        earlier = [callback for callback in schedule_callbacks(trainer) if callback._made_by == "mixin"]
        if trainer.state.fn == "fit" or not earlier:
            for callback in earlier:
                neighbours.remove(trainer, callback)
            for callback in schedules:
                _install(trainer, callback, "mixin")
        return [callback for callback in callbacks if not isinstance(callback, ScheduleCallback)]

    configure_callbacks.installs_schedules = True  # type: ignore[attr-defined]
    return configure_callbacks


def _listed(returned: Any) -> list[Any]:
    return [] if returned is None else list(returned) if isinstance(returned, Sequence) else [returned]


def _trainer_of(module: Any) -> Trainer | None:
    try:
        trainer: Trainer = module.trainer
    except (AttributeError, RuntimeError):
        return None
    return trainer if neighbours.is_a(trainer, "Trainer") else None


def _install(trainer: Trainer, callback: ScheduleCallback, made_by: str) -> None:
    for flagged in schedule_callbacks(trainer):
        if isinstance(flagged, FromFlags):
            flagged.overrule(callback)
    callback._made_by = made_by
    neighbours.place(trainer, callback)
