"""Every adjustment against every event. An adjustment must count once after each, and never twice or not at all."""

from dataclasses import replace

import pytest

from lightning_lr import Linear, Plateau
from lightning_lr.control import codec
from lightning_lr.control.adjustments import ORDER
from lightning_lr.control.adjustments.base import Carry, Turn
from lightning_lr.control.adjustments.cooling import Cooling
from lightning_lr.control.adjustments.group_warmups import GroupWarmups
from lightning_lr.control.adjustments.manual_scale import ManualScale
from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.adjustments.recovery import Recovery
from lightning_lr.control.adjustments.restart import Restart
from lightning_lr.control.adjustments.smoothing import Smoothing
from lightning_lr.control.controller import Controller
from lightning_lr.control.plan import Group, Plan
from lightning_lr.control.progress import Progress
from lightning_lr.control.replan import replan
from lightning_lr.control.resume import resume
from lightning_lr.control.state import State
from lightning_lr.schedules.run import Run
from tests.harness import close

FIRST, LATE = (0, 0), (0, 1)
GROUP, LATE_GROUP = Group(FIRST, "first", 1.0, 1.0), Group(LATE, "late", 1.0, 1.0)
PLAN = Plan(Linear(), Plateau(), Run(100))
NOW = 20  # Here the plain curve is at 0.8.

# Each sample, the value that it gives now, and the value that it gives to a group that joins now.
SAMPLES = {
    Restart: (Restart(Progress(10), {FIRST: 0.1}), 8 / 9, 8 / 9),
    Smoothing: (Smoothing(10, {FIRST: 0.45}), 0.4, 0.8),
    GroupWarmups: (GroupWarmups({FIRST: (10, 20)}), 0.4, 0.8),
    PlateauCuts: (PlateauCuts(0.5), 0.4, 0.4),
    Cooling: (Cooling(10, 20, "linear", 0.0, True, {FIRST: 0.8}), 0.4, 0.4),
    ManualScale: (ManualScale(0.5), 0.4, 0.4),
    Recovery: (Recovery(0.5, 1), 0.4, 0.4),
}
every_adjustment = pytest.mark.parametrize("cls", ORDER, ids=lambda cls: cls.__name__)


def adjusted(cls):
    controller = Controller(PLAN, State("lr", [GROUP]))
    controller.adjust(SAMPLES[cls][0])
    controller.set_plan(PLAN)
    controller.advance(Progress(NOW))
    assert at(controller, NOW) == close(SAMPLES[cls][1])
    return controller


def at(controller, step):
    return controller.values(Progress(step))[0]


def resumed(controller, plan, on_change):
    saved = codec.decode(codec.encode(controller.saved(controller.progress)))
    return resume(plan, [GROUP], saved, on_change)[0]


@every_adjustment
def test_it_has_a_sample_and_declares_every_turn(cls):
    assert cls in SAMPLES
    assert all(isinstance(getattr(cls, turn.value), Carry) for turn in Turn)


@every_adjustment
def test_a_resume_changes_no_value(cls):
    controller = adjusted(cls)
    again = resumed(controller, PLAN, "follow")
    assert [at(again, step) for step in range(NOW, 100)] == close([at(controller, step) for step in range(NOW, 100)])


@every_adjustment
@pytest.mark.parametrize("event", ["re-plan", "smoothing"])
def test_a_longer_run_goes_on_from_the_value_in_use(cls, event):
    controller, now = adjusted(cls), SAMPLES[cls][1]
    if event == "re-plan":
        replan(controller, Run(180))
    else:
        controller = resumed(controller, replace(PLAN, run=Run(180)), "smooth")
    halfway = {GroupWarmups: 0.4, Cooling: 0}.get(cls, now / 2)  # Those two have ended by then.
    assert [at(controller, step) for step in (NOW, 100, 180)] == close([now, halfway, 0])


@every_adjustment
def test_a_restart_rises_from_the_value_in_use(cls):
    controller, now = resumed(adjusted(cls), replace(PLAN, schedule=Linear(warmup=4)), "restart"), SAMPLES[cls][1]
    # The user's own scale stays, and a cooldown that has begun goes on.
    top = {ManualScale: 0.5, Cooling: 0.24}.get(cls, 1)
    assert [at(controller, NOW + step) for step in (0, 2, 4)] == close([now, (now + top) / 2, top])


@pytest.mark.parametrize("cls", [cls for cls in ORDER if cls is not Cooling], ids=lambda cls: cls.__name__)
def test_a_cooldown_falls_from_the_value_in_use(cls):
    controller, now = adjusted(cls), SAMPLES[cls][1]
    event = controller.begin_cooldown(Cooling(NOW, 4, "linear", 0, True, controller.start_values(Turn.COOLDOWN)), "")
    assert [event["value"], *(at(controller, NOW + step) for step in (0, 2, 4))] == close([now, now, now / 2, 0])


@every_adjustment
def test_a_late_group_gets_what_applies_to_the_whole_rule(cls):
    controller = adjusted(cls)
    controller.set_groups([GROUP, LATE_GROUP])
    controller.start_group(LATE_GROUP, 0)
    assert controller.values() == close(list(SAMPLES[cls][1:]))
