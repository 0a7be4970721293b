import math
import random

import numpy
import pytest
import torch

from lightning_lr import (
    WSD,
    Chain,
    Constant,
    Cosine,
    CosineRestarts,
    Cyclic,
    Exponential,
    Function,
    InversePower,
    InverseSqrt,
    Linear,
    MultiStep,
    Noisy,
    OneCycle,
    Piecewise,
    Polynomial,
    Repeat,
    Schedule,
    ScheduledLR,
    Step,
)
from tests.harness import COSINE_10_WARMUP_2, close, current, plain_optimizer


class Sawtooth(Schedule):
    def factor(self, step, total):
        return 1 - (step % 2) / 2


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Cosine(warmup=2), COSINE_10_WARMUP_2),
        (Constant(warmup=4, start_factor=0.2), [0.2, 0.4, 0.6, 0.8, 1]),
        (Constant(warmup=2, start_factor=0.2, warmup_shape="constant"), [0.2, 0.2, 1]),
        (Constant(warmup=3, warmup_shape="Cosine"), [0, 0.25, 0.75, 1]),
        (Constant(warmup=2, start_factor=0.01, warmup_shape="exponential"), [0.01, 0.1, 1]),
        (Linear(length=2, end_factor=0.5), [1, 0.75, 0.5, 0.5]),
        (Linear(warmup=4), [0, 0.25, 0.5, 0.75]),
        (Linear(length=0, end_factor=0.3), [0.3, 0.3]),
        (Linear(length=1), [1, 0, 0]),
        (Polynomial(0.5, warmup=1), [0, 1, 0.75**0.5, 0.5**0.5, 0.5]),
        (Exponential(0.5, warmup=1, length=3), [0, 1, 0.5, 0.25, 0.25]),
        (Step(0.5, "50%", warmup=1), [0, 1, 1, 1, 0.5, 0.5]),
        (MultiStep([1, 3, 3], 0.5, warmup=2), [0, 0.25, 0.5, 0.125]),
        (InversePower(2, 2), [1, 1 / 1.5**2, 0.25]),
        (InverseSqrt(warmup=2), [0, 0.5, 1, (2 / 3) ** 0.5, 0.5**0.5]),
        (WSD("50%", "exponential", end_factor=0.01), [1, 1, 1, 0.1]),
        (CosineRestarts(2, warmup=1, cycles=2, peak_decay=0.5), [0, 1, 0.5, 0.5, 0.25, 0, 0]),
        (CosineRestarts(cycles=2), [1, 0.75, 0.25, 1, 0.75, 0.25]),
        (CosineRestarts(1, peak_decay=0.1, end_value=0.05), [1, 0.1, 0.05, 0.05]),
        (Cyclic(1, gamma=0.5), [0, 0.5, 0, 0.125]),
        (Piecewise({1: 0.5, 3: 0.1}, shape="constant"), [1, 0.5, 0.5, 0.1, 0.1]),
        (
            Chain([Constant(warmup=2, length=2), Constant(length=2), Linear(length=4)]),
            [0, 0.5, 1, 1, 1, 0.75, 0.5, 0.25],
        ),
        (Chain([Constant(warmup=2, length=2), Constant(), Linear(length="25%")]), [0, 0.5, 1, 1, 1, 1, 1, 0.5]),
        (Chain([Linear(), Piecewise({0: 0, 2: 1})]), [1, 0.5, 0, 0.5]),
        (Repeat(Linear(warmup="50%"), period=4), [0, 0.5, 1, 0.5, 0, 0.5, 1, 0.5]),
        (Repeat(Linear(length=2), period_growth=2), [1, 0.5, 1, 0.75, 0.5, 0.25, 1]),
        (Repeat(Linear(), cycles=2, period_growth=2), [1, 0.5, 1, 0.75, 0.5, 0.25]),
        (Repeat(Piecewise({2: 0})), [1, 0.5, 1, 0.5]),
        (Constant(warmup=2) * Linear(end_value=0.2), [0, 0.4, 0.6, 0.4]),
        (Function(lambda step, total: 1 / (total - step), warmup=1), [0, 1 / 3, 1 / 2, 1]),
        (Exponential(0.5, min_factor=0.2), [1, 0.5, 0.25, 0.2]),
        (Step(0.1, 1, min_value=0.05, warmup=1), [0, 1, 0.1, 0.05]),
        (InversePower(1, min_value=0.4), [1, 0.5, 0.4]),
        (InverseSqrt(min_factor=0.6), [1, 0.5**0.5, 0.6]),
        (Constant(warmup=4, warmup_shape="log"), [0, 0.5, math.log(3, 4), 1, 1]),
        (
            Chain([Linear(length=2, end_factor=0.5), Constant(length=1), Linear()], continuous=True),
            [1, 0.75, 0.5, 0.5, 0.25],
        ),
        (Chain([Linear(length=1, end_value=0.5), Linear(end_value=0.3)], continuous=True), [1, 0.5, 0.4]),
        (Chain([Linear(length=1, end_factor=0.5), Constant(warmup=2)], continuous=True), [1, 0.5, 0.75, 1]),
        (Cosine(warmup=None, end_factor=None, length=None), [1, 0.5]),
        (Sawtooth(warmup=2), [0, 0.5, 1, 0.5, 1]),
    ],
    ids=repr,
)
def test_values(schedule, expected):
    assert schedule.values(len(expected)) == close(expected)


