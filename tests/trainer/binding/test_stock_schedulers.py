"""Modules that return a scheduler, and runs that began with one."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR, ReduceLROnPlateau, StepLR

from lightning_lr import Constant, Linear, Plateau, ScheduleCallback, ScheduledLR
from tests.frozen.cases import Growing
from tests.harness import FALL, Stock, Toy, at_step, checkpoint_at, close, fit, rates, stock_plateau, told, used


def each_step(factory):
    return lambda optimizer: {"scheduler": factory(optimizer), "interval": "step"}


def replacing(schedule=None, **options):
    return ScheduleCallback(schedule or Linear(), replace_scheduler=True, **options)


@pytest.mark.parametrize(
    "scheduler",
    [
        each_step(partial(LambdaLR, lr_lambda=lambda step: step / 100)),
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
    model = Stock(each_step(partial(LambdaLR, lr_lambda=lambda step: 0.0)), [1.0, 0.1])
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


def test_peak_with_a_late_group_and_with_absolute_rates():
    path = checkpoint_at(4, ScheduleCallback(peak=0.5), model=Growing(), max_steps=5)
    assert used(fit(ScheduleCallback(peak=0.5), model=Growing(), max_steps=5, ckpt=path).optimizers[0], 1) == [0.05]
    with pytest.warns(UserWarning, match="peak= has no effect"):
        fit(ScheduleCallback(partial(OneCycleLR, max_lr=0.1, total_steps=9), peak=0.5), max_steps=1)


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
    with pytest.warns(UserWarning, match='several updates.*"interval": "step"') as caught:
        fit(model=model, batches=batches, max_steps=steps)
    assert len(told(caught)) == 1


def test_a_parameter_that_is_unfrozen_but_in_no_optimizer():
    class Partly(Toy):
        def groups(self):
            self.weights[2].requires_grad_(False)
            return [{"params": list(self.weights)[:2], "lr": 1.0}]

    unfreeze = at_step(2, lambda trainer: trainer.lightning_module.requires_grad_(True))
    assert rates(ScheduleCallback(), model=Partly(), max_steps=4) == [1] * 4
    with pytest.warns(UserWarning, match="weights.2 was unfrozen.*include_frozen=True"):
        fit(ScheduleCallback(), unfreeze, model=Partly(), max_steps=4)
