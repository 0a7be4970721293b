"""What has happened to one rule so far. `codec.py` says how it is saved."""

from dataclasses import dataclass, field, replace
from typing import Any

from lightning_lr.control.adjustments import Adjustments
from lightning_lr.control.adjustments.base import Turn
from lightning_lr.control.adjustments.cooling import Cooling
from lightning_lr.control.adjustments.restart import Restart
from lightning_lr.control.baseline import Baseline
from lightning_lr.control.history import Event, History, first_value
from lightning_lr.control.plan import Group, Place, Plan
from lightning_lr.control.plateau import Plateau, Readings
from lightning_lr.control.progress import Progress
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.run import Run


@dataclass
class State:
    """The state of one rule. Once a `Controller` has it, nothing else reads or writes it."""

    hyperparameter: str
    groups: list[Group]
    progress: Progress = field(default_factory=Progress)
    warmed_up: bool = False
    kept_warmup: float | None = None  # The length of a warmup that had ended when the plan changed.
    readings: Readings = field(default_factory=Readings)
    history: History = field(default_factory=History)
    adjustments: Adjustments = field(default_factory=Adjustments)

    @property
    def origin(self) -> Progress:
        """The progress at which the curve starts."""
        restart = self.adjustments.get(Restart)
        return restart.origin if restart else Progress()

    def baseline(self, plan: Plan) -> Baseline:
        return Baseline(plan, self.groups, self.kept_warmup, self.origin, is_rate=self.hyperparameter == "lr")

    def record(self, kind: str, **details: Any) -> Event:
        event = {"kind": kind, "step": self.progress.step, "epoch": self.progress.epoch, **details}
        event |= {"consumed": self.progress.consumed} if self.progress.consumed else {}
        self.history.add(event)
        return event

    def begin_cooldown(self, cooling: Cooling, reason: str) -> Event:
        self.adjustments = self.adjustments.including(cooling)
        unit = cooling.unit if cooling.second is None else "seconds"
        value = first_value(cooling.start_values.values()) * self.adjustments.factor_on_top(
            Turn.COOLDOWN, self.progress
        )
        return self.record("cooldown_start", length=cooling.length, unit=unit, value=value, reason=reason)


@dataclass
class SavedRule:
    """A rule as a checkpoint holds it. The plan stays in its dict form, since its classes may not be defined here.

    The methods that change it prepare a resume. Call them before a `Controller` takes its state over.
    """

    schedule: dict[str, Any]
    plateau: dict[str, Any] | None
    run: Run
    state: State
    warmup: float  # The curve's warmup and length, in ticks.
    length: float | None
    values: dict[Place, float]  # What the next update would have used.
    curve_values: dict[Place, float]  # The same without the adjustments that stay on top of a smoothing.
    is_foreign: bool = False
    peak: float | None = None  # These two are the plan's.

    def plan_with(self, schedule: Schedule, plateau: Plateau | None) -> Plan:
        """Return the saved plan, given its schedule and its plateau rule as objects."""
        return Plan(schedule, plateau, self.run, self.is_foreign, self.peak)

    @property
    def tick(self) -> float:
        return self.state.progress.tick(self.run.interval)

    @property
    def cooling(self) -> Cooling | None:
        return self.state.adjustments.get(Cooling)

    def start_values(self, turn: Turn) -> dict[Place, float]:
        """Return the values that a restart or a cooldown starts from."""
        factor = self.state.adjustments.factor_on_top(turn, self.state.progress)
        return {place: value / factor for place, value in self.values.items()}

    def move_to(self, progress: Progress) -> None:
        self.state.progress = progress

    def begin_cooldown(self, cooling: Cooling, reason: str) -> Event:
        return self.state.begin_cooldown(cooling, reason)

    def leave_cooldown(self) -> None:
        self.state.adjustments = self.state.adjustments.without(Cooling)

    def reopen_plateau(self) -> None:
        """Let a plateau rule that has ended the run count readings again."""
        self.state.readings.exhausted = False

    def add_values(self, held: dict[Place, float]) -> None:
        """Let groups that the saved rule did not own start from the values that they hold."""
        self.values = held | self.values
        self.curve_values = held | self.curve_values
        if (cooling := self.cooling) is not None:
            cooling = replace(cooling, start_values=held | cooling.start_values)
            self.state.adjustments = self.state.adjustments.including(cooling)
