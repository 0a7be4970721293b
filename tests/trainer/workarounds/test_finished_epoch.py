import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_lr import Linear, ScheduleCallback
from tests.harness import Stream, checkpoint_at, close, fit, needs_lightning, on, rates


def epoch_end_checkpoint(step, *callbacks, **options):
    fit(*callbacks, ModelCheckpoint("epochs", "{step}", save_top_k=-1), **options)
    return f"epochs/step={step}.ckpt"


def batch_indices(*callbacks, **options):
    seen = []
    fit(*callbacks, on("on_train_batch_start", lambda trainer: seen.append(trainer.fit_loop.batch_idx)), **options)
    return seen


def test_the_fault_on_stock_lightning_and_its_repair():
    options = {"max_steps": 8, "val": None}
    path = epoch_end_checkpoint(4, ScheduleCallback(), **options)
    assert batch_indices(ckpt=path, **options) == [4, 0, 1, 2]
    assert batch_indices(ScheduleCallback(), ckpt=path, **options) == [0, 1, 2, 3]


@needs_lightning("2.5")
def test_the_fault_with_a_stream_and_its_repair():
    options = {"max_epochs": 2, "val": None, "batches": DataLoader(Stream(3))}
    path = checkpoint_at(3, ScheduleCallback(), **options)
    assert batch_indices(ckpt=path, **options) == [3, 4, 5]
    assert batch_indices(ScheduleCallback(), ckpt=path, **options) == [0, 1, 2]


def test_by_epoch_under_max_steps():
    def rule():
        return ScheduleCallback(Linear(), interval="epoch")

    path = epoch_end_checkpoint(68, rule(), max_steps=80, val=None)
    assert rates(rule(), max_steps=80, val=None, ckpt=path) == close([0.15] * 4 + [0.1] * 4 + [0.05] * 4)


@pytest.mark.parametrize("val", [None, 2])
def test_under_both_limits(val):
    options = {"max_epochs": 12, "max_steps": 1000, "val": val}
    path = epoch_end_checkpoint(4, ScheduleCallback(Linear()), **options)
    assert rates(ScheduleCallback(Linear()), ckpt=path, **options) == close([1 - t / 48 for t in range(4, 48)])
