"""`ScheduledLR`, which offers a rule as one of torch's schedulers."""

import numbers
from dataclasses import asdict, replace
from typing import Any, SupportsFloat

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_lr.control import codec
from lightning_lr.control.adjustments.base import Turn
from lightning_lr.control.controller import Controller
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.describe import plan_warnings
from lightning_lr.control.history import Event
from lightning_lr.control.plan import Plan
from lightning_lr.control.plateau import Plateau
from lightning_lr.control.progress import Progress
from lightning_lr.control.state import SavedRule
from lightning_lr.optim.binding import Binding, GroupSelection, normalize_hyperparameter, normalize_selection
from lightning_lr.optim.engine import Engine
from lightning_lr.optim.pace import SEVERAL, UpdateCounter
from lightning_lr.optim.slots import Slot, held
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule, as_schedule, plain_run
from lightning_lr.schedules.choices import OnChange
from lightning_lr.schedules.run import Run, converting_to_steps
from lightning_lr.schedules.value import PICKLED, KeepsCode, as_value
from lightning_lr.upgrades.pickles import upgrade_scheduler

_INNER = ("_plan", "_on_change", "_cooldown", "_engine", "_progress", "_group_count", "_counter")


class ScheduledLR(KeepsCode, LRScheduler):
    """A schedule for plain loops, Fabric and other trainers. Call `step()` after each optimizer step.

    Args:
        optimizer: Each group's `initial_lr`, or else its `lr`, is its peak.
        schedule: The curve.
        total_steps: The run's length, for schedules that need it.
        steps_per_epoch: For lengths given in epochs.
        plateau: A plateau rule, fed through `observe`. After its `max_cuts`, a stall is a "plateau_stop" in `events`.
        groups: The groups to schedule, by name or index. By default all.
        hyperparameter: The key of the groups to schedule.
        on_change: What follows when loaded state has another plan: "follow", "smooth", "keep" or "restart".
            By default the new plan is followed, with a warning.
        cooldown: A closing fall, on `start_cooldown()`, a plateau or loading state. Your loop must stop by itself.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> import torch
        >>> from lightning_lr import Linear, ScheduledLR
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> scheduler = ScheduledLR(optimizer, Linear(), total_steps=4)
        >>> optimizer.step()
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.75]
    """

    _is_drop_in = False  # Such a class keeps the original's rates, and is stepped as often as the original was.

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule,
        *,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
        plateau: Plateau | None = None,
        groups: GroupSelection = None,
        hyperparameter: str = "lr",
        on_change: OnChange | None = None,
        cooldown: Cooldown | None = None,
    ) -> None:
        # The base constructor is left out: it only patches the optimizer to warn of the order of calls.
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer={checks.brief(optimizer)} is not an optimizer: it comes first.")
        total = None if total_steps in (None, -1) else checks.whole_number("total_steps", total_steps)
        self.optimizer = optimizer
        run = plain_run(total, steps_per_epoch)
        self._plan = Plan(as_schedule(schedule), as_value(Plateau, plateau), run, self._is_drop_in)
        if self._plan.plateau is not None and self._plan.plateau.restore_best:
            raise ValueError("restore_best needs the model, which ScheduledLR does not have: use ScheduleCallback.")
        self._on_change = None if on_change is None else checks.choice("on_change", on_change, OnChange)
        self._cooldown = cooldown = as_value(Cooldown, cooldown)
        if cooldown is not None:
            if cooldown.when == "deadline" or cooldown.trigger_file is not None:
                raise ValueError("A deadline and a trigger_file need a Trainer: call start_cooldown() from your loop.")
            if cooldown.when == "plateau" and plateau is None:
                raise ValueError('Cooldown(when="plateau") needs a plateau rule: pass plateau=Plateau(...) too.')
            with converting_to_steps(cooldown):
                cooldown._steps(self._plan.run, 0)
        binding = Binding([optimizer], normalize_hyperparameter(hyperparameter), None, normalize_selection(groups))
        if binding.missing():
            raise ValueError(binding.describe_missing())
        self._start(Engine(self._plan, binding, Progress()))
        for warning in plan_warnings(self._engine.controller):
            checks.warn(warning)
        self._take_over(binding.slots)
        self._count_updates(watching=not self._is_drop_in)

    def _start(self, engine: Engine) -> None:
        self._engine = engine
        self._progress = replace(engine.controller.progress)  # The controller is told of it in `_caught_up`.
        self._group_count = len(self.optimizer.param_groups)

    def _count_updates(self, *, watching: bool) -> None:
        self._counter = UpdateCounter(self.optimizer, self._plan, watching=watching)

    def _take_over(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.set_initial_lr()
        self._group_count = len(self.optimizer.param_groups)
        self._caught_up().write()

    @property
    def last_epoch(self) -> int:
        """The number of steps so far, under torch's name for it."""
        return self._progress.step  # type: ignore[return-value]

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        self._progress.step = step
        self._counter.watching = False  # Whoever sets the step keeps count, as `SequentialLR` does.

    def step(self, epoch: int | None = None) -> None:
        """Move on by one step, and write the rates.

        Args:
            epoch: The step to move to instead, under torch's name for it.
        """
        engine = self._engine
        progress = self._progress
        if epoch is None:
            if self._counter.updates >= SEVERAL:
                self._counter.warn()
            progress.step += 1
            self._counter.updates = 0
        else:
            self.last_epoch = self._checked(epoch)
        if len(self.optimizer.param_groups) != self._group_count:
            self._caught_up().join_new_groups()
            self._take_over(engine.binding.slots)
        engine.binding.write(engine.controller.values(progress))

    def _caught_up(self) -> Engine:
        """Tell the controller of the steps so far, and return the engine. `step` itself need not record events."""
        self._engine.controller.advance(replace(self._progress))
        return self._engine

    def _checked(self, step: Any) -> Any:
        """Check a step number. A fraction is allowed, unless it looks like a metric meant for the plateau rule."""
        if isinstance(step, numbers.Integral):
            return checks.whole_number("step", int(step))
        if self._plan.plateau is not None:
            raise ValueError(f"step({checks.brief(step)}) takes a step's number. Give a metric to observe() instead.")
        return checks.number("step", step)

    def observe(self, metric: SupportsFloat) -> None:
        """Give the plateau rule a reading.

        Args:
            metric: One number, such as the validation loss. With several processes, give each the same one.

        Raises:
            ValueError: If there is no plateau rule, or the metric is not one number.
        """
        controller = self._engine.controller
        if controller.plan.plateau is None:
            raise ValueError("observe() feeds a plateau rule, and there is none: pass plateau=Plateau(...).")
        try:
            reading = float(metric)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"The metric {checks.brief(metric)} is not a scalar: give one number.") from None
        cools = self._cooldown is not None and self._cooldown.when == "plateau"
        decision = self._caught_up().controller.observe(reading, cools=cools)
        if decision.doubt is not None:
            checks.warn(decision.doubt)
        if decision.cooldown_reason is not None:
            self._cool(controller, decision.cooldown_reason, self.last_epoch)
        if decision.stalled:
            self._engine.write()

    def set_scale(self, factor: float, over: int = 0) -> None:
        """Multiply the curve by a factor from the next update on. `set_scale(1)` undoes it.

        Args:
            factor: Any positive number. With several processes, give each the same one.
            over: The steps in which to get there, in a straight line.
        """
        self._caught_up().controller.set_scale(
            checks.number("factor", factor, above=0), checks.whole_number("over", over)
        )
        self._engine.write()

    def start_cooldown(self) -> None:
        """Start the cooldown at the next update, unless it has started.

        Raises:
            ValueError: If there is no `Cooldown(when="request")`.
        """
        if self._cooldown is None or self._cooldown.when != "request":
            raise ValueError('start_cooldown() needs a cooldown to start: pass cooldown=Cooldown(..., when="request").')
        self._cool(self._caught_up().controller, "on request", self.last_epoch)
        self._engine.write()

    def _cool(self, rule: Controller | SavedRule, reason: str, step: float) -> None:
        if self._cooldown is not None and rule.cooling is None:
            length = self._cooldown._steps(self._plan.run, int(step))
            rule.begin_cooldown(self._cooldown._from(rule.start_values(Turn.COOLDOWN), step, length), reason)

    @property
    def events(self) -> list[Event]:
        """Plain records of what moved the rate."""
        return self._caught_up().controller.events

    @property
    def base_lrs(self) -> list[float]:  # type: ignore[override]
        """The peak of each scheduled group."""
        return list(self._engine.controller.baseline.peaks)

    def get_lr(self) -> list[float]:  # type: ignore[override]
        """Return the value of every group of the optimizer at this step. It may be called at any time."""
        binding = self._engine.binding
        values = dict(
            zip((s.index for s in binding.slots), self._engine.controller.values(self._progress), strict=True)
        )
        return [
            values[index] if index in values else float(held(group, binding.hyperparameter))
            for index, group in enumerate(self.optimizer.param_groups)
        ]

    def get_last_lr(self) -> list[float]:  # type: ignore[override]
        """Return the same as `get_lr()`."""
        return self.get_lr()

    @property
    def _last_lr(self) -> list[float]:  # type: ignore[override]
        return self.get_lr()

    def _initial_step(self) -> None:
        """Take the first step. `SequentialLR` calls this on its first scheduler, and `_update_lr(0)` on later ones."""
        self.step()

    def _update_lr(self, epoch: int | None = None) -> None:
        self.step(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the plan and the progress, in plain values."""
        step = max(self._progress.step, 0)  # `SequentialLR` keeps a scheduler at -1 until its turn.
        return codec.encode(self._caught_up().controller.saved(replace(self._progress, step=step)))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from saved state, and write the rates.

        Args:
            state_dict: What `state_dict()` returned, in this release or an earlier one.

        Raises:
            ValueError: If the state is damaged, or from a later release. Nothing has changed then.
        """
        saved = codec.decode(state_dict)
        binding = self._engine.binding
        if saved.run.budget is not None and self._on_change == "keep":
            raise ValueError("This state follows a budget, which needs ScheduleCallback.")
        if self._cooldown is not None and self._cooldown.when == "resume":
            self._cool(saved, "at the resume", saved.state.progress.step)
        added = binding.adopt_new_groups()
        self._start(Engine(self._plan, binding, saved.state.progress, saved, self._on_change or "follow"))
        if self._engine.change_of_plan and (self._on_change is None or self._is_drop_in):
            checks.warn(self._engine.change_of_plan)
        self._take_over(added)

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments and the saved state. A pickle holds no inner object, so those are free to change."""
        controller = self._caught_up().controller
        binding = self._engine.binding
        run = self._plan.run
        pickled = {
            "schedule": self._plan.schedule,
            "plateau": self._plan.plateau,
            "run": asdict(run),
            "groups": binding.selection,
            "on_change": self._on_change,
            "cooldown": self._cooldown,
            "in_use": [controller.plan.schedule, controller.plan.plateau],
            "state": ScheduledLR.state_dict(self),
            "watching": self._counter.watching,
        }
        return {name: value for name, value in vars(self).items() if name not in _INNER} | {PICKLED: pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if PICKLED in state else upgrade_scheduler(state))
        pickled = vars(self).pop(PICKLED)
        self._plan = Plan(pickled["schedule"], pickled["plateau"], Run(**pickled["run"]), self._is_drop_in)
        self._on_change = pickled["on_change"]
        self._cooldown = pickled["cooldown"]
        saved = codec.decode(pickled["state"])
        (schedule, plateau) = pickled["in_use"]
        binding = Binding([self.optimizer], saved.state.hyperparameter, None, pickled["groups"])
        binding.set_launched(saved.state.groups)
        # As late groups, all keep their saved peaks, and one that was added since the last step joins now.
        places = [slot.place for slot in binding.slots]
        self._start(
            Engine(
                Plan(schedule, plateau, saved.run, self._is_drop_in), binding, saved.state.progress, saved, late=places
            )
        )
        self._count_updates(watching=pickled["watching"])
