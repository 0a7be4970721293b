"""The ways in from a LightningModule: `ScheduleMixin` and `with_schedule`. Both only build callbacks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer
from typing_extensions import Unpack

from lightning_lr.compat.paddle import LearningRateDecay
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plateau import Plateau
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.value import Value
from lightning_lr.trainer.adapters import internals, other_callbacks, probe
from lightning_lr.trainer.callback import ScheduleCallback
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.options import HelperOptions, specs_in
from lightning_lr.trainer.rule import SchedulerFactory

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def with_schedule(
    module: Any,
    optimizer: AnyOptimizer,
    schedule: Schedule | LearningRateDecay | SchedulerFactory | None = None,
    **options: Unpack[HelperOptions],
) -> AnyOptimizer:
    """Schedule an optimizer from within `configure_optimizers`.

    Args:
        module: The LightningModule: `self`.
        optimizer: The optimizer to schedule.
        schedule: The curve, as for `ScheduleCallback`.
        **options: Any other argument of `ScheduleCallback`, such as `plateau`, `peak` or `groups`.

    Returns:
        The optimizer, for `configure_optimizers` to return.

    Raises:
        TypeError: If the module and the optimizer are not the first two arguments.
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import Cosine, with_schedule
        >>> from lightning_lr.demo import DemoModel
        >>> class Model(DemoModel):
        ...     def configure_optimizers(self):
        ...         return with_schedule(self, super().configure_optimizers(), Cosine(warmup="1ep"))
        >>> trainer = Trainer(max_epochs=3, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(Model())
    """
    if not other_callbacks.is_a(module, LightningModule) or not hasattr(optimizer, "param_groups"):
        raise TypeError("with_schedule takes the module, then the optimizer: with_schedule(self, optimizer, schedule).")
    callback = ScheduleCallback(schedule, **options)
    trainer = _trainer_of(module)
    if trainer is None:
        checks.warn("with_schedule has no effect outside a Trainer. In a loop of your own, use ScheduledLR.")
        return optimizer
    probe.require("with_schedule", trainer)
    callback._install(trainer, "helper", optimizer)
    if loaded := internals.loaded_checkpoint(trainer):  # The callback comes too late for the hook that tells of it.
        Coordinator.of(trainer).load_checkpoint(loaded)
    return optimizer


class ScheduleMixin:
    """Gives a LightningModule a schedule. List it first: `class Model(ScheduleMixin, LightningModule)`.

    Attributes:
        schedule: The curve. This and the next two may be class attributes, attributes or saved hyperparameters.
        plateau: Reduces the rate when a metric stops improving.
        cooldown: Ends the run with a fall from the rate in use.

    Raises:
        TypeError: If it is listed after `LightningModule`.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import Cosine, ScheduleMixin
        >>> from lightning_lr.demo import DemoModel
        >>> class Model(ScheduleMixin, DemoModel):
        ...     schedule = Cosine(warmup="1ep")
        >>> trainer = Trainer(max_epochs=3, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(Model())
    """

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
        """Override this for more options or several rules. By default it reads the three attributes.

        Returns:
            One `ScheduleCallback`, or a list of them.
        """
        saved = getattr(self, "hparams", {})
        parts = {name: getattr(self, name) for name in ("schedule", "plateau", "cooldown")}
        for name, part in parts.items():
            if part is None and isinstance(saved, Mapping) and _is_meant_for_us(name, saved.get(name)):
                parts[name] = saved[name]
            if isinstance(parts[name], str):
                raise TypeError(
                    f"This module's {name} is the text {checks.brief(parts[name])}, from which ScheduleMixin builds "
                    f"nothing. Give an object such as {'Cosine' if name == 'schedule' else name.title()}(...), or "
                    "override configure_schedules()."
                )
        return [ScheduleCallback(**parts)] if any(part is not None for part in parts.values()) else []

    @property
    def current_lr(self) -> float | None:
        """The first scheduled group's rate for the update under way, or else the next. None before training."""
        trainer = _trainer_of(self)
        coordinator = trainer and Coordinator.latest(trainer)
        bindings = [claim.binding for claim in coordinator.claims if claim.rule.sets_rate] if coordinator else []
        return next((binding.written[0] for binding in bindings if binding.written), None)


def _is_meant_for_us(name: str, setting: object) -> bool:
    """Say whether a saved hyperparameter is ours. One such as `cooldown=5` may be the module's own."""
    return isinstance(setting, Value | Mapping | str) or (
        name == "schedule" and setting is not None and setting is not False
    )


def _installing(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(hook)
    def configure_callbacks(module: Any) -> Any:
        returned = hook(module)
        if type(module).configure_callbacks is not configure_callbacks:
            return returned  # Reached through super(): the outermost call does the work.
        callbacks = _listed(returned)
        schedules = _listed(module.configure_schedules())
        if wrong := [each for each in schedules if not isinstance(each, ScheduleCallback)]:
            raise TypeError(f"configure_schedules returned {checks.brief(wrong[0])}: wrap it in ScheduleCallback(...).")
        trainer = _trainer_of(module)
        if trainer is None:
            return callbacks + schedules
        # Returned from here, they would make Lightning drop every ScheduleCallback given to the Trainer.
        schedules += [callback for callback in callbacks if isinstance(callback, ScheduleCallback)]
        earlier = [callback for callback, spec in specs_in(trainer) if spec.origin == "mixin"]
        if trainer.state.fn == "fit" or not earlier:
            for callback in earlier:
                other_callbacks.remove(trainer, callback)
            for callback in schedules:
                callback._install(trainer, "mixin")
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
    return trainer if other_callbacks.is_a(trainer, Trainer) else None
