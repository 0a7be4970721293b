from lightning_lr import Plateau, ScheduleCallback
from tests.harness import checkpoint_at, fit, needs_lightning, on


def validated_steps(*callbacks, ckpt):
    steps = []
    fit(*callbacks, on("on_validation_end", lambda trainer: steps.append(trainer.global_step)), max_epochs=2, ckpt=ckpt)
    return steps


@needs_lightning("2.5")
def test_the_fault_on_stock_lightning_and_its_repair():
    path = checkpoint_at(4, ScheduleCallback(plateau=Plateau()), max_epochs=2)
    assert validated_steps(ckpt=path) == [8]
    assert validated_steps(ScheduleCallback(plateau=Plateau()), ckpt=path) == [4, 8]
