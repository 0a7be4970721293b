"""Every public name explains its arguments and its result, and has an example that runs."""

import doctest
import inspect
import re
import warnings

import pytest
import torch

import lightning_lr
from lightning_lr.report.peak_search import PeakSearch
from lightning_lr.report.preview import Preview
from tests.public import PUBLIC

NOT_OURS = ("ScheduleCLI", "ScheduleWarning")  # They take the arguments of their base classes.
WITHOUT_A_PAPER = {"Chain", "Function", "Noisy", "Piecewise", "Product"}


def unexplained(function, text):
    names = inspect.signature(function).parameters.keys() - {"self", "cls"}
    return [name for name in names if not re.search(rf" \**{name}: ", text)]


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_result(name):
    thing = PUBLIC[name]
    function = thing.__init__ if isinstance(thing, type) else thing
    if function is not object.__init__ and name not in NOT_OURS:
        assert unexplained(function, thing.__doc__) == []
    if not isinstance(thing, type):
        assert "Returns:" in thing.__doc__
        assert "Raises:" in thing.__doc__ or not inspect.signature(thing).parameters
    if isinstance(thing, type) and issubclass(thing, lightning_lr.Schedule) and name != "Schedule":
        assert "Formula: " in thing.__doc__
        assert ("Paper: " in thing.__doc__) != (name in WITHOUT_A_PAPER)


@pytest.mark.parametrize("cls", [*(each for each in PUBLIC.values() if isinstance(each, type)), Preview, PeakSearch])
def test_methods(cls):
    """Those that Lightning calls are in its own manual."""
    theirs = [base for base in cls.__mro__ if base.__module__.startswith("lightning.")]
    if cls.__name__ == "ScheduleFlags" or cls.__name__ in NOT_OURS:
        return
    for name, member in inspect.getmembers(cls):
        function = member.fget if isinstance(member, property) else member
        is_ours = inspect.isroutine(function) and (getattr(function, "__module__", "") or "").startswith("lightning_lr")
        if is_ours and name[0] != "_" and not any(hasattr(base, name) for base in theirs):
            assert inspect.getdoc(member), name
            assert unexplained(function, inspect.getdoc(member)) == [], name


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.slow
def test_the_example_runs(name):
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, 0)
    assert re.search(rf">>> .*\b{name}\b", PUBLIC[name].__doc__)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 1) == (0, True)
