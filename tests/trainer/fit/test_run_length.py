"""Runs that do not go as planned."""

from itertools import product

import pytest
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader

from lightning_lr import (
    WSD,
    Chain,
    Constant,
    Cosine,
    CosineRestarts,
    Cyclic,
    Exponential,
    InversePower,
    Linear,
    MultiStep,
    Repeat,
    ScheduleCallback,
    Step,
)
from tests.harness import Stream, Toy, at_step, close, every_step, loader, rates, save_at, says


class Sized(Stream):
    def __len__(self):
        return 8


class Reloading(Toy):
    def __init__(self, *sizes):
        super().__init__()
        self.sizes = sizes

    def train_dataloader(self):
        return loader(self.sizes[min(self.current_epoch, len(self.sizes) - 1)])


def reloading(*sizes):
    return {"model": Reloading(*sizes), "batches": None, "val": None, "reload_dataloaders_every_n_epochs": 1}


def differing(schedule, *callbacks, match="differed from its plan", **options):
    with says(match):
        values = rates(*callbacks, ScheduleCallback(schedule), **{"max_epochs": 3, **options})
    return values


SHORTER = {
    "a limit beyond the stream": lambda: {"batches": DataLoader(Stream(4)), "limit_train_batches": 8},
    "a wrong length": lambda: {"batches": DataLoader(Sized(4))},
    "max_steps out of reach": lambda: {"batches": DataLoader(Stream(4)), "max_steps": 24},
}


@pytest.mark.parametrize("cause", SHORTER)
def test_a_shorter_run(cause):
    values = differing(Linear(), match="At step 4.*length was 24 steps and is 12", **SHORTER[cause]())
    assert values == close([1 - t / 24 for t in range(4)] + [1 - t / 12 for t in range(4, 12)])


@pytest.mark.parametrize("step", [4, 8])
@pytest.mark.parametrize(
    ("cause", "hook"),
    [
        *product(SHORTER, ["on_train_epoch_end", "on_train_epoch_start"]),
        ("max_steps out of reach", "on_train_batch_end"),
    ],
)
def test_its_resume_continues_exactly(cause, step, hook):
    values = differing(Linear(), save_at(step, hook), **SHORTER[cause]())
    assert rates(ScheduleCallback(Linear()), max_epochs=3, ckpt="saved.ckpt", **SHORTER[cause]()) == values[step:]


def test_a_longer_run_does_not_rise_and_resumes_exactly():
    values = differing(Linear(), every_step(), match="length was 12 steps and is 20", **reloading(4, 8))
    assert values == close([1 - t / 12 for t in range(4)] + [2 / 3 * (20 - t) / 16 for t in range(4, 20)])
    assert differing(Linear(), ckpt="steps/step=4.ckpt", **reloading(4, 8)) == values[4:]
    for step in (7, 12):
        options = {"max_epochs": 3, "ckpt": f"steps/step={step}.ckpt", **reloading(4, 8)}
        assert rates(ScheduleCallback(Linear()), **options) == values[step:]


@pytest.mark.parametrize(
    "schedule", [Cosine(), Cosine(length="3ep"), Cosine(warmup="25%"), MultiStep(["25%", "50%"], 0.5)], ids=repr
)
def test_data_that_keeps_growing(schedule, said):
    values = differing(schedule, **reloading(4, 8, 16))[3:]
    assert values == sorted(values, reverse=True)
    assert values[-1] == pytest.approx(0.25 if isinstance(schedule, MultiStep) else 0, abs=0.01)
    assert "At step 12 (epoch 2), the run differed" in said[-1]


def test_a_stream_that_outlasts_the_last_epoch():
    class Growing(Stream):
        def __iter__(self):
            self.length += 2
            return super().__iter__()

    values = differing(Linear(), batches=DataLoader(Growing(2)), limit_train_batches=20, max_epochs=2)
    assert values == sorted(values, reverse=True)
    assert 0 < values[-1] < 1 / 8  # The last value of the eight steps that were expected.


def test_limits_that_a_callback_changes():
    extend = at_step(2, lambda trainer: setattr(trainer.fit_loop, "max_epochs", 2))
    assert differing(Linear(), extend, max_epochs=4)[4:] == [0.5, 0.375, 0.25, 0.125]


