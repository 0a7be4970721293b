"""Every call that a release accepted is still accepted, and means the same."""

import inspect
import json
import pkgutil

import pytest

from lightning_lr import ScheduleCallback, with_schedule
from tests.frozen.public_api import arguments
from tests.harness import DATA

RELEASED = [
    pytest.param(name, taken, id=f"{path.parent.name}/{name}")
    for path in sorted(DATA.glob("version_*/public_api.json"))
    for name, taken in json.loads(path.read_text()).items()
]


@pytest.mark.parametrize(("name", "released"), RELEASED)
def test_a_name_keeps_its_arguments(name, released):
    thing = pkgutil.resolve_name(name)
    if released is None:
        return
    if name.endswith(".with_schedule"):  # Its keywords are the callback's: see the next test.
        released = released[:-1]
    now = arguments(thing)
    positional = [argument for argument in released if argument[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    defaults = {name: default for name, _, default in now}
    assert {name: default for name, _, default in released}.items() <= defaults.items()
    added = [argument for argument in now if argument[0] not in {name for name, _, _ in released}]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added)


def test_the_helper_takes_the_callbacks_options():
    options = inspect.signature(ScheduleCallback).parameters.keys() - {"optimizer"}
    bound = inspect.signature(with_schedule).bind("module", "optimizer", **dict.fromkeys(options))
    assert bound.kwargs.keys() == options - {"schedule"}
