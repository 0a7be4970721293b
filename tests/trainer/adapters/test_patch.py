import copy
import itertools
import pickle

import pytest

from lightning_lr.trainer.adapters.patch import Patch, silence


class Thing:
    def __init__(self):
        self.own = 1

    def method(self):
        return "own"

    @property
    def read(self):
        return "own"


def seen(thing):
    return thing.own, thing.method(), thing.read


def patches_on(thing):
    return [
        Patch(thing, own=2),
        Patch(thing, method=lambda: "other"),
        Patch(thing, read=property(lambda _: "other")),
    ]


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_patches_of_different_names_are_undone_in_any_order(order):
    thing = Thing()
    patches = patches_on(thing)
    assert (seen(thing), seen(Thing())) == ((2, "other", "other"), (1, "own", "own"))
    for index in (*order, *order):
        patches[index].undo()
    assert (type(thing), vars(thing)) == (Thing, {"own": 1})


def test_a_block_gives_the_earlier_patch_back_even_after_an_error():
    thing = Thing()
    Patch(thing, method=lambda: "first")
    with pytest.raises(ZeroDivisionError), silence(thing, "method"):
        1 / bool(thing.method())
    assert thing.method() == "first"


def through_pickle(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_pickle])
def test_a_copy_is_free_of_the_patches(duplicate):
    thing = Thing()
    patches_on(thing)
    Patch(thing, own=3)
    thing.itself = [thing]
    twin = duplicate(thing)
    assert (type(twin), seen(twin), set(vars(twin))) == (Thing, (1, "own", "own"), {"own", "itself"})
    assert twin.itself[0] is (thing if duplicate is copy.copy else twin)
    assert seen(thing) == (3, "other", "other")
