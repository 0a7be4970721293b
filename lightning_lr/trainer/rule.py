"""The callback's options, checked once."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_lr.compat.base import EpochArgument, Translation
from lightning_lr.control import units
from lightning_lr.control.auto_peak import AutoPeak, as_peak
from lightning_lr.control.budget import Budget, as_budget
from lightning_lr.control.controller import Controller
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plan import Plan
from lightning_lr.control.plateau import Plateau
from lightning_lr.optim.binding import normalize_hyperparameter, normalize_selection
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule, as_schedule
from lightning_lr.schedules.choices import Interval, OnChange
from lightning_lr.schedules.decays import Constant
from lightning_lr.schedules.lengths import BUDGET_UNITS, Length, normalize, parse
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.value import as_value
from lightning_lr.trainer.checkpoint import KEY_PREFIX

if TYPE_CHECKING:
    SchedulerFactory: TypeAlias = Callable[[Optimizer], Any]  # timm's schedulers have a base class of their own.
else:  # LightningCLI finds the classes that it may build from this type.
    SchedulerFactory = Callable[[Optimizer], LRScheduler]


@dataclass(frozen=True)
class Rule:
    schedule: Schedule
    plateau: Plateau | None
    cooldown: Cooldown | None
    interval: str
    optimizer: int | None
    groups: tuple[int | str, ...] | None
    hyperparameter: str
    new_group_warmup: Length
    total_steps: int | None
    on_change: str
    log: bool
    peak: float | None
    auto_peak: AutoPeak | None
    replace_scheduler: bool
    budget: Budget | None
    scale_file: str | None = field(repr=False)
    is_foreign: bool  # The schedule stands for another library's scheduler.
    expects_change: bool  # `on_change` was given.
    states_interval: bool  # The user or the scheduler has said what plain numbers count.
    epoch_argument: EpochArgument
    is_kept: bool = False  # It follows the module's own scheduler, and takes that as it is.
    plateau_timing: tuple[str, int] | None = None  # The interval and the frequency of the module's plateau scheduler.

    def __post_init__(self) -> None:
        budget = self.budget
        cooldown = self.cooldown
        if self.auto_peak is not None and not self.sets_rate:
            raise ValueError(f'peak="auto" searches for a rate: give the peak of {self.hyperparameter} as a number.')
        if budget is not None and (self.interval != "step" or self.total_steps is not None):
            raise ValueError('budget= already gives the length of the run: leave total_steps and interval="epoch" out.')
        if budget is not None and type(self.schedule).__module__.startswith("lightning_lr.compat"):
            raise ValueError(
                "Another library's scheduler counts steps, so it cannot follow budget=: use a native schedule."
            )
        if cooldown is not None and cooldown.when != "deadline" and budget is None:
            if unit := BUDGET_UNITS.get(parse(cooldown.length).unit):
                raise ValueError(
                    f"The cooldown's length={cooldown.length!r} is in {unit}s: give a budget= in that unit, or the "
                    'length in steps. For the end of max_time, use when="deadline".'
                )

    @property
    def sets_rate(self) -> bool:
        return self.hyperparameter == "lr"

    @property
    def may_end_the_run(self) -> bool:
        has_last_cut = self.plateau is not None and self.plateau.max_cuts is not None
        return has_last_cut or self.cooldown is not None or self.budget is not None

    def plan(self, run: Run) -> Plan:
        return Plan(self.schedule, self.plateau, run, self.is_foreign, self.peak if self.is_foreign else None)

    def check_numbers(self, controller: Controller, limits: Run, max_epochs: int | None = None) -> None:
        """Refuse a schedule whose arguments have two meanings in a run with these limits."""
        findings = controller.baseline.span.findings
        if findings.errors:
            raise ValueError(findings.errors[0])
        if doubt := self._doubt_of_the_unit(controller, limits, max_epochs):
            raise ValueError(doubt)

    def _doubt_of_the_unit(self, controller: Controller, limits: Run, max_epochs: int | None) -> str | None:
        if self.interval == "epoch":
            return units.meant_for_steps(controller, limits.total_steps, max_epochs or limits.total_epochs)
        steps_are_epochs = [size for _, size in limits.epoch_sizes] == [1]
        if self.states_interval or limits.budget is not None or steps_are_epochs:
            return None
        counts = controller.baseline.span.findings.counts
        epochs = limits.total_epochs
        fits_as_epochs = epochs is None or max(counts, default=0) <= epochs
        if self.epoch_argument == "given" or (self.epoch_argument == "default" and fits_as_epochs):
            return f"This scheduler's warmup_epochs would count steps here. {units.SAY_THE_INTERVAL}"
        return units.meant_for_epochs(controller, limits.total_steps, epochs) if self.sets_rate else None

    def cools_on(self, when: str) -> bool:
        return self.cooldown is not None and self.cooldown.when == when

    def state_key(self, optimizer: int | None) -> str:
        """Return the key of the rule's state. It names what the rule owns, since the plan may change between runs."""
        owned = {
            "hyperparameter": None if self.sets_rate else self.hyperparameter,
            "optimizer": optimizer,
            "groups": self.groups,
        }
        named = {name: value for name, value in owned.items() if value is not None}
        return f"{KEY_PREFIX}{named or ''}"

    def overlaps(self, other: "Rule") -> bool:
        same_optimizer = None in (self.optimizer, other.optimizer) or self.optimizer == other.optimizer
        same_groups = self.groups is None or other.groups is None or bool(set(self.groups) & set(other.groups))
        return self.hyperparameter == other.hyperparameter and same_optimizer and same_groups

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Rule":
        """Check a full set of options."""
        given = options["schedule"]
        if isinstance(given, Translation):
            translation = given
        else:
            translation = Translation(Constant() if given is None else as_schedule(given))
        optimizer = options["optimizer"]
        total = options["total_steps"]
        peak = as_peak(options["peak"])
        on_change = options["on_change"]
        if options["groups"] is not None and translation.groups is not None:
            raise ValueError("Both groups= and scheduler_groups= were given: keep one of them.")
        return cls(
            schedule=translation.schedule,
            plateau=_plateau(as_value(Plateau, options["plateau"]), translation.plateau),
            cooldown=as_value(Cooldown, options["cooldown"]),
            interval=_interval(options["interval"], translation.interval, getattr(given, "_interval", "step")),
            optimizer=None if optimizer is None else checks.whole_number("optimizer", optimizer),
            groups=normalize_selection(translation.groups if options["groups"] is None else options["groups"]),
            hyperparameter=normalize_hyperparameter(options["hyperparameter"]),
            new_group_warmup=normalize("new_group_warmup", options["new_group_warmup"]),
            total_steps=None if total in (None, -1) else checks.whole_number("total_steps", total, at_least=1),
            on_change=checks.choice("on_change", "follow" if on_change is None else on_change, OnChange),
            log=checks.flag("log", options["log"]),
            peak=None if isinstance(peak, AutoPeak) else peak,
            auto_peak=peak if isinstance(peak, AutoPeak) else None,
            replace_scheduler=checks.flag("replace_scheduler", options["replace_scheduler"]),
            budget=as_budget(options["budget"]),
            scale_file=None if options["scale_file"] is None else _path(options["scale_file"]),
            is_foreign=isinstance(given, Translation) or hasattr(given, "_as_schedule"),
            expects_change=on_change is not None,
            states_interval=options["interval"] is not None or translation.interval is not None,
            epoch_argument=translation.epoch_argument,
        )


