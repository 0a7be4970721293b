"""What a plan gives each group: warmups within an epoch, absolute values beside low peaks, and absolute rates."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR
from torch.utils.data import DataLoader

import lightning_lr as lr
from lightning_lr.compat import detectron, fairseq, transformers
from tests.frozen.cases import Growing
from tests.harness import (
    Stream,
    Toy,
    close,
    current,
    every_step,
    fit,
    loader,
    plain_optimizer,
    rates,
    trainer_with,
    used,
)

RISE = [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (lr.Linear(warmup=1), [*RISE, *[1] * 4, *[0.5] * 4]),
        (lr.Constant(warmup=2), [t / 8 for t in range(8)] + [1] * 4),
        (lr.Constant(warmup="1 steps"), [0] + [1] * 11),
        (lr.Chain([lr.Constant(length=1), lr.Constant(warmup=1)]), [*[1] * 4, *RISE, *[1] * 4]),
        (lr.Repeat(lr.Constant(warmup=1), 2), [*RISE, *[1] * 4, *RISE]),
        (lr.Constant(warmup=1, start_factor=0.1), [0.1] * 4 + [1] * 8),
    ],
    ids=repr,
)
def test_by_epoch_a_warmup_from_0_rises_step_by_step(schedule, expected):
    rule = partial(lr.ScheduleCallback, schedule, interval="epoch")
    assert rates(rule(), every_step(), max_epochs=3) == close(expected)
    assert rates(rule(), max_epochs=3, ckpt="steps/step=2.ckpt") == close(expected[2:])
    assert lr.preview(trainer_with(rule(), max_epochs=3), Toy(), loader(4)).values()["lr"] == close(expected)


def test_so_does_that_of_a_late_group():
    rule = lr.ScheduleCallback(interval="epoch", new_group_warmup=1)
    assert used(fit(rule, model=Growing(), max_epochs=2).optimizers[0], 1) == close([0.1 * x for x in (*RISE, 1)])


def test_with_epochs_of_unknown_size_it_is_refused():
    with pytest.raises(ValueError, match="start_factor"):
        fit(lr.ScheduleCallback(lr.Linear(warmup=1), interval="epoch"), batches=DataLoader(Stream(4)), max_epochs=3)


@pytest.mark.parametrize(
    "factory",
    [
        partial(LambdaLR, lr_lambda=lambda epoch: min(epoch, 1)),
        partial(transformers.WarmupConstantSchedule, warmup_steps=1),
    ],
)
def test_another_librarys_scheduler_keeps_its_rates(factory):
    with pytest.warns(UserWarning, match="A whole epoch will learn nothing"):
        assert rates(lr.ScheduleCallback(factory, interval="epoch"), max_epochs=3) == [0] * 4 + [1] * 8


@pytest.mark.parametrize(
    ("schedule", "high", "low"),
    [
        (lr.Linear(end_value=0.5), [1, 0.875, 0.75, 0.625], [0.2] * 4),
        (lr.Linear(warmup=2, start_value=0.5), [0.5, 0.75, 1, 0.5], [0.2, 0.2, 0.2, 0.1]),
        (lr.Linear(end_value=0.5) * lr.MultiStep([2], 0.5), [1, 0.875, 0.375, 0.3125], [0.2, 0.2, 0.1, 0.1]),
    ],
    ids=repr,
)
def test_an_absolute_value_lifts_no_group_above_its_peak(schedule, high, low):
    (optimizer,) = fit(lr.ScheduleCallback(schedule), model=Toy([1.0, 0.2]), max_steps=4).optimizers
    assert used(optimizer, 0) + used(optimizer, 1) == close(high + low)
    assert schedule.values(4, peak=0.2) == close(low)


VALUES = st.floats(0.001, 2)
ENDING = [lr.Linear, lr.Cosine, lr.WSD, lr.OneCycle, partial(lr.Polynomial, 2), partial(lr.CosineRestarts, 4, 1, 0.5)]


@given(
    st.builds(
        lambda cls, start, end: cls(warmup=3, start_value=start, end_value=end), st.sampled_from(ENDING), VALUES, VALUES
    )
    | st.builds(lambda base: lr.Cyclic(3, base_value=base), VALUES),
    st.lists(VALUES, min_size=1, max_size=3),
)
def test_no_rate_passes_its_peak_whatever_the_values(schedule, peaks):
    scheduler = lr.ScheduledLR(plain_optimizer(*peaks), schedule, total_steps=20)
    for _ in range(21):
        assert all(rate <= peak * (1 + 1e-12) for rate, peak in zip(current(scheduler.optimizer), peaks, strict=True))
        scheduler.step()


def test_a_drop_in_class_keeps_an_end_above_its_base():
    factory = partial(detectron.WarmupCosineAnnealingLR, max_iters=2, eta_min_lr=3.0, warmup_epochs=0)
    assert rates(lr.ScheduleCallback(factory), max_steps=3) == close([1, 2, 3])


def cyclic(top):
    return partial(CyclicLR, base_lr=top / 10, max_lr=top, step_size_up=4, cycle_momentum=False)


def fairseqs(top):
    config = fairseq.ReduceLROnPlateauLRScheduleConfig([top], warmup_updates=4, lr_patience=9)
    return partial(fairseq.ReduceLROnPlateauLRSchedule, config)


@pytest.mark.parametrize(
    "factory",
    [
        lambda top: partial(OneCycleLR, max_lr=top, total_steps=12),
        lambda top: partial(OneCycleLR, max_lr=[top, top / 4], total_steps=12),
        cyclic,
        fairseqs,
    ],
)
def test_peak_scales_a_scheduler_with_absolute_rates(factory):
    def run(top, *callbacks, peak=None, **options):
        rule = lr.ScheduleCallback(factory(top), peak=peak, plateau=lr.Plateau() if factory is fairseqs else None)
        (optimizer,) = fit(rule, *callbacks, model=Toy([0.3, 0.1]), max_steps=12, **options).optimizers
        return used(optimizer, 0)[-6:] + used(optimizer, 1)[-6:]

    expected = run(0.01)
    assert run(1.0, every_step(), peak=0.01) == close(expected)
    assert run(1.0, peak=0.01, ckpt="steps/step=6.ckpt") == close(expected)
