import copy
import math
import pickle
import sys
from functools import partial
from itertools import islice

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import lightning_lr as lr
from lightning_lr.schedules.base import plain_run, resolve_as_rate
from lightning_lr.schedules.span import Span
from tests.harness import current, plain_optimizer

pytestmark = pytest.mark.slow

positive = st.one_of(st.integers(1, 12), st.sampled_from(["10%", "50%", "100%", "1ep", "0.5ep", "3 steps"]))
lengths = st.just(0) | positive
shares = st.floats(0.01, 1)
warmups = st.just({}) | st.fixed_dictionaries(
    {"warmup": positive, "warmup_shape": st.sampled_from(["linear", "constant", "cosine", "exponential", "log"])},
    optional={"start_factor": shares, "start_value": shares, "length": lengths},
)
ends = st.fixed_dictionaries({}, optional={"end_factor": shares, "end_value": shares, "length": lengths})
cycles = {
    "period_growth": st.sampled_from([0.5, 1, 1.5, 2]),
    "peak_decay": shares,
    "cycles": st.none() | st.integers(1, 4),
}


def built(cls, *extras, **own):
    def attempt(parts):
        try:
            return cls(**{name: value for part in parts for name, value in part.items()})
        except ValueError:
            return None

    return st.tuples(st.fixed_dictionaries(own), warmups, *extras).map(attempt).filter(lambda s: s is not None)


def halving(step, total):
    return 0.5**step


simple = st.one_of(
    built(lr.Constant),
    built(lr.Linear, ends),
    built(lr.Cosine, ends),
    built(lr.Polynomial, ends, power=st.floats(0.1, 5)),
    built(lr.WSD, ends, decay=lengths, decay_shape=st.sampled_from(["1-sqrt", "linear", "cosine", "exponential"])),
    built(lr.Exponential, min_value=st.none() | shares, gamma=shares, every=positive),
    built(lr.Step, gamma=shares, every=positive),
    built(lr.MultiStep, milestones=st.lists(st.integers(0, 30), min_size=1).map(sorted)),
    built(lr.InversePower, power=shares, timescale=st.none() | positive),
    built(lr.InverseSqrt),
    built(lr.CosineRestarts, ends, period=st.none() | positive, **cycles),
    built(lr.OneCycle, ends, rise=positive, three_phase=st.booleans()),
    built(lr.Cyclic, rise=positive, fall=st.none() | lengths, base_value=st.none() | shares, peak_decay=shares),
    built(lr.Piecewise, points=st.dictionaries(st.integers(0, 30), shares).map(lambda d: dict(sorted(d.items())))),
    built(lr.Function, function=st.just(halving)),
)
schedules = st.recursive(
    simple,
    lambda inner: st.one_of(
        built(lr.Chain, continuous=st.booleans(), schedules=st.lists(inner, min_size=1, max_size=3)),
        built(lr.Product, schedules=st.lists(inner, min_size=1, max_size=2)),
        built(lr.Repeat, schedule=inner, period=st.none() | positive, **cycles),
        built(lr.Noisy, schedule=inner, std=st.floats(0, 5), bound=shares),
    ),
    max_leaves=4,
)
totals = st.sampled_from([0, 1, 2, 7, 30])


def curve_of(schedule, total, peaks=()):
    try:
        return resolve_as_rate(schedule, Span.of(plain_run(total, 4)), peaks)
    except ValueError as error:
        assume("absolute values" not in str(error))
        raise


@given(schedules, totals, st.sampled_from([1e-8, 0.3, 50.0]))
def test_finite_and_never_negative(schedule, total, peak):
    curve = curve_of(schedule, total)
    for tick in [*range(total + 3), 10**6, 10**12]:
        assert all(0 <= value < math.inf for value in curve.values(tick, [peak, 2 * peak, 3 * peak]))


@given(schedules, totals)
def test_many_groups_get_what_each_would_alone(schedule, total):
    curve, peaks = curve_of(schedule, total), [0.001, 0.3, 2.0]
    for tick in range(total + 1):
        assert curve.values(tick, peaks) == pytest.approx([curve.at(tick, peak) for peak in peaks], abs=1e-13)


