"""Whole objects that earlier releases pickled go on with the same rates. New pickles hold no inner names."""

import copy
import io
import json
import pickle
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

import lightning_lr as lr
from tests.frozen import pickles
from tests.harness import DATA, close, plain_optimizer, python, rates
from tests.public import PUBLIC

EXPECTED = {
    path: expected
    for record in sorted(DATA.glob("version_*/pickles/expected.json"))
    for name, expected in json.loads(record.read_text()).items()
    for path in sorted(record.parent.glob(f"{name}.*"))
}
NEWEST = {path.stem: expected for path, expected in EXPECTED.items()}
ALLOWED = {f"{each.__module__} {name}" for name, each in PUBLIC.items()} | {"lightning_lr.schedules.value unpickle"}

pytestmark = pytest.mark.filterwarnings(
    "ignore:lightning_lr. The plan differs",
    "ignore:lightning_lr. decay=",
    "ignore:lightning_lr. The first stair",
    "ignore:lightning_lr. No result",
)


def goes_on_as(expected, name, thing):
    result = pickles.go_on(name, thing)
    return (result["values"], result["events"]) == (close(expected["values"]), expected["events"])


@pytest.mark.parametrize("path", EXPECTED, ids=lambda path: f"{path.parents[1].name}/{path.name}")
def test_a_released_pickle_goes_on_and_can_be_pickled_again(path):
    thing = pickles.load(path)
    again = pickle.loads(pickle.dumps(thing))
    assert goes_on_as(EXPECTED[path], path.stem, thing)
    assert goes_on_as(EXPECTED[path], path.stem, again)


@pytest.mark.parametrize("version", [1, 2])
def test_a_subclass_keeps_its_attributes_and_a_callback_gets_its_hooks_back(version):
    folder = DATA / f"version_{version}" / "pickles"
    assert pickles.load(folder / "drop_in_subclass.pt").note == "mine"
    assert callable(pickles.load(folder / "callback.pt")[0].on_after_backward)


def test_released_arguments_are_kept():
    assert pickles.load(DATA / "version_2/pickles/new_arguments.pt").gamma == 0.8
    assert pickles.load(DATA / "version_1/pickles/fairseq.pt").cfg == pickles.FAIRSEQ
    assert "factor=0.25, max_rewinds=3" in repr(pickles.load(DATA / "version_2/pickles/recovery.pt")[1])


def names_in(data):
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module} {name}")
            return super().find_class(module, name)

    return Recording(io.BytesIO(data)).load(), {name for name in names if name.startswith("lightning_lr")}


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("name", NEWEST)
def test_a_new_pickle_holds_only_public_names(name, protocol):
    thing, names = names_in(pickle.dumps(pickles.build(name), protocol))
    assert names <= ALLOWED
    assert goes_on_as(NEWEST[name], name, thing)


def test_a_callback_with_torchs_scheduler_holds_only_public_names():
    callback, names = names_in(pickle.dumps(lr.ScheduleCallback(partial(StepLR, step_size=1, gamma=0.5)), 2))
    assert names <= ALLOWED
    assert rates(callback, max_steps=3) == [1, 0.5, 0.25]


def test_a_copy_takes_up_a_group_that_was_added_since_the_last_step():
    scheduler = lr.ScheduledLR(plain_optimizer(1.0), lr.Linear(), total_steps=4)
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.5})
    twin = copy.deepcopy(scheduler)
    twin.step()
    assert twin.get_last_lr() == [0.75, 0.375]


@pytest.mark.slow
def test_another_process_finds_the_users_function():
    """There, no schedule has been built from the function yet."""
    torch.save(pickles.build("function"), "new.pt")
    paths = "new.pt", DATA / "version_1/pickles/function.pt", DATA / "version_2/pickles/function.pt"
    program = """
import os, sys, torch, lightning
for path in sys.argv[1:]:
    if not os.fork():
        scheduler = torch.load(path, weights_only=False)
        scheduler.step()
        print(scheduler.get_last_lr()[0], flush=True)
        os._exit(0)
    os.wait()
"""
    assert list(map(float, python("-c", program, *paths).stdout.split())) == close([1 / 11] * 3)


@pytest.mark.parametrize(
    "name", ["tuning.result PeakSearch", "tuning.result Trial", "trainer.binding.stock_schedulers _rates_of"]
)
def test_a_name_that_has_moved_since_a_release_still_loads(name):
    module, own_name = name.split()
    assert pickle.loads(f"clightning_lr.{module}\n{own_name}\n.".encode()).__name__ == own_name
