"""Modules that return a scheduler, and runs that began with one."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau, StepLR

from lightning_lr import Constant, Function, Linear, Plateau, ScheduleCallback, ScheduledLR, find_peak
from tests.frozen.cases import Growing
from tests.harness import (
    FALL,
    Stock,
    Toy,
    at_step,
    checkpoint_at,
    close,
    every_step,
    fit,
    loader,
    rates,
    stock_plateau,
    trainer_with,
    used,
)


def each_step(factory):
    return lambda optimizer: {"scheduler": factory(optimizer), "interval": "step"}


def replacing(schedule=None, **options):
    return ScheduleCallback(schedule or Linear(), replace_scheduler=True, **options)


@pytest.mark.parametrize(
    "scheduler",
    [
        each_step(partial(LambdaLR, lr_lambda=lambda step: min(step / 100, 1))),
        each_step(partial(OneCycleLR, max_lr=1.0, total_steps=2, cycle_momentum=False)),
        each_step(partial(CyclicLR, base_lr=0.01, max_lr=1.0, cycle_momentum=False)),
        each_step(partial(ScheduledLR, schedule=Constant(warmup=100))),
        lambda optimizer: {"scheduler": ReduceLROnPlateau(optimizer), "monitor": "never_logged"},
    ],
)
def test_it_is_dropped_and_its_peak_recovered_fresh_and_resumed(scheduler, said):
    with pytest.raises(ValueError, match="replace_scheduler=True"):
        fit(ScheduleCallback(Linear()), model=Stock(scheduler), max_steps=4)
    path = checkpoint_at(2, replacing(), model=(model := Stock(scheduler)), max_steps=4)
    assert used(model.trainer.optimizers[0]) == FALL
    assert "is dropped. The optimizer's peak is 1." in said[0]
    torch.load(path, weights_only=True)
    assert rates(replacing(), model=Stock(scheduler), max_steps=4, ckpt=path) == FALL[2:]


def test_the_module_may_step_it_and_read_it():
    class Manual(Stock):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            seen.append(self.lr_schedulers().get_last_lr()[0])
            self.optimizers().step()
            self.lr_schedulers().step()

    seen = []
    assert rates(replacing(), model=Manual(partial(StepLR, step_size=1)), max_epochs=1) == seen == FALL


def test_a_group_that_no_rule_owns_is_not_left_in_the_dropped_warmup():
    model = Stock(each_step(partial(LambdaLR, lr_lambda=lambda step: min(step / 9, 1))), [1.0, 0.1])
    assert used(fit(replacing(groups=0), model=model, max_steps=2).optimizers[0], 1) == [0.1, 0.1]


def test_peak_sets_the_highest_group_and_keeps_the_ratios():
    def run(peak, **options):
        optimizer = fit(
            ScheduleCallback(Linear(), peak=peak), model=Toy([0.1, 2.0]), max_steps=4, **options
        ).optimizers[0]
        return used(optimizer, 0) + used(optimizer, 1)

    assert run(0.5) == close([0.025 * share for share in FALL] + [0.5 * share for share in FALL])
    path = checkpoint_at(2, ScheduleCallback(Linear(), peak=0.5), model=Toy([0.1, 2.0]), max_steps=4)
    assert run(0.5, ckpt=path) == close([0.0125, 0.00625, 0.25, 0.125])
    with pytest.warns(UserWarning, match="the peak of lr/1 was 0.5 and is 0.1"):
        assert run(0.1, ckpt=path) == close([0.0025, 0.00125, 0.05, 0.025])


def test_peak_with_a_late_group():
    path = checkpoint_at(4, ScheduleCallback(peak=0.5), model=Growing(), max_steps=5)
    assert used(fit(ScheduleCallback(peak=0.5), model=Growing(), max_steps=5, ckpt=path).optimizers[0], 1) == [0.05]


@pytest.fixture
def twice_cut():
    def scheduler(optimizer):
        return stock_plateau(optimizer) | {"scheduler": ReduceLROnPlateau(optimizer, patience=1)}

    fit(ModelCheckpoint("stock", "{step}", save_top_k=-1), model=Stock(scheduler, [0.1]), batches=1, max_epochs=7)
    return "stock/step=7.ckpt"


@pytest.mark.parametrize("model", [lambda: Toy([0.1]), lambda: Stock(peaks=[0.1])])
def test_a_stock_plateau_rule_is_taken_over(twice_cut, model, said):
    rule = replacing(Constant(), plateau=Plateau(patience=1))
    assert rates(rule, model=model(), batches=1, max_epochs=9, ckpt=twice_cut) == close([1e-3, 1e-4])
    assert any("a rate of 0.001, a best of 1 and 1 reading without improvement" in line for line in said)


def test_without_a_plateau_rule_the_jump_is_told(twice_cut):
    with pytest.warns(UserWarning, match="jumps from the checkpoint's 0.001 to 0.1"):
        fit(ScheduleCallback(), model=Toy([0.1]), batches=1, max_epochs=9, ckpt=twice_cut)


@pytest.mark.parametrize(("batches", "steps"), [(4, 8), (1000, 30)])
def test_a_scheduled_lr_that_lightning_steps_once_an_epoch(batches, steps):
    model = Stock(partial(ScheduledLR, schedule=Linear(warmup=10), total_steps=100))
    with pytest.raises(ValueError, match='once an epoch.*"interval": "step"'):
        fit(model=model, batches=batches, max_steps=steps)
    assert model.global_step <= 1


def test_a_scheduled_lr_whose_length_is_the_epochs_may_be_stepped_so():
    model = Stock(partial(ScheduledLR, schedule=Linear(), total_steps=2))
    assert rates(model=model, batches=30, max_epochs=2) == [1] * 30 + [0.5] * 30


def noam(step):
    return min((step + 1) ** -0.5, (step + 1) * 400**-1.5) / 25


class WarmsUpToATarget(LRScheduler):
    def get_lr(self):
        return [base + (1e-3 - base) * min(self.last_epoch / 30, 1) for base in self.base_lrs]


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize(
    ("factory", "own", "peaks"),
    [
        (partial(LambdaLR, lr_lambda=noam), [1.0, 0.5], [0.002, 0.001]),
        (partial(LambdaLR, lr_lambda=lambda step: min(1 + step, 10)), [1e-4, 1e-5], [1e-3, 1e-4]),
        (partial(LambdaLR, lr_lambda=lambda step: 0.1), [1.0, 0.5], [0.1, 0.05]),
        (partial(LambdaLR, lr_lambda=lambda step: 1 + step), [1.0, 0.5], [2, 1]),
        (WarmsUpToATarget, [1e-4, 1e-5], [1e-3, 1e-3]),
    ],
)
def test_the_peak_is_the_highest_rate_that_the_dropped_scheduler_would_reach(factory, own, peaks, interval):
    def run(*callbacks, **options):
        model = Stock(lambda optimizer: {"scheduler": factory(optimizer), "interval": interval}, own)
        options |= {"model": model, "batches": 1, "max_steps": 2, "max_epochs": 2}
        optimizer = fit(replacing(), *callbacks, **options).optimizers[0]
        return [used(optimizer, group)[-1] for group in (0, 1)]

    assert run(every_step()) == run(ckpt="steps/step=1.ckpt") == close([peak / 2 for peak in peaks])


def test_timms_scheduler_is_stepped_in_its_own_way(timm):
    model = Stock(each_step(partial(timm.CosineLRScheduler, t_initial=10, warmup_t=5, t_in_epochs=False)))
    model.lr_scheduler_step = lambda scheduler, metric: scheduler.step_update(model.global_step)
    assert rates(replacing(Constant()), model=model, max_steps=1) == close([0.8])


def test_the_search_starts_from_that_peak():
    model, trainer = Stock(each_step(partial(LambdaLR, lr_lambda=noam))), trainer_with(replacing(), max_steps=8)
    with pytest.warns(UserWarning, match="No result"):
        assert find_peak(trainer, model, loader(4), loader(1), cost=1).start == close(0.002)


@pytest.mark.parametrize("schedule", [partial(LambdaLR, lr_lambda=noam), Function(noam)])
def test_the_dropped_scheduler_given_again_keeps_its_rates(schedule):
    model = Stock(each_step(partial(LambdaLR, lr_lambda=noam)))
    assert rates(replacing(schedule), model=model, max_steps=4) == close(list(map(noam, range(4))))


def test_another_scheduler_with_a_scale_of_its_own_keeps_its_rates():
    model, other = Stock(each_step(partial(LambdaLR, lr_lambda=noam))), lambda step: noam(step) * 3
    assert rates(replacing(partial(LambdaLR, lr_lambda=other)), model=model, max_steps=2) == close([other(0), other(1)])


def test_a_dropped_swalr_takes_nothing_over():
    model = Stock(each_step(partial(torch.optim.swa_utils.SWALR, swa_lr=0.1)))
    assert rates(ScheduleCallback(Linear(), replace_scheduler=True), model=model, max_steps=4) == [1, 0.75, 0.5, 0.25]


class NeedsAMetric(ReduceLROnPlateau):
    def step(self, metrics, epoch=None):
        super().step(metrics)


@pytest.mark.parametrize(
    "factory",
    [
        lambda model: partial(LambdaLR, lr_lambda=lambda _: noam(model.global_step)),
        lambda model: partial(LambdaLR, lr_lambda=lambda step: step / 1e9),
        lambda model: NeedsAMetric,
        lambda model: partial(torch.optim.lr_scheduler.ExponentialLR, gamma=1.1),
    ],
)
def test_a_peak_that_cannot_be_found_is_asked_for(factory, monkeypatch):
    monkeypatch.setattr("lightning_lr.control.tops.MOST_STEPS", 30_000)
    model = Stock(lambda optimizer: {"scheduler": factory(model)(optimizer), "monitor": "val_loss"})
    with pytest.raises(ValueError, match="peak="):
        fit(replacing(), model=model, max_steps=4)
    assert rates(replacing(peak=0.5), model=model, max_steps=2) == [0.5, 0.25]


def test_a_parameter_that_is_unfrozen_but_in_no_optimizer():
    class Partly(Toy):
        def groups(self):
            self.weights[2].requires_grad_(False)
            return [{"params": list(self.weights)[:2], "lr": 1.0}]

    unfreeze = at_step(2, lambda trainer: trainer.lightning_module.requires_grad_(True))
    assert rates(ScheduleCallback(), model=Partly(), max_steps=4) == [1] * 4
    with pytest.warns(UserWarning, match="weights.2 was unfrozen.*add_param_group"):
        fit(ScheduleCallback(), unfreeze, model=Partly(), max_steps=4)
