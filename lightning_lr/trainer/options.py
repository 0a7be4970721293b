"""The arguments of `ScheduleCallback`, apart from Lightning, so that the `lightning-lr` command starts quickly."""

import inspect
import os
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from torch.optim import Optimizer

from lightning_lr.compat.factories import translate
from lightning_lr.compat.paddle import LearningRateDecay
from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.control.budget import Budget
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plateau import Plateau
from lightning_lr.optim.binding import GroupSelection
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.choices import Interval, OnChange
from lightning_lr.schedules.lengths import Length
from lightning_lr.schedules.value import shown
from lightning_lr.trainer.rule import Rule, SchedulerFactory

Origin = Literal["callback", "mixin", "helper", "flags", "companion"]


@dataclass(frozen=True, eq=False)
class RuleSpec:
    """What one callback asks for. `options` holds those of its arguments that differ from their defaults."""

    rule: Rule
    options: dict[str, Any]
    origin: Origin = "callback"
    optimizer: Optimizer | None = None  # The optimizer that `with_schedule` was given.

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "RuleSpec":
        """Check some of a callback's arguments. In a config, null stands for the default."""
        given = {name: value for name, value in arguments.items() if not _is_default(name, value)}
        if "schedule" in given:
            given["schedule"] = _translated(given["schedule"])
        return cls(Rule.of(DEFAULTS | given), given)


def _is_default(name: str, value: object) -> bool:
    return value is None or (type(value) is type(DEFAULTS[name]) and value == DEFAULTS[name])


def _translated(schedule: Any) -> Any:
    """Turn a scheduler factory into its plan at once, since a lambda could not be sent to spawned processes."""
    is_schedule_class = isinstance(schedule, type) and issubclass(schedule, Schedule)
    if callable(schedule) and not is_schedule_class and not hasattr(schedule, "_as_schedule"):
        return translate(schedule)
    return schedule


def specs_in(trainer: Any) -> list[tuple[Any, RuleSpec]]:
    """Return each `ScheduleCallback` of a Trainer, with what it asks for."""
    return [(callback, callback._spec) for callback in trainer.callbacks if isinstance(callback, RuleOptions)]


class RuleOptions:
    """Sets the learning rate, or another hyperparameter, for every update of a run. One callback is one rule.

    Args:
        schedule: The curve, or a function that builds any scheduler from an optimizer. By default the module's
            own scheduler, or else constant.
        plateau: Reduces the value when a metric stops improving.
        cooldown: Ends the run with a fall from the value in use.
        interval: "step", or "epoch" to hold the value through each epoch. By default "step", unless the
            scheduler decides it. Numbers that seem to be meant for epochs are refused until you say which.
        optimizer: The index of the optimizer to schedule. By default all.
        groups: The parameter groups to schedule, by name or index. By default all.
        hyperparameter: Any numeric key of a group, such as "weight_decay", "momentum" or "betas.1".
        new_group_warmup: The warmup of a group that is added during the run.
        total_steps: The run's length, in place of the one found from the Trainer.
        on_change: What to do when a run is resumed with other settings: "follow" the new ones, "smooth" the way to
            them, "keep" the saved ones, or "restart" the schedule over the rest of the run. By default the new
            settings are followed, with a warning.
        log: Whether the value goes to the loggers, the progress bar and callback_metrics.
        peak: The peak of the highest group, in place of the optimizer's own. The others keep their ratio to it.
            With "auto" or an `AutoPeak`, the fit searches for it before it trains.
        replace_scheduler: Drop the scheduler that the module returns for the optimizer.
            Without it, that is kept if no schedule is given, and refused otherwise.
        budget: The run's length in samples, tokens or time, such as "10B tokens". The schedule then follows that.
        scale_file: A file or URL. A number that is written there during the run multiplies the value.

    Raises:
        TypeError: If `schedule`, `plateau` or `cooldown` is the wrong kind of object.
        ValueError: If an argument is not valid, or contradicts another.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import Cosine, ScheduleCallback
        >>> from lightning_lr.demo import DemoModel
        >>> rule = ScheduleCallback(Cosine(warmup="1ep"))
        >>> trainer = Trainer(max_epochs=3, callbacks=[rule], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(DemoModel())
        >>> rule.events
        [{'kind': 'warmup_end', 'step': 8, 'epoch': 1, 'value': 0.01}]
    """

    def __init__(
        self,
        schedule: Schedule | LearningRateDecay | SchedulerFactory | None = None,
        *,
        plateau: Plateau | None = None,
        cooldown: Cooldown | None = None,
        interval: Interval | None = None,
        optimizer: int | None = None,
        groups: GroupSelection = None,
        hyperparameter: str = "lr",
        new_group_warmup: Length = 0,
        total_steps: int | float | None = None,
        on_change: OnChange | None = None,
        log: bool = True,
        peak: float | Literal["auto"] | AutoPeak | None = None,
        replace_scheduler: bool = False,
        budget: str | Budget | None = None,
        scale_file: str | os.PathLike[str] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name in DEFAULTS}
        self._spec = RuleSpec.of(arguments)
        self._post_init()

    def _post_init(self) -> None:
        """Finish the construction. A subclass overrides this, so that it need not repeat the arguments."""

    @property
    def _rule(self) -> Rule:
        return self._spec.rule

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={shown(value)!r}" for name, value in self._spec.options.items())
        return f"{type(self).__name__}({arguments})"

    @property
    def schedule(self) -> Schedule:
        """The curve. A drop-in class shows as the schedule that it stands for."""
        return self._rule.schedule

    @property
    def plateau(self) -> Plateau | None:
        """The plateau rule, if there is one."""
        return self._rule.plateau

    @property
    def cooldown(self) -> Cooldown | None:
        """The cooldown, if there is one."""
        return self._rule.cooldown

    @property
    def budget(self) -> Budget | None:
        """The budget, if one was given."""
        return self._rule.budget


DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(RuleOptions).parameters.items()}


class HelperOptions(TypedDict, total=False):
    """The types of the options that `with_schedule` passes on."""

    plateau: Plateau | None
    cooldown: Cooldown | None
    interval: Interval | None
    groups: GroupSelection
    hyperparameter: str
    new_group_warmup: Length
    total_steps: int | float | None
    on_change: OnChange | None
    log: bool
    peak: float | Literal["auto"] | AutoPeak | None
    replace_scheduler: bool
    budget: str | Budget | None
    scale_file: str | os.PathLike[str] | None