def test_epochs_that_a_hook_keeps_cutting_short():
    model = Toy()
    model.on_train_batch_start = lambda batch, batch_idx: -1 if batch_idx == 2 else None
    assert differing(Linear(), model=model) == close([1, 11 / 12, 0.8, 0.7, 2 / 6, 1 / 6])


def test_an_explicit_total_stands_and_a_schedule_that_does_not_care_is_not_told():
    options = SHORTER["a limit beyond the stream"]
    assert rates(ScheduleCallback(Linear(), total_steps=12), max_epochs=3, **options()) == close(
        [1 - t / 12 for t in range(12)]
    )
    assert rates(ScheduleCallback(Constant(warmup=2)), max_epochs=3, **options()) == [0, 0.5] + [1] * 10


def test_lengths_in_epochs_fall_on_the_real_epochs():
    options = SHORTER["a limit beyond the stream"]
    assert differing(Step(0.5, "1ep"), **options()) == [1] * 4 + [0.5] * 4 + [0.25] * 4
    assert differing(MultiStep(["2ep"], 0.5), **options()) == [1] * 8 + [0.5] * 4
    assert differing(Constant(warmup="1ep"), **options()) == [0, 1 / 8, 2 / 8, 3 / 8] + [1] * 8


def test_a_restart_after_a_longer_cycle_reaches_the_peak():
    values = differing(CosineRestarts("2ep"), **reloading(4, 8))
    assert values[:12] == sorted(values[:12], reverse=True)
    assert values[12] == 1


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        (Step(0.5, "1ep"), lambda epoch: 0.5 ** int(epoch)),
        (Exponential(0.5, "2ep"), lambda epoch: 0.5 ** (epoch / 2)),
        (InversePower(1, "1ep"), lambda epoch: 1 / (1 + epoch)),
        (Repeat(Linear(), "1ep"), lambda epoch: 1 - epoch % 1),
        (Repeat(Linear(length="1ep")), lambda epoch: 1 - epoch % 1),
        (Repeat(Chain([Linear(length="1ep")])), lambda epoch: 1 - epoch % 1),
        (Repeat(Linear(), "1ep", period_growth=4), lambda epoch: 1 - epoch if epoch < 1 else (5 - epoch) / 4),
        (Cyclic("1ep"), lambda epoch: 1 - abs(epoch % 2 - 1)),
    ],
    ids=lambda each: repr(each) if not callable(each) else "",
)
def test_periods_in_epochs_under_changing_accumulation(schedule, formula):
    values = rates(ScheduleCallback(schedule), GradientAccumulationScheduler({1: 4}), batches=8, max_epochs=5)
    assert values == close([formula(epoch) for epoch in [t / 8 for t in range(8)] + [1 + t / 2 for t in range(8)]])


def test_a_period_in_steps_on_a_clock_of_epochs():
    rule = ScheduleCallback(Step(0.5, "4 steps"), interval="epoch")
    values = rates(rule, GradientAccumulationScheduler({1: 4}), batches=8, max_epochs=4)
    assert values == [1] * 8 + [0.25] * 4 + [0.125] * 2


def test_a_warmup_in_epochs_where_the_module_seldom_updates():
    class Seldom(Toy):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            if batch_idx % 4 == 3:
                self.optimizers().step()

    values = differing(Constant(warmup="1ep"), model=Seldom(), batches=8, max_epochs=None, max_steps=10)
    assert values == [0, 1 / 8] + [1] * 8


@pytest.mark.parametrize("options", [{"schedule": Constant(warmup="1%")}, {"new_group_warmup": "0.01ep"}])
def test_a_length_of_under_half_a_step_is_none(options):
    assert rates(ScheduleCallback(**options), batches=8, max_epochs=2) == [1] * 16


def test_a_length_of_under_half_an_epoch_is_told():
    with pytest.warns(UserWarning, match="rounds to nothing"):
        assert rates(ScheduleCallback(WSD("2 steps"), interval="epoch"), batches=8, max_epochs=2) == [1] * 16
