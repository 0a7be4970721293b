"""A resume with another number of steps in an epoch."""

import math
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lightning_lr import WSD, Constant, Cosine, Cyclic, Linear, MultiStep, ScheduleCallback, Step, preview
from lightning_lr.__main__ import main
from tests.harness import Toy, checkpoint_at, close, every_step, fit, loader, rates, save_at, trainer_with, used


def resized(schedule, batches, step=8, **options):
    fit(ScheduleCallback(schedule), save_at(step), max_epochs=4)
    return rates(ScheduleCallback(schedule), batches=batches, **{"max_epochs": 4, "ckpt": "saved.ckpt"} | options)


@pytest.mark.parametrize("batches", [2, 8])
@pytest.mark.parametrize("schedule", [Linear(), Linear(length="4ep")])
def test_the_plan_in_epochs_stays(schedule, batches, said):
    assert resized(schedule, batches) == close([0.5 - t / (4 * batches) for t in range(2 * batches)])
    assert f"the steps per epoch were 4 and are 4 then {batches}" in " ".join(said)


def test_no_cut_is_undone():
    assert resized(MultiStep(["50%", "75%"], 0.5), 8) == [0.5] * 8 + [0.25] * 8


def test_lengths_in_steps_stay_steps():
    assert resized(MultiStep([10, "75%"], 0.5), 8) == [1] * 2 + [0.5] * 6 + [0.25] * 8
    assert resized(WSD(4, "linear"), 8) == close([1] * 13 + [0.75, 0.5, 0.25])
    assert resized(Linear(warmup=12), 8)[:5] == close([t / 12 for t in range(8, 13)])
    assert resized(Step(0.5, 5) * MultiStep(["90%"], 1), 8)[:8] == [0.5] * 2 + [0.25] * 5 + [0.125]
    assert resized(Cyclic(3, base_factor=0.25) * MultiStep(["90%"], 1), 8)[:5] == close([0.75, 1, 0.75, 0.5, 0.25])


def test_a_run_of_max_steps_is_planned_in_steps():
    path = checkpoint_at(8, ScheduleCallback(Linear(warmup="1ep")), max_steps=16)
    values = rates(ScheduleCallback(Linear(warmup="1ep")), batches=2, max_steps=16, ckpt=path)
    assert values == close([(16 - t) / 12 for t in range(8, 16)])


def test_more_epochs_too_are_a_change_of_plan():
    with pytest.warns(UserWarning, match="was 0.5 and is now 0.75"):
        assert resized(Linear(), 2, max_epochs=8) == close([0.75 - t / 16 for t in range(12)])


@pytest.mark.parametrize("on_change", ["keep", "smooth", "restart"])
def test_it_is_no_change_of_plan_under_any_on_change(on_change):
    path = checkpoint_at(8, ScheduleCallback(Linear()), max_epochs=4)
    rule = ScheduleCallback(Linear(), on_change=on_change)
    assert rates(rule, batches=2, max_epochs=4, ckpt=path) == [0.5, 0.375, 0.25, 0.125]


def test_keep_holds_the_place_in_epochs_when_more_has_changed():
    path = checkpoint_at(8, ScheduleCallback(Linear()), max_epochs=4)
    rule = ScheduleCallback(Cosine(), on_change="keep")
    assert rates(rule, batches=2, max_epochs=4, ckpt=path) == [0.5, 0.375, 0.25, 0.125]


def test_within_a_warmup_in_steps_nothing_is_warned_of():
    assert resized(Linear(warmup=8), 8, step=6)[:3] == [0.75, 0.875, 1]


@pytest.mark.parametrize("batches", [2, 3, 5])
def test_the_curve_ends_with_the_run_wherever_the_epoch_was_left(batches):
    path = checkpoint_at(13, ScheduleCallback(Linear()), batches=8, max_epochs=3)
    values = rates(ScheduleCallback(Linear()), batches=batches, max_epochs=3, ckpt=path)
    assert len(values) == 1 + batches
    assert values == sorted(set(values), reverse=True)
    assert values[1:] == pytest.approx([(batches - t) / (3 * batches) for t in range(batches)])


