import copy
import json
import math

import pytest

from lightning_lr import Constant, Cosine, Plateau, ScheduledLR
from tests.harness import current, plain_optimizer


def new():
    return ScheduledLR(plain_optimizer(1.0), Cosine(warmup=2), total_steps=10, steps_per_epoch=5, plateau=Plateau())


def saved():
    scheduler = new()
    scheduler.step(4)
    scheduler.observe(-1.0)
    return scheduler.state_dict()


def test_state_survives_json():
    scheduler = new()
    scheduler.load_state_dict(json.loads(json.dumps(saved(), allow_nan=False)))
    assert current(scheduler.optimizer) == pytest.approx([(1 + math.cos(math.pi / 4)) / 2])


def test_a_newer_version_says_to_upgrade():
    with pytest.raises(ValueError, match="format version 3.*Upgrade"):
        new().load_state_dict(saved() | {"version": 3})


def places(state, path=()):
    items = state.items() if isinstance(state, dict) else enumerate(state) if isinstance(state, list | tuple) else ()
    for key, value in items:
        yield (*path, key)
        if key not in ("schedule", "plateau", "events", "epoch_sizes"):
            yield from places(value, (*path, key))


@pytest.mark.parametrize("damage", [math.nan, {"x": 1}, "missing"])
def test_damage_anywhere_is_refused_and_changes_nothing(damage):
    for *way, last in places(saved()):
        state = inner = copy.deepcopy(saved())
        for key in way:
            inner = inner[key]
        if damage != "missing":
            inner[last] = damage
        elif isinstance(inner, dict):
            del inner[last]
        else:
            continue
        scheduler = new()
        with pytest.raises(ValueError, match="damaged"):
            scheduler.load_state_dict(state)
        assert current(scheduler.optimizer) == [0]


def test_events_are_bounded_and_keep_both_ends():
    scheduler = ScheduledLR(plain_optimizer(1.0), Constant(), plateau=Plateau(patience=0, factor=0.999))
    for _ in range(1001):
        scheduler.step()
        scheduler.observe(1.0)
    steps = [event["step"] for event in scheduler.events]
    assert (len(steps), steps[0], steps[-1]) == (200, 2, 1001)


def test_a_new_entry_a_new_kind_of_event_and_a_scale_above_one_are_no_damage():
    state, scheduler = saved() | {"later": 1}, new()
    state["history"]["events"].append({"kind": "later", "step": 3, "epoch": 0})
    state["plateau_progress"] |= {"scale": 2.0, "scale_in_use": 2.0}
    scheduler.load_state_dict(state)
    assert current(scheduler.optimizer) == pytest.approx([1 + math.cos(math.pi / 4)])
    assert scheduler.events[-1]["kind"] == "later"
