from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lightning_lr import ScheduleCallback
from tests.harness import checkpoint_at, fit, needs_lightning


@needs_lightning("2.5")
def test_the_fault_on_stock_lightning_and_its_repair():
    options = {"batches": 8, "max_epochs": 2}
    path = checkpoint_at(9, GradientAccumulationScheduler({1: 4}), ScheduleCallback(), **options)
    assert fit(GradientAccumulationScheduler({1: 4}), ckpt=path, **options).global_step == 9 + 4
    assert fit(GradientAccumulationScheduler({1: 4}), ScheduleCallback(), ckpt=path, **options).global_step == 9 + 1
