"""No run trains at a rate of 0 for long, unless the user has asked for that."""

from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, PolynomialLR
from torch.utils.data import DataLoader

from lightning_lr import Constant, Cooldown, Cyclic, Function, Linear, Piecewise, ScheduleCallback
from tests.harness import FALL, Stream, Toy, at_step, checkpoint_at, close, fit, rates, used


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(20, 60), st.integers(0, 8), st.integers(0, 2))
def test_a_run_is_refused_just_if_over_a_tenth_of_its_updates_are_at_0(steps, idle, warmup):
    model, rule = Toy(), ScheduleCallback(Linear(length=steps - idle, warmup=warmup))
    if idle > steps / 10:
        with pytest.raises(ValueError, match=f"for {idle} of this run's {steps} steps"):
            fit(rule, model=model, batches=99, max_steps=steps)
        assert model.global_step == 0
    else:
        assert rates(rule, batches=99, max_steps=steps)[1:].count(0) == idle


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": Linear(length=10)},
        {"schedule": Linear(), "total_steps": 10},
        {"schedule": Linear(length=2), "interval": "epoch"},
        {"schedule": Linear(length="10 samples"), "budget": "100 samples"},
        {"schedule": Constant(warmup="30%", warmup_shape="constant")},
        {"schedule": Function(lambda step: float(step // 20 != 1))},
        {"schedule": partial(PolynomialLR, total_iters=50)},
        {"schedule": partial(OneCycleLR, max_lr=1, total_steps=70)},
    ],
)
def test_whatever_the_cause(options):
    with pytest.raises(ValueError, match="Too many updates would learn nothing"):
        fit(ScheduleCallback(**options), max_steps=100)


def test_an_optimizer_with_a_rate_of_0():
    with pytest.raises(ValueError, match="rate is 0"):
        fit(ScheduleCallback(Constant(warmup=2)), model=Toy([0.0]), max_epochs=-1)


def test_a_finished_curve_in_a_longer_run():
    path = checkpoint_at(40, ScheduleCallback(Linear(length=40)), max_steps=40)
    with pytest.raises(ValueError, match="Too many updates"):
        fit(ScheduleCallback(Linear(length=40)), max_steps=43, ckpt=path)


def test_a_whole_epoch_at_0_is_told_and_may_be_resumed():
    with pytest.warns(UserWarning, match="A whole epoch will learn nothing"):
        path = checkpoint_at(37, ScheduleCallback(Linear(length="9ep")), max_epochs=10)
    assert rates(ScheduleCallback(Linear(length="9ep")), max_epochs=10, ckpt=path) == [0] * 3


def test_single_updates_at_0_do_not_count():
    assert rates(ScheduleCallback(Cyclic(1)), max_steps=6) == [0, 1] * 3


def test_one_group_may_rest_while_another_learns():
    def run(*schedules):
        rules = [ScheduleCallback(schedule, groups=index) for index, schedule in enumerate(schedules)]
        return used(fit(*rules, model=Toy([1.0, 1.0]), max_steps=8).optimizers[0])

    late = Piecewise({0: 0, 4: 1}, "constant")
    assert run(late) == run(late, Linear(length=4)) == [0] * 4 + [1] * 4
    with pytest.raises(ValueError, match="Too many updates"):
        run(Linear(length=4), Linear(length=6))


def test_those_who_ask_for_it_get_it():
    assert rates(ScheduleCallback(Linear(length=4), on_change="keep"), max_steps=8) == FALL + [0] * 4
    rule = ScheduleCallback(cooldown=Cooldown(4, shape="linear", stop=False))
    assert rates(rule, at_step(1, lambda _: rule.start_cooldown()), max_steps=9) == [1, *FALL, 0, 0, 0, 0]


def test_a_curve_may_end_where_swa_takes_over():
    swa = StochasticWeightAveraging(0.1, swa_epoch_start=2, annealing_epochs=1)
    assert len(rates(ScheduleCallback(Linear(length=4)), swa, max_epochs=4)) == 16


@pytest.mark.parametrize(
    "options",
    [{"max_epochs": -1}, {}, {"max_time": {"hours": 1}}, {"max_epochs": 9, "batches": DataLoader(Stream(3))}],
)
@pytest.mark.parametrize("schedule", [Linear(length=4), partial(LambdaLR, lr_lambda=lambda t: max(1 - t / 4, 0))])
def test_an_open_run_ends_where_its_curve_has_reached_0_for_good(schedule, options):
    rule = ScheduleCallback(schedule)
    assert rates(rule, ModelCheckpoint("c", every_n_train_steps=99), **options) == FALL
    assert rule.events[-1]["kind"] == "schedule_end"
    assert rates(ScheduleCallback(schedule), ckpt=Path("c/schedule-step=4.ckpt"), **options) == []


@pytest.mark.parametrize(
    "schedule",
    [
        Piecewise({0: 1, 2: 0, 9: 0, 10: 1}),
        Function(lambda step: float(step > 5)),
        partial(CosineAnnealingLR, T_max=4),
    ],
)
def test_an_open_run_goes_on_through_a_pause(schedule):
    stop = at_step(12, lambda trainer: setattr(trainer, "should_stop", True))
    assert len(rates(ScheduleCallback(schedule, interval="step"), stop, max_epochs=-1)) == 12


def test_one_cycle_holds_its_last_value_for_a_few_steps_too_many():
    values = rates(ScheduleCallback(partial(OneCycleLR, max_lr=1, total_steps=20)), max_steps=22)
    assert values[19:] == close([4e-6] * 3)


def test_a_scheduler_that_would_fail_within_the_run_is_refused():
    model, table = Toy(), [1.0] * 10
    with pytest.raises(ValueError, match="fails within the run's 15 steps"):
        fit(ScheduleCallback(partial(LambdaLR, lr_lambda=lambda step: table[step])), model=model, max_steps=15)
    assert model.global_step == 0


@pytest.mark.parametrize("minimum", [{"min_steps": 40}, {"min_epochs": 10}])
def test_an_open_run_whose_minimum_would_hold_it_at_0_is_refused(minimum):
    with pytest.raises(ValueError, match="for 30 of this run's 40 steps"):
        fit(ScheduleCallback(Linear(length=10)), max_epochs=-1, **minimum)
