"""Applies one rule to real optimizers. The callback and `ScheduledLR` both use it."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.controller import Controller
from lightning_lr.control.history import Event
from lightning_lr.control.plan import Group, Place, Plan
from lightning_lr.control.progress import Progress
from lightning_lr.control.resume import a_few, restarted, resume
from lightning_lr.control.state import SavedRule, State
from lightning_lr.optim.binding import Binding
from lightning_lr.schedules.lengths import Length


class Engine:
    """Keeps the controller's groups in step with the optimizers', and writes its values. Building one writes nothing.

    Args:
        plan: What the launched code asks for.
        binding: The values that the rule owns.
        progress: Where the run stands.
        saved: The rule to continue, if any.
        on_change: What to do if that had another plan.
        new_group_warmup: The warmup of a group that is added during the run.
        late: The groups that had been added during the saved run. They were not launched with any peak.
        given_up: In words, the groups that the saved rule owned and no rule does now.
    """

    def __init__(
        self,
        plan: Plan,
        binding: Binding,
        progress: Progress,
        saved: SavedRule | None = None,
        on_change: str = "follow",
        new_group_warmup: Length = 0,
        late: Container[Place] = (),
        given_up: Sequence[str] = (),
    ) -> None:
        self.binding = binding
        self._new_group_warmup = new_group_warmup
        self.change_of_plan: str | None = None
        groups = [replace(group, is_late=group.place in late) for group in binding.groups()]
        known = {group.place: group for group in saved.state.groups} if saved else {}
        if saved is None:
            state = State(binding.hyperparameter, groups, progress)
            if on_change == "restart" and progress.step:  # The checkpoint was made without this rule.
                state = restarted(state, plan, self.held_values())
            self.controller = Controller(plan, state)
        else:
            groups = [
                replace(known[g.place], settings=g.settings, is_late=True)
                if g.place in late and g.place in known
                else g
                for g in groups
            ]
            cuts = ", which takes on its plateau cuts" if saved.state.adjustments.get(PlateauCuts) else ""
            new = [group for group in groups if group.place not in known and group.place not in late]
            changes = [*a_few([f"it now also sets {group.name}{cuts}" for group in new]), *a_few(list(given_up))]
            if any(group.place not in known for group in groups):
                saved.add_values(self.held_values())
            self.controller, self.change_of_plan = resume(plan, groups, saved, on_change, changes)
        self.controller.advance(progress)
        self._set_groups(self.controller.groups)
        for group in self.controller.groups:
            if group.place in late and group.place not in known:  # It was saved before the rule had seen it.
                self.controller.start_group(group, new_group_warmup)

    def write(self) -> None:
        controller = self.controller
        curve = self.controller.baseline.curve
        self.binding.write(controller.values())
        if curve.sets_other_keys and controller.cooling is None and self.binding.hyperparameter == "lr":
            self.binding.write_other_keys(curve.other_keys(controller.tick) if self.binding.slots else [])

    def held_values(self) -> dict[Place, float]:
        """Return the values that the optimizers hold, whoever wrote them."""
        return dict(zip((slot.place for slot in self.binding.slots), self.binding.read(), strict=True))

    def launched_peaks(self) -> dict[Place, float]:
        """Return the rate that a new group must be added with, to have the same peak as each present one."""
        baseline = self.controller.baseline
        return dict(
            zip(baseline.places, map(self.binding.as_launched, baseline.real_peaks, self.binding.slots), strict=True)
        )

    def join_new_groups(self) -> dict[Place, Event]:
        """Take on the groups that were added to the optimizers. Return the event of each."""
        controller = self.controller
        known = len(self.binding.slots)
        self.binding.adopt_new_groups()
        new = [replace(group, is_late=True) for group in self.binding.groups()[known:]]
        self._set_groups(controller.groups + new)
        return {group.place: controller.start_group(group, self._new_group_warmup) for group in new}

    def _set_groups(self, groups: list[Group]) -> None:
        """Give the controller these groups, under the names that they have now."""
        named = [replace(group, name=name) for group, name in zip(groups, self.binding.names, strict=True)]
        if named != self.controller.groups:
            self.controller.set_groups(named)

    def read_peaks(self) -> None:
        """Take the peaks from the binding again."""
        pairs = zip(self.controller.groups, self.binding.groups(), strict=True)
        self._set_groups([replace(group, peak=now.peak) for group, now in pairs])

    def take_found_peaks(self) -> None:
        """Take the values that a finder has left in the groups as their peaks."""
        binding = self.binding
        groups = self.controller.groups
        for index, (slot, value) in enumerate(zip(binding.slots, binding.read(), strict=True)):
            if not math.isclose(value, binding.written[index], rel_tol=1e-6):
                slot.peak = value
                groups[index] = replace(groups[index], peak=value * slot.scale)
                self.controller.record("peak_found", peak=groups[index].peak)
        self._set_groups(groups)
