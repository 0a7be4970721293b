import pytest

from lightning_lr import Linear, ScheduleCallback
from tests.frozen.cases import Growing
from tests.harness import checkpoint_at, close, fit, used


def test_the_fault_on_stock_lightning_and_its_repair():
    path = checkpoint_at(6, ScheduleCallback(Linear()), model=Growing(), max_steps=8)
    with pytest.raises(ValueError, match="different number of parameter groups"):
        fit(model=Growing(), max_steps=8, ckpt=path)
    trainer = fit(ScheduleCallback(Linear()), model=Growing(), max_steps=8, ckpt=path)
    assert used(trainer.optimizers[0], 1) == close([0.025, 0.0125])