@pytest.mark.parametrize("peaks", [(4.0, 2.0), (4.0, 2.0, 1.0)])
def test_factors_are_relative_and_values_absolute(peaks):
    optimizer = plain_optimizer(*peaks)
    scheduler = ScheduledLR(optimizer, Linear(warmup=2, start_value=0.5, end_factor=0.1, length=4))
    assert current(optimizer) == close([0.5] * len(peaks))
    scheduler.step()
    assert current(optimizer) == close([(0.5 + peak) / 2 for peak in peaks])
    scheduler.step(4)
    assert current(optimizer) == close([peak / 10 for peak in peaks])


def test_an_exponential_fall_to_an_absolute_value():
    optimizer = plain_optimizer(1.0, 4.0, 9.0)
    ScheduledLR(optimizer, WSD(2, "exponential", length=2, end_value=0.01)).step()
    assert current(optimizer) == close([0.1, 0.2, 0.3])


@pytest.mark.parametrize("total", [10, 25, 101])
@pytest.mark.parametrize("three_phase", [False, True])
def test_one_cycle_is_torchs_also_where_the_rise_is_a_fraction(total, three_phase):
    optimizer = plain_optimizer(1.0)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total, three_phase=three_phase)
    expected = [current(optimizer)[0]]
    for _ in range(total - 1):
        theirs.step()
        expected += current(optimizer)
    assert OneCycle(three_phase=three_phase).values(total) == close(expected)


def test_a_restart_that_floats_would_miss():
    values = CosineRestarts(10, period_growth=1.1).values(23)
    assert [step for step, value in enumerate(values) if value == 1] == [0, 10, 21]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Piecewise({5: 1, 2: 0}), "not sorted"),
        (lambda: Piecewise({"50%": 1, 0.5: 0}), "twice"),
        (lambda: Piecewise({1: -1}), "points"),
        (lambda: MultiStep([6, 3]), "not sorted"),
        (lambda: MultiStep("3,6"), "give a list"),
        (lambda: MultiStep(range(10**9)), "limit"),
        (lambda: CosineRestarts(0), "period=0"),
        (lambda: CosineRestarts(), "period="),
        (lambda: Step(0.5), "every"),
        (lambda: Cosine(end_factor=0.1, end_value=0.1), "Both end_factor and end_value"),
        (lambda: Cosine(start_factor=0.1, start_value=0.1), "Both start_factor and start_value"),
        (lambda: Cosine(end_value=math.nan), "end_value"),
        (lambda: Cosine(end_factor=-0.1), "end_factor"),
        (lambda: Cosine(warmup=5, length=4), "longer than length"),
        (lambda: Cosine(warmup=5, warmup_shape="exponential"), "start_factor"),
        (lambda: Cosine(warmup_shape="linaer"), "Did you mean 'linear'"),
        (lambda: Cosine(warmpu=5), "Did you mean 'warmup'"),
        (lambda: Cosine(warmup_ratio=0.1), "Did you mean 'warmup'"),
        (lambda: Cosine(warmup_steps=5), "Did you mean 'warmup'"),
        (lambda: Exponential(0.5, end_value=0.1), "Did you mean 'min_value'"),
        (lambda: Exponential(0.5, min_factor=0.1, min_value=0.1), "Both min_factor and min_value"),
        (lambda: Constant(end_factor=0.1), "no argument 'end_factor'"),
        (lambda: Noisy(Constant(), bound=0), "bound"),
        (lambda: Noisy(Constant(), bound=1.5), "bound"),
        (lambda: Chain([Linear(), Cosine()]), "Only one part"),
        (lambda: Chain([Linear]), "give an instance"),
        (lambda: Function(3), "cannot be called"),
    ],
)
def test_refused_at_construction(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (MultiStep(["50%", 2]), "not sorted"),
        (Linear(end_value=0.1) * Cosine(end_value=0.1), "absolute"),
        (Function(lambda step, total: -step), "gave -1.0 at step 1"),
        (Function(lambda step, total: math.nan), "gave nan"),
        (Function(lambda step, total: None), "return a number"),
        (Exponential(1e90), "finite"),
    ],
)
def test_refused_once_it_can_be_known(schedule, message):
    with pytest.raises(ValueError, match=message):
        schedule.values(10)


def test_noise_is_private_repeatable_and_bounded():
    states = random.getstate(), torch.get_rng_state(), numpy.random.get_state()[1].copy()
    noisy = Noisy(Constant(), std=0.1, bound=0.25, seed=3)
    values = numpy.array(noisy.values(4000))
    assert noisy.values(50) == list(values[:50])
    assert abs(values - 1).max() <= 0.25
    assert values.mean() == pytest.approx(1, abs=0.01)
    assert values.std() == pytest.approx(0.0955, abs=0.004)  # A normal cut off at 2.5 deviations.
    assert states[0] == random.getstate()
    assert torch.equal(states[1], torch.get_rng_state())
    assert (states[2] == numpy.random.get_state()[1]).all()


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_neighbouring_seeds_are_unrelated(shift):
    first, second = (Noisy(Constant(), seed=seed).values(2000) for seed in (7, 8))
    assert abs(numpy.corrcoef(first, numpy.roll(second, shift))[0, 1]) < 0.08


def test_noise_keeps_to_its_stretch():
    values = Noisy(Constant(), since=2, until=4).values(6)
    assert [value != 1 for value in values] == [False, False, True, True, False, False]
