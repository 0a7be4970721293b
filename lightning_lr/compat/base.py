"""What the drop-in classes share, and how the callback learns their plan."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from torch.optim import Optimizer

from lightning_lr.compat.replay import USUAL_SETTINGS, StandIn
from lightning_lr.control.plateau import Plateau
from lightning_lr.optim.binding import GroupSelection, normalize_selection
from lightning_lr.optim.scheduler import ScheduledLR
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.span import Span
from lightning_lr.schedules.value import PICKLED, plain
from lightning_lr.upgrades.pickles import upgrade_scheduler

EpochArgument = Literal["given", "default"] | None
"""Whether a class counts the steps of an argument that is named for epochs, and whether the user gave that."""


@dataclass(frozen=True)
class Translation:
    schedule: Schedule
    plateau: Plateau | None = None
    groups: GroupSelection = None
    interval: str | None = None  # Set where the class's arguments decide it.
    epoch_argument: EpochArgument = None

    def __repr__(self) -> str:
        return repr(self.schedule)


class Probe(StandIn):
    """Given to a factory in place of the optimizer, which does not exist yet."""

    def __init__(self) -> None:
        super().__init__([{"lr": 1.0, **USUAL_SETTINGS}])


class FixedList(list[Any]):
    """A change to a plain copy would be ignored."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("This list cannot be changed in place: assign a new list to the attribute.")

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class DropIn(ScheduledLR):
    """Base of the drop-in schedulers. Each argument is an attribute, and assigning to it changes the curve.

    As in the originals, loaded state brings its own settings.
    """

    _is_drop_in = True

    def __init__(self, optimizer: Optimizer, settings: dict[str, Any], last_epoch: int = -1) -> None:
        for name in ("get_lr", "_get_lr"):
            if hasattr(self, name) and not getattr(type(self), name).__module__.startswith("lightning_lr."):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}(), which a drop-in class does not call. Subclass "
                    "lightning_lr.Schedule, or torch's LRScheduler and give it to ScheduleCallback."
                )
        self._translation = translation = self._translate(**settings)
        self._settings = copy.deepcopy(settings)
        for name in settings:
            vars(self).pop(name, None)  # A subclass may have stored it already.
        if isinstance(optimizer, Probe):
            return
        schedule = translation.schedule
        plateau = translation.plateau
        groups = translation.groups
        super().__init__(optimizer, schedule, plateau=plateau, groups=groups, on_change="keep")
        if last_epoch != -1:
            ScheduledLR.step(self, checks.whole_number("last_epoch", last_epoch) + 1)

    def _translate(self, *args: Any, **settings: Any) -> Translation:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_settings", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = self._settings[name]
        return FixedList(value) if isinstance(value, list) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("get_lr", "_get_lr"):
            raise AttributeError(f"A drop-in class does not call {name}(), so replacing it would have no effect.")
        if name in vars(self).get("_settings", ()):
            self._change({name: value})
        else:
            super().__setattr__(name, value)

    def _change(self, settings: dict[str, Any]) -> None:
        """From the next step on."""
        merged = self._settings | copy.deepcopy(settings)
        translation = self._translate(**merged)
        if normalize_selection(translation.groups) != normalize_selection(self._translation.groups):
            raise AttributeError("The scheduled groups cannot be changed: build a new scheduler.")
        self._translation = translation
        self._settings = merged
        if "_engine" in vars(self):
            self._plan = replace(self._plan, schedule=translation.schedule, plateau=translation.plateau)
            self._engine.controller.set_plan(self._plan)

    @property  # type: ignore[override]
    def base_lrs(self) -> list[float]:
        """Each scheduled group's base rate. Assign a new list to change them."""
        return FixedList(self._engine.controller.baseline.peaks)

    @base_lrs.setter
    def base_lrs(self, rates: list[float]) -> None:
        controller = self._engine.controller
        peaks = [checks.number("base_lrs", rate) for rate in checks.items("base_lrs", rates, "[0.1]")]
        if len(peaks) != len(controller.groups):
            raise ValueError(f"base_lrs has {len(peaks)} rates for {len(controller.groups)} groups: give one each.")
        controller.set_groups([replace(g, peak=peak) for g, peak in zip(controller.groups, peaks, strict=True)])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state[PICKLED] |= {"arguments": state.pop("_settings"), "interval": state.pop("_translation").interval}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if PICKLED in state else upgrade_scheduler(state)
        super().__setstate__(state)
        pickled = state[PICKLED]
        self._translation = Translation(pickled["schedule"], pickled["plateau"], pickled["groups"], pickled["interval"])
        self._settings = pickled["arguments"]

    def state_dict(self) -> dict[str, Any]:
        """The plan, the progress and the arguments, in plain values."""
        return super().state_dict() | {"arguments": plain(self._settings)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from saved state, and write the rates.

        Args:
            state_dict: What this class saved, or what the original class did.

        Raises:
            ValueError: If the state is damaged, or from a later release.
        """
        if "version" in state_dict or not self._is_original(state_dict):
            super().load_state_dict(state_dict)
            self._take_settings(state_dict.get("arguments", {}))
        else:
            self._load_original(state_dict)

    def _take_settings(self, saved: dict[str, Any]) -> None:
        own = plain(self._settings)
        if changed := {name: saved[name] for name in own if name in saved and plain(saved[name]) != own[name]}:
            self._change(changed)

    def _is_original(self, state: dict[str, Any]) -> bool:
        return "last_epoch" in state

    def _load_original(self, state: dict[str, Any]) -> None:
        """A torch scheduler's attributes."""
        step = checks.whole_number("last_epoch", state["last_epoch"])
        self._take_settings(state)
        self._take_base_rates(state.get("base_lrs"))
        ScheduledLR.step(self, step)

    def _take_base_rates(self, rates: list[float] | None) -> None:
        """The originals keep one for every group, before its `lr_scale`."""
        if rates is not None and len(rates) != len(self.optimizer.param_groups):
            raise ValueError(
                f"The state is for {len(rates)} groups, and the optimizer has {len(self.optimizer.param_groups)}."
            )
        if rates is not None:
            self.base_lrs = [float(rates[slot.index]) * slot.scale for slot in self._engine.binding.slots]


def per_unit_of_first_peak(span: Span) -> float:
    """Turns an absolute rate for the first group into a factor for all, which keeps their ratios."""
    if span.first_peak == 0:
        raise ValueError("The first group's rate is 0, so the others have no ratio to it: give it any rate above 0.")
    return 1 / span.first_peak
