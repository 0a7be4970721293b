from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_lr import ScheduleCallback
from tests.harness import checkpoint_at, fit, needs_lightning


def steps_after_two_resumes(callbacks, folder):
    first = checkpoint_at(4, *callbacks(), folder=f"{folder}1", max_epochs=5)
    second = checkpoint_at(12, *callbacks(), folder=f"{folder}2", max_epochs=5, ckpt=first)
    return fit(*callbacks(), max_epochs=5, ckpt=second).global_step


@needs_lightning("2.5")
def test_the_fault_on_stock_lightning_and_its_repair():
    assert steps_after_two_resumes(list, "stock") == 24
    assert steps_after_two_resumes(lambda: [ScheduleCallback()], "ours") == 20


def test_an_epoch_that_max_steps_cut_short_on_stock_lightning_and_its_repair():
    fit(ScheduleCallback(), max_steps=6).save_checkpoint("cut.ckpt")
    options = {"max_steps": 100, "max_epochs": 3, "ckpt": "cut.ckpt"}
    assert fit(**options).global_step < 12
    assert fit(ScheduleCallback(), **options).global_step == 12


@needs_lightning("2.5")
def test_a_stateful_loader_at_its_end_on_stock_lightning_and_its_repair():
    def options():
        return {"batches": StatefulDataLoader(range(4)), "max_epochs": 3}

    path = checkpoint_at(4, ScheduleCallback(), **options())
    assert fit(ckpt=path, **options()).global_step == 8
    assert fit(ScheduleCallback(), ckpt=path, **options()).global_step == 12
