import pytest
import pytorch_lightning

from lightning_lr import Constant, Linear, ScheduleCallback, preview
from tests.harness import Steps, Toy, at_step, fit, loader, on, rates, save_at, stop, trainer_with


def test_the_fault_on_stock_lightning():
    seen = []
    fit(on("setup", lambda trainer: seen.append(trainer.max_epochs)), at_step(1, stop))
    assert seen == [1000]


@pytest.mark.parametrize("schedule", [Linear(), Constant(warmup="5%")])
def test_lightnings_own_limit_is_no_length_and_the_users_is(schedule):
    with pytest.raises(ValueError, match="max_epochs.*1,000 epochs"):
        fit(ScheduleCallback(schedule))
    with pytest.raises(ValueError, match="1,000 epochs"):
        preview(trainer_with(ScheduleCallback(schedule)), Toy(), loader(4))
    assert preview(trainer_with(ScheduleCallback(schedule), max_epochs=1000), Toy(), loader(4)).total_steps == 4000


def test_under_its_other_name_too():
    class Model(Steps, pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.build([1.0], 1.0)

    with pytest.raises(ValueError, match="1,000 epochs"):
        fit(ScheduleCallback(Linear()), model=Model(), cls=pytorch_lightning.Trainer)


@pytest.mark.slow
def test_a_budget_outlasts_it_also_in_a_resume():
    options = {"batches": 1, "val": None}
    assert len(rates(ScheduleCallback(Linear(), budget="1005 samples"), save_at(1002), **options)) == 1005
    assert len(rates(ScheduleCallback(Linear(), budget="1005 samples"), ckpt="saved.ckpt", **options)) == 3


def test_a_run_that_was_planned_over_1000_epochs_goes_on():
    whole = rates(ScheduleCallback(Linear()), save_at(2), at_step(4, stop), max_epochs=1000)
    assert rates(ScheduleCallback(Linear()), at_step(4, stop), ckpt="saved.ckpt") == whole[2:]
