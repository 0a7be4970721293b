import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lr.trainer.adapters import checkpoint_files
from lightning_lr.trainer.workarounds.saved_only_as_last import has_saved_final_step
from tests.harness import LIGHTNING, fit


@pytest.mark.skipif(LIGHTNING.release >= (2, 5), reason="the fault is known of Lightning 2.4")
def test_the_fault_on_stock_lightning():
    saver = ModelCheckpoint("steps", "{step}", every_n_train_steps=3, save_last=True)
    fit(saver, max_epochs=2)
    assert checkpoint_files.last_saved_step(saver) == 8
    assert saver.best_model_path.endswith("step=6.ckpt")


@pytest.mark.parametrize("save_last", [None, True])
@pytest.mark.parametrize(
    ("period", "saved"),
    [
        ({"every_n_train_steps": 4}, True),
        ({"every_n_train_steps": 3}, False),
        ({"every_n_epochs": 2}, True),
        ({"every_n_epochs": 3}, False),
    ],
)
def test_has_saved_final_step(period, saved, save_last):
    saver = ModelCheckpoint("steps", save_last=save_last, **period)
    assert has_saved_final_step(saver, fit(saver, max_epochs=2)) is saved
