"""What has happened to one rule so far. `codec.py` says how it is saved."""

from dataclasses import dataclass, field
from typing import Any

from lightning_lr.control.adjustments.cooling import Cooling
from lightning_lr.control.adjustments.group_warmups import GroupWarmups
from lightning_lr.control.adjustments.manual_scale import ManualScale
from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.adjustments.restart import Restart
from lightning_lr.control.adjustments.smoothing import Smoothing
from lightning_lr.control.history import Event, History, first_value
from lightning_lr.control.plan import Baseline, Group, Place, Plan
from lightning_lr.control.plateau import Readings
from lightning_lr.control.progress import Progress
from lightning_lr.schedules.run import Run


@dataclass
class State:
    hyperparameter: str
    groups: list[Group]
    progress: Progress = field(default_factory=Progress)
    warmed_up: bool = False
    kept_warmup: float | None = None  # The length of a warmup that had ended when the plan changed.
    readings: Readings = field(default_factory=Readings)
    history: History = field(default_factory=History)
    # The adjustments, in the order in which they apply.
    restart: Restart | None = None
    smoothing: Smoothing | None = None
    group_warmups: GroupWarmups | None = None
    cuts: PlateauCuts | None = None
    cooling: Cooling | None = None
    scale: ManualScale | None = None
    recovery: Recovery | None = None

    def baseline(self, plan: Plan) -> Baseline:
        return Baseline(plan, self.groups, self.kept_warmup, self.restart.origin if self.restart else None)

    def record(self, kind: str, **details: Any) -> Event:
        event = {"kind": kind, "step": self.progress.step, "epoch": self.progress.epoch, **details}
        event |= {"consumed": self.progress.consumed} if self.progress.consumed else {}
        self.history.add(event)
        return event

    @property
    def manual_scale(self) -> float:
        return self.scale.factor_at(self.progress) if self.scale else 1.0

    @property
    def scale_in_use(self) -> float:
        """The factors that apply to everything else, a cooldown included."""
        return self.manual_scale * (self.recovery.scale if self.recovery else 1.0)

    def begin_cooldown(self, cooling: Cooling, reason: str) -> Event:
        self.cooling = cooling
        unit = cooling.unit if cooling.second is None else "seconds"
        value = first_value(cooling.start_values.values()) * self.scale_in_use
        return self.record("cooldown_start", length=cooling.length, unit=unit, value=value, reason=reason)


@dataclass
class SavedRule:
    """A rule as a checkpoint has it. The plan stays in its dict form, since its classes may not be defined here."""

    schedule: dict[str, Any]
    plateau: dict[str, Any] | None
    run: Run
    state: State
    warmup: float  # The curve's warmup and length, in ticks.
    length: float | None
    values: dict[Place, float]  # What the next update would have used.
    uncut_values: dict[Place, float]  # The same before plateau cuts, any cooldown, the manual scale and rewinds.

    @property
    def tick(self) -> float:
        return self.state.progress.tick(self.run.interval)

    @property
    def unscaled_values(self) -> dict[Place, float]:
        return {place: value / self.state.scale_in_use for place, value in self.values.items()}
