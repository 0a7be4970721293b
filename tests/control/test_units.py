"""Numbers that were meant for the other unit are refused before the first update, and no others are."""

import math
from functools import partial

import pytest
from torch.optim import lr_scheduler as torchs
from torch.utils.data import DataLoader

import lightning_lr as lr
from lightning_lr.compat import detectron, transformers
from tests.harness import Stream, Toy, checkpoint_at, fit, loader, rates, trainer_with


def plan(schedule, interval=None, batches=50, **limits):
    trainer = trainer_with(lr.ScheduleCallback(schedule, interval=interval), **limits or {"max_epochs": 10})
    return lr.preview(trainer, Toy(), loader(batches))


FOR_EPOCHS = [
    partial(torchs.StepLR, step_size=3),
    partial(torchs.ExponentialLR, gamma=0.9),
    partial(torchs.MultiStepLR, milestones=[3, 6]),
    partial(torchs.CosineAnnealingLR, T_max=10),
    partial(torchs.CosineAnnealingWarmRestarts, T_0=5),
    partial(torchs.LambdaLR, lr_lambda=lambda epoch: 0.95**epoch),
    partial(detectron.WarmupMultiStepLR, milestones=[4, 8]),
    partial(detectron.WarmupMultiStepLR, milestones=[4], warmup_epochs=2),
    lambda optimizer: detectron.WarmupExponentialLR(optimizer, 0.999, warmup_epochs=5),
    partial(torchs.CosineAnnealingWarmRestarts, T_0=3, T_mult=2),
    lambda optimizer: torchs.SequentialLR(
        optimizer, [torchs.LinearLR(optimizer, 0.1, total_iters=2), torchs.CosineAnnealingLR(optimizer, 8)], [2]
    ),
    partial(torchs.LambdaLR, lr_lambda=lambda e: (e + 1) / 3 if e < 2 else (1 + math.cos(math.pi * (e - 2) / 8)) / 2),
    lr.Exponential(0.9),
    lr.Exponential(0.8, min_factor=0.01),
    lr.Step(0.1, 3),
    lr.MultiStep([5], 0.5),
    lr.Cosine(warmup=1, length=10, end_factor=0.1),
]


@pytest.mark.parametrize("schedule", FOR_EPOCHS)
def test_numbers_for_epochs_need_an_interval(schedule):
    model = Toy()
    with pytest.raises(ValueError, match='interval="epoch".*interval="step"'):
        fit(lr.ScheduleCallback(schedule), model=model, batches=50, max_epochs=10)
    assert model.global_step == 0
    assert plan(schedule, "epoch").total_steps == plan(schedule, "step").total_steps == 500


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 1},
        {"max_epochs": -1},
        {"max_steps": 300, "batches": DataLoader(Stream(50))},
        {"max_epochs": 30, "batches": 4},
        {"max_epochs": 90, "batches": 500},
    ],
)
def test_in_runs_of_any_shape(options):
    with pytest.raises(ValueError, match='interval="epoch"'):
        plan(partial(torchs.StepLR, step_size=3), **options)


@pytest.mark.parametrize(
    "schedule",
    [
        lr.Cosine(warmup=5),
        lr.Polynomial(9, warmup=20),
        lr.Exponential(0.5, every="1ep", warmup=20),
        lr.Exponential(0.995),
        lr.Step(0.1, "3 steps"),
        lr.Step(0.5, 100),
        lr.MultiStep([250, 400]),
        lr.InverseSqrt(),
        lr.InversePower(1, 2),
        lr.Cyclic(5, base_factor=0.1),
        lr.CosineRestarts(50),
        lr.Function(lambda step: 1 / (1 + step)),
        lr.WSD(10, warmup=10),
        partial(torchs.CosineAnnealingLR, T_max=500),
        partial(torchs.OneCycleLR, max_lr=1, total_steps=500),
        partial(torchs.CyclicLR, base_lr=0.1, max_lr=1, step_size_up=5),
        partial(torchs.LinearLR, total_iters=5),
        partial(transformers.WarmupLinearSchedule, warmup_steps=5, t_total=500),
    ],
)
def test_numbers_for_steps_pass(schedule):
    assert plan(schedule).total_steps == 500


@pytest.mark.parametrize(
    "schedule",
    [
        lr.Cosine(warmup=500),
        lr.MultiStep([3000, 6000]),
        lr.Linear(length=500),
        partial(transformers.WarmupConstantSchedule, warmup_steps=500),
        partial(torchs.OneCycleLR, max_lr=1, total_steps=500),
        partial(torchs.LinearLR, start_factor=0.01, total_iters=500),
        partial(torchs.CosineAnnealingLR, T_max=500),
        partial(transformers.WarmupLinearSchedule, warmup_steps=0, t_total=500),
    ],
)
def test_numbers_for_steps_are_refused_by_epoch(schedule):
    with pytest.raises(ValueError, match='counts epochs here.*interval="step"'):
        plan(schedule, "epoch")


@pytest.mark.parametrize("schedule", [lr.Cosine(warmup=5), lr.Cosine(warmup="500ep"), lr.MultiStep([30, 60, 120])])
def test_a_plan_in_epochs_may_be_tried_in_a_short_run(schedule):
    with pytest.warns(UserWarning, match="lies beyond the end"):
        assert plan(schedule, "epoch", max_epochs=1).total_steps == 50


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        (partial(torchs.CosineAnnealingLR, T_max=30), {"max_epochs": 30, "batches": 8}),
        (partial(torchs.CosineAnnealingLR, T_max=5), {"max_epochs": 5, "batches": DataLoader(Stream(50))}),
        (lr.Linear(length=5), {"max_epochs": 5, "batches": DataLoader(Stream(50))}),
    ],
)
def test_a_fall_as_long_as_max_epochs_is_meant_for_epochs(schedule, options):
    with pytest.raises(ValueError, match='interval="epoch"'):
        plan(schedule, **options)


def test_a_slow_collapse_by_steps_passes():
    assert plan(partial(torchs.StepLR, step_size=1000, gamma=0.5), max_steps=20000).total_steps == 20000


def test_max_steps_may_cut_a_plan_in_epochs_short():
    with pytest.warns(UserWarning, match="beyond the end|planned for"):
        assert plan(lr.Cosine(warmup=5, length=100), "epoch", max_epochs=100, max_steps=10).total_steps == 10


def test_a_run_that_is_under_way_goes_on():
    path = checkpoint_at(2, lr.ScheduleCallback(lr.Exponential(0.5), interval="step"), max_steps=2)
    assert rates(lr.ScheduleCallback(lr.Exponential(0.5)), max_steps=60, ckpt=path)[:2] == [0.25, 0.125]


def test_a_start_without_a_warmup_is_refused():
    with pytest.raises(ValueError, match="no warmup"):
        plan(lr.Linear(start_factor=0.1))
