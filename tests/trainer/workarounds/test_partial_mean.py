import pytest
import torchmetrics

from lightning_lr import Plateau, ScheduleCallback
from tests.harness import Toy, every_step, fit, needs_lightning, rates, says

LOSSES = [9, 9, 9, 9, 2, 2, 12, 12, 5, 5, 5, 5]  # The means of the epochs are 9, 7 and 5.
OPTIONS = {"val": None, "max_epochs": 3}


class Logging(Toy):
    def __init__(self, as_object=False):
        super().__init__()
        self.mean = torchmetrics.MeanMetric() if as_object else None

    def training_step(self, batch, batch_idx):
        loss = float(LOSSES[self.global_step])
        if self.mean is not None:
            self.mean.update(loss)
        self.log("mean", loss if self.mean is None else self.mean, on_step=False, on_epoch=True, batch_size=1)
        return super().training_step(batch, batch_idx)


def rule():
    return ScheduleCallback(plateau=Plateau("mean", mode="min", patience=0))


@needs_lightning("2.5")
def test_stock_lightning_loses_the_first_batches():
    fit(every_step(), model=Logging(), **OPTIONS)
    assert fit(model=Logging(), ckpt="steps/step=6.ckpt", val=None, max_epochs=2).callback_metrics["mean"] == 12


@pytest.mark.parametrize("step", [5, 6, 7])
def test_the_reading_is_that_of_the_whole_epoch_also_after_two_resumes(step):
    fit(rule(), every_step(), model=Logging(), **OPTIONS)
    assert rates(rule(), every_step("again"), model=Logging(), ckpt="steps/step=5.ckpt", **OPTIONS) == [1] * 7
    folder = "steps" if step == 5 else "again"
    trainer = fit(rule(), model=Logging(), ckpt=f"{folder}/step={step}.ckpt", val=None, max_epochs=2)
    assert trainer.callback_metrics["mean"] == 7


def test_the_partial_reading_of_a_metric_object_is_left_out():
    fit(rule(), every_step(), model=Logging(as_object=True), **OPTIONS)
    with says("lacks the batches before the resume"):
        assert rates(rule(), model=Logging(as_object=True), ckpt="steps/step=6.ckpt", **OPTIONS) == [1] * 6
