"""`ScheduledLR`: the controller behind torch's scheduler protocol."""

import numbers
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_lr.control.controller import Controller, Plan
from lightning_lr.control.history import Event
from lightning_lr.control.plateau import Plateau
from lightning_lr.control.resume import ON_CHANGE, resume
from lightning_lr.control.state import Group, State
from lightning_lr.optim.binding import Binding, GroupSelection, tidy_hyperparameter, tidy_selection
from lightning_lr.optim.slots import held
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule, as_schedule, plain_run
from lightning_lr.schedules.value import as_value


class ScheduledLR(LRScheduler):
    """A schedule for plain loops, Fabric and other trainers. Call `step()` after each optimizer step.

    Args:
        optimizer: Each group's `initial_lr`, or else its `lr`, is its peak.
        schedule: The curve.
        total_steps: The run's length, for schedules that need it.
        steps_per_epoch: For lengths given in epochs.
        plateau: A plateau rule, fed through `observe`.
        groups: The groups to schedule, by name or index. By default all.
        hyperparameter: The key of the groups to schedule.
        on_change: What follows when loaded state has another plan: "follow", "smooth" or "keep".
    """

    last_epoch: int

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
        on_change: str = "follow",
    ) -> None:
        # The base constructor is left out: it only patches the optimizer to warn of the order of calls.
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer={checks.brief(optimizer)} is not an optimizer: it comes first.")
        total = None if total_steps is None else checks.whole_number("total_steps", total_steps)
        self.optimizer, self.last_epoch = optimizer, 0
        self._plan = Plan(as_schedule(schedule), as_value(Plateau, plateau), plain_run(total, steps_per_epoch))
        self._on_change = checks.choice("on_change", on_change, ON_CHANGE)
        self._binding = Binding([optimizer], tidy_hyperparameter(hyperparameter), None, tidy_selection(groups))
        launched = self._adopt_new_groups()
        if self._binding.missing():
            raise ValueError(self._binding.describe_missing())
        self._controller = Controller(self._plan, self._plan.new_state(self._binding.hyperparameter, launched))
        for note in self._controller.notes:
            checks.warn(note)
        self._write()

    def _adopt_new_groups(self) -> list[Group]:
        known = len(self._binding.slots)
        for slot in self._binding.adopt_new_groups():
            if slot.key == "lr":
                initial = slot.group.setdefault("initial_lr", slot.launched)
                slot.launched = slot.base = checks.number("initial_lr", initial)
        return self._binding.records(known)

    def step(self, epoch: int | None = None) -> None:
        """Move on by one step, or to the step given, and write the rates."""
        tick = self.last_epoch = self.last_epoch + 1 if epoch is None else self._checked(epoch)
        groups = self.optimizer.param_groups
        if not self._quick_from <= tick < self._quick_until or len(groups) != self._quick_groups:
            self._write()
        elif self._quick_groups == 1:
            groups[0]["lr"] = self._factor(tick) * self._weights[0]
        else:
            factor = self._factor(tick)
            for group, weight in zip(groups, self._weights):  # noqa: B905 (checked above, and `strict` is slow)
                group["lr"] = factor * weight

    def _checked(self, step: Any) -> Any:
        """A fraction is a position between epochs, unless it looks like the habit of `ReduceLROnPlateau`."""
        if isinstance(step, numbers.Integral):
            return checks.whole_number("step", int(step))
        if self._plan.plateau is not None:
            raise ValueError(f"step({checks.brief(step)}) takes a step's number. Give a metric to observe() instead.")
        return checks.number("step", step)

    def _write(self) -> None:
        """The full way to the values. It also finds how long `step` can go on without it."""
        controller, binding = self._caught_up(), self._binding
        if binding.has_new_groups():
            for group in self._adopt_new_groups():
                controller.join(group)
        binding.write(controller.values())
        until, factor = controller.shortcut()
        self._factor: Any = factor
        self._quick_from = self.last_epoch
        self._quick_until = until if binding.simple and binding.hyperparameter == "lr" else 0
        self._quick_groups, self._weights = len(controller.peaks), controller.weights

    def _caught_up(self) -> Controller:
        self._controller.advance(self.last_epoch)
        return self._controller

    def observe(self, metric: float) -> None:
        """Give the plateau rule a reading. With several processes, give each the same one."""
        controller = self._caught_up()
        if controller.plan.plateau is None:
            raise ValueError("observe() feeds a plateau rule, and there is none: pass plateau=Plateau(...).")
        try:
            reading = float(metric)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"The metric {checks.brief(metric)} is not a scalar: give one number.") from None
        if waited := controller.read(reading):
            controller.cut(reading, waited)
            self._write()

    @property
    def events(self) -> list[Event]:
        """Plain records of what moved the rate."""
        return list(self._caught_up().state.history.events)

    @property
    def base_lrs(self) -> list[float]:  # type: ignore[override]
        return list(self._controller.peaks)

    def get_lr(self) -> list[float]:  # type: ignore[override]
        """The value of every group of the optimizer at this step. It may be called at any time."""
        binding = self._binding
        values = dict(zip((slot.index for slot in binding.slots), self._caught_up().values(), strict=True))
        return [
            values[index] if index in values else float(held(group, binding.hyperparameter))
            for index, group in enumerate(self.optimizer.param_groups)
        ]

    def get_last_lr(self) -> list[float]:  # type: ignore[override]
        return self.get_lr()

    @property
    def _last_lr(self) -> list[float]:  # type: ignore[override]
        return self.get_lr()

    def _initial_step(self) -> None:
        """`SequentialLR` starts its first scheduler with this, and each later one with `_update_lr(0)`."""
        self.step()

    def _update_lr(self, epoch: int | None = None) -> None:
        self.step(epoch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_factor": None, "_quick_until": 0}

    def state_dict(self) -> dict[str, Any]:
        return self._caught_up().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from saved state, and write the rates."""
        saved = State.from_dict(state_dict)
        self._adopt_new_groups()
        self._controller, change = resume(self._plan, self._binding.records(), saved, self._on_change)
        if change:
            checks.warn(change)
        self.last_epoch = saved.step  # type: ignore[assignment]
        self._write()