def searched_among(rules: Sequence[Rule]) -> list[bool]:
    """Say of each rule whether a search sets its peak: those with `peak="auto"`, or else all rules on the rate."""
    any_auto = any(rule.auto_peak for rule in rules)
    return [rule.auto_peak is not None if any_auto else rule.sets_rate for rule in rules]


def _path(given: object) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise ValueError(f"scale_file={checks.brief(given)} is not valid: give a path or a URL.")
    return str(os.fspath(given))


def _interval(given: str | None, decided: str | None, usual: str) -> str:
    if given is None:
        return decided or usual
    interval: str = checks.choice("interval", given, Interval)
    if decided not in (None, interval):
        raise ValueError(
            f"interval={interval!r} contradicts the scheduler, which counts {decided}s (for timm, t_in_epochs "
            "decides that). Leave interval out."
        )
    return interval


def _plateau(given: Plateau | None, own: Plateau | None) -> Plateau | None:
    """Combine the user's plateau rule, which names the metric, with the one that a scheduler brings."""
    if own is None:
        return given
    if given is None:
        raise ValueError('This scheduler needs a metric: name it with plateau=Plateau("val_loss").')
    for name in {"mode", "factor", "patience", "threshold", *own._arguments}:
        own_value = (own.mode or "min") if name == "mode" else getattr(own, name)
        if name in given._arguments and getattr(given, name) != own_value:
            raise ValueError(
                f"Plateau's {name}={getattr(given, name)!r} contradicts the scheduler's config, which gives "
                f"{own_value!r}. Give Plateau only the metric's name."
            )
    return type(own)(**own._arguments | given._arguments)