@given(schedules, totals)
def test_the_end_value_is_held(schedule, total):
    curve = curve_of(schedule, total)
    assume(curve.length is not None)
    end = math.ceil(curve.length)
    assert [curve.at(end + later, 1.0) for later in (1, 17, 10**12)] == pytest.approx([curve.at(end, 1.0)] * 3)


@given(schedules, totals, st.integers(0, 20))
def test_phases_come_in_order(schedule, total, since):
    starts = [phase.start for phase in islice(curve_of(schedule, total).phases(since), 20)]
    assert starts == sorted(starts)
    assert all(start >= since - 1e-9 for start in starts)


@given(schedules)
def test_every_form_gives_an_equal_schedule(schedule):
    forms = [
        lr.Schedule.from_dict(schedule.to_dict()),
        eval(repr(schedule), vars(lr).copy()),
        copy.deepcopy(schedule),
        *(pickle.loads(pickle.dumps(schedule, protocol)) for protocol in (2, 5)),
    ]
    assert forms == [schedule] * 5
    assert {hash(form) for form in forms} == {hash(schedule)}


def check_stepping(schedule, total, peaks):
    curve, optimizer = curve_of(schedule, total, peaks), plain_optimizer(*peaks)
    scheduler = lr.ScheduledLR(optimizer, schedule, total_steps=total, steps_per_epoch=4)
    for tick in range(total + 3):
        assert current(optimizer) == curve.values(tick, peaks)
        scheduler.step()


@pytest.mark.filterwarnings("ignore:lightning_lr")
@given(schedules, totals, st.sampled_from([[0.3], [0.3, 0.0, 2.0]]))
def test_stepping_gives_the_curve(schedule, total, peaks):
    check_stepping(schedule, total, peaks)


@pytest.mark.parametrize("start", ["start_factor", "start_value"])
@pytest.mark.parametrize("shape", ["linear", "constant", "cosine", "exponential"])
@pytest.mark.parametrize("cls", [lr.Cosine, lr.WSD, lr.InverseSqrt, lr.OneCycle, partial(lr.MultiStep, [2, 6])])
def test_stepping_leaves_every_shape_of_warmup(cls, shape, start):
    check_stepping(cls(warmup=3, warmup_shape=shape, **{start: 0.1}), 12, [0.3])


@pytest.mark.filterwarnings("ignore:lightning_lr")
@given(schedules, st.sampled_from([1, 7, 14]))
def test_saving_and_loading_into_new_objects_at_every_step(schedule, total):
    curve_of(schedule, total)

    def new():
        optimizer = plain_optimizer(0.3)
        return optimizer, lr.ScheduledLR(optimizer, schedule, total_steps=total, steps_per_epoch=4)

    (steady, unbroken), (optimizer, scheduler) = new(), new()
    for expected in schedule.values(total, 0.3, 4):
        state = pickle.loads(pickle.dumps(scheduler.state_dict()))
        optimizer, scheduler = new()
        scheduler.load_state_dict(state)
        assert current(optimizer) == current(steady) == [expected]
        scheduler.step()
        unbroken.step()


@pytest.mark.parametrize("cls", [lr.Constant, lr.Linear, lr.Cosine, lr.Polynomial, lr.WSD, lr.InverseSqrt, lr.OneCycle])
def test_a_warmup_as_long_as_the_run(cls):
    assert cls(warmup="100%").values(4) == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    "schedule",
    [lr.CosineRestarts(7), lr.CosineRestarts(3, 1.0001), lr.Cyclic(5), lr.Step(0.9, 3), lr.Noisy(lr.Cosine())],
    ids=repr,
)
def test_a_late_step_takes_about_as_many_calls_as_an_early_one(schedule):
    def calls(tick):
        curve, counted = curve_of(schedule, 10**13), []
        sys.setprofile(lambda *event: counted.append(None))
        curve.at(tick, 1.0)
        sys.setprofile(None)
        return len(counted)

    assert calls(10**12) <= 1.5 * calls(12)
