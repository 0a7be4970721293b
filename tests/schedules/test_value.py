import copy
import dataclasses
import inspect
import io
import pickle
import sys

import pytest
import torch
import yaml

from lightning_lr import Chain, Constant, Cosine, Function, Linear, Noisy, Piecewise, Plateau, Repeat, Schedule


class Floor(Schedule):
    def __init__(self, percent, **shared):
        super().__init__(**shared)
        self.percent = percent / 100

    def factor(self, step, total):
        return max(1 - step / total, self.percent)


@dataclasses.dataclass(eq=False, repr=False)
class Fixed(Schedule):
    share: float = 0.5

    def factor(self, step, total):
        return self.share


def test_immutable():
    schedule = Piecewise({1: 0.5})
    with pytest.raises(AttributeError, match="cannot be changed"):
        schedule.warmup = 3
    with pytest.raises(AttributeError, match="cannot be changed"):
        del schedule.warmup
    with pytest.raises(TypeError):
        schedule.points[1] = 0.1


def test_equal_by_content():
    assert Cosine(warmup="10", end_factor="0.1", length="100%") == Cosine(end_factor=0.1, warmup=10)
    assert Cosine(warmup=10) not in (Cosine(warmup=11), Linear(warmup=10), "Cosine(warmup=10)")


def test_the_signature_lists_every_argument():
    shared = ["length", "end_factor", "end_value", "warmup", "warmup_shape", "start_factor", "start_value"]
    assert list(inspect.signature(Cosine).parameters) == shared


def test_users_subclasses_get_all_forms():
    assert repr(Floor(50, warmup="2")) == "Floor(percent=50, warmup=2)"
    assert Schedule.from_dict(Floor(50).to_dict()).values(4) == [1, 0.75, 0.5, 0.5]
    assert Schedule.from_dict(Fixed(0.25).to_dict()).values(2) == [0.25, 0.25]


def test_from_dict_imports_nothing_and_builds_only_schedules():
    assert "antigravity" not in sys.modules
    for path in ("antigravity.fly", "os.system", "builtins.dict", "lightning_lr.Plateau", None):
        with pytest.raises(ValueError, match="not a Schedule class"):
            Schedule.from_dict({"class_path": path})
    assert "antigravity" not in sys.modules
    with pytest.raises(ValueError, match="Did you mean 'Cosine'"):
        Schedule.from_dict({"class_path": "Cosin"})


def test_a_saved_name_cannot_choose_a_function():
    schedule = Schedule.from_dict({"class_path": "Function", "init_args": {"function": "operator.add"}})
    with pytest.raises(ValueError, match="saved by name only"):
        schedule.values(3)


def test_closures_are_told_apart():
    def scaled(share):
        return Function(lambda step, total: share)

    pair = [scaled(0.5), scaled(0.25)]
    assert [Schedule.from_dict(schedule.to_dict()).values(1) for schedule in pair] == [[0.5], [0.25]]


def test_nesting_is_limited():
    schedule = Constant()
    for _ in range(15):
        schedule = Chain([schedule])
    assert Schedule.from_dict(schedule.to_dict()).values(1) == [1]
    with pytest.raises(ValueError, match="at most 16 deep"):
        Noisy(schedule)
    circular = {"class_path": "Noisy", "init_args": {}}
    circular["init_args"]["schedule"] = circular
    with pytest.raises(ValueError, match="at most 16 deep"):
        Schedule.from_dict(circular)


def test_a_form_that_aliases_blow_up_is_refused():
    form = {"class_path": "Constant"}
    for _ in range(12):
        form = {"class_path": "Product", "init_args": {"schedules": [form] * 10}}
    with pytest.raises(ValueError, match="limit"):
        Schedule.from_dict(form)


@pytest.mark.parametrize("value", [Cosine(warmup="5%") * Floor(10), Plateau("acc", mode="max")], ids=repr)
def test_weights_only_and_plain_yaml(value):
    file = io.BytesIO()
    torch.save(value, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == value
    assert type(value).from_dict(yaml.safe_load(yaml.dump(value))) == value


def test_a_class_that_is_not_defined_loads_as_its_dict():
    pickled = pickle.dumps(Floor(10), 2).replace(b".Floor", b".Other")
    assert pickle.loads(pickled)["init_args"] == {"percent": 10}


def test_closures_over_lists():
    def from_table(table):
        return Function(lambda step, total: table[step])

    first, second = from_table([1, 1]), from_table([0.1, 0.1])
    assert [copier(first).values(2) for copier in (copy.copy, copy.deepcopy)] == [[1, 1]] * 2
    for rebuilt in (Schedule.from_dict(first.to_dict()), pickle.loads(pickle.dumps(first))):
        with pytest.raises(ValueError, match="ambiguous"):
            rebuilt.values(2)
    del second
    twin = from_table([1, 1])
    assert Schedule.from_dict(twin.to_dict()).values(2) == [1, 1]


def test_methods_of_two_objects():
    class Table:
        def __init__(self, share):
            self.share = share

        def at(self, step, total):
            return self.share

    pair = [Function(Table(share).at) for share in (1.0, 0.1)]
    with pytest.raises(ValueError, match="ambiguous"):
        Schedule.from_dict(pair[0].to_dict()).values(1)


@pytest.mark.slow
def test_exactly_as_many_parts_as_the_limit():
    assert Schedule.from_dict(Chain([Constant(length=1)] * 10_000).to_dict()).values(2) == [1, 1]
    with pytest.raises(ValueError, match="10,000"):
        Chain([Constant(length=1)] * 10_001)


@pytest.mark.parametrize("settings", [{"cycles": 2}, {"period": 4}, {"cycles": 2, "peak_decay": 0.5}], ids=str)
def test_the_cost_of_nesting_does_not_multiply(settings):
    def curves_built(depth):
        calls = []
        schedule = Function(lambda step, total: calls.append(step) or 1.0, length=4) * Linear(length=4, end_value=0.1)
        for _ in range(depth):
            schedule = Repeat(schedule, **settings)
        schedule.values(1)
        return len(calls)

    assert curves_built(14) <= 8 * curves_built(7)