def test_a_restart_runs_over_the_epochs_that_are_left():
    path = checkpoint_at(8, ScheduleCallback(Linear()), max_epochs=4)
    rule = ScheduleCallback(Linear(warmup=2), on_change="restart")
    assert rates(rule, batches=3, max_epochs=4, ckpt=path) == close([0.5, 0.75, 1, 0.75, 0.5, 0.25])


@pytest.mark.parametrize(("options", "left"), [({"accumulate_grad_batches": 2}, 4), ({"batches": 24}, 16)])
def test_within_the_only_epoch(options, left):
    path = checkpoint_at(8, ScheduleCallback(Linear()), batches=16, max_epochs=1)
    options = {"batches": 16, "max_epochs": 1} | options
    expected = [0.5 * (1 - t / left) for t in range(left)]
    assert rates(ScheduleCallback(Linear()), save_at(10), ckpt=path, **options) == close(expected)
    assert rates(ScheduleCallback(Linear()), ckpt="saved.ckpt", **options) == close(expected[2:])


def test_with_accumulation_that_changes_by_epoch():
    def run(*callbacks, **options):
        return rates(
            ScheduleCallback(Linear()), GradientAccumulationScheduler({2: 2}), *callbacks, max_epochs=3, **options
        )

    whole = run(every_step())
    assert run(batches=8, ckpt="steps/step=4.ckpt")[::2] == close(whole[4:])


def test_the_reports_follow_it(capsys):
    path = checkpoint_at(8, ScheduleCallback(Linear()), max_epochs=4)
    plan = preview(trainer_with(ScheduleCallback(Linear()), max_epochs=4), Toy(), loader(2), ckpt_path=path)
    assert plan.values() == {"lr": [0.5, 0.375, 0.25, 0.125]}
    fit(ScheduleCallback(Linear()), save_at(9), batches=2, max_epochs=4, ckpt=path)
    assert main(["explain", "saved.ckpt"]) == 0
    assert "linear 0-12" in capsys.readouterr().out


CURVES = {
    Linear(): lambda x: 1 - x,
    Cosine(warmup="25%"): lambda x: 4 * x if x < 0.25 else (1 + math.cos(math.pi * (x - 0.25) / 0.75)) / 2,
    MultiStep(["25%", "3ep"], 0.5): lambda x: 0.5 ** ((x >= 0.25) + (x >= 0.75)),
    Step(0.5, "1ep"): lambda x: 0.5 ** math.floor(4 * x),
    Constant(warmup="3ep"): lambda x: min(x / 0.75, 1),
}


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.sampled_from(list(CURVES)),
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 5)), min_size=2, max_size=3),
)
def test_any_chain_of_resumes_follows_the_curve_in_epochs(schedule, jobs):
    """Each job has its own epoch size, and is interrupted after a few steps. The rest of an epoch is shared evenly."""
    path, step, epochs, batch = None, 0, Fraction(0), 0
    for size, steps in jobs:
        if epochs >= 4 or batch >= size:
            return
        trainer = fit(ScheduleCallback(schedule), save_at(step + steps), batches=size, max_epochs=4, ckpt=path)
        expected, at_the_save = [], (4, 0)
        while epochs < 4:
            if len(expected) == steps:
                at_the_save = epochs, batch
            expected.append(CURVES[schedule](float(epochs / 4)))
            epochs += (math.floor(epochs) + 1 - epochs) / (size - batch)
            batch = (batch + 1) % size
        assert used(trainer.optimizers[0]) == pytest.approx(expected, abs=1e-8)
        path, step, (epochs, batch) = "saved.ckpt", step + steps, at_the_save
