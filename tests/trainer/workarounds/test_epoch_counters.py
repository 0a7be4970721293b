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
