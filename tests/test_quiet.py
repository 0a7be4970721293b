"""Ordinary, correct runs give no warning. The suite turns each of this library's warnings into an error."""

from functools import partial

import pytest
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

from lightning_lr import WSD, Constant, Cooldown, Cosine, Linear, Plateau, ScheduleCallback
from tests.harness import Stock, Stream, Toy, at_step, checkpoint_at, fit, stop


def rule(schedule=None, **options):
    return ScheduleCallback(schedule or Cosine(warmup="10%"), **options)


def resumed(first, second, **options):
    return fit(second, ckpt=checkpoint_at(8, first, max_epochs=4), **{"max_epochs": 4} | options)


def logs_its_rate():
    model = Toy()
    model.on_train_batch_start = lambda *_: model.log("lr", model.optimizers().param_groups[0]["lr"])
    return model


def requeued_after_its_end():
    fit(rule(Linear(), budget="8 samples"), ModelCheckpoint("c", "end"))
    return fit(rule(Linear(), budget="8 samples"), ckpt="c/end.ckpt")


RUNS = {
    "early stopping": (lambda: fit(rule(), EarlyStopping("val_loss", patience=1), max_epochs=50), 24),
    "early stopping beside a plateau": (
        lambda: fit(rule(Constant(), plateau=Plateau(patience=1)), EarlyStopping("val_loss"), max_epochs=50),
        16,
    ),
    "max_time": (lambda: fit(rule(), max_time={"seconds": 0}, max_epochs=50), 0),
    "a stop in the warmup": (lambda: fit(rule(plateau=Plateau()), at_step(2, stop), max_epochs=50), 2),
    "one job of a longer plan": (lambda: fit(rule(total_steps=40), max_steps=8), 8),
    "a short test": (lambda: fit(rule(Linear(warmup="1%")), max_steps=8), 8),
    "a warmup by epochs": (lambda: fit(rule(Cosine(warmup=1), interval="epoch"), max_epochs=3), 12),
    "a stream that ends early": (lambda: fit(rule(), batches=DataLoader(Stream(4)), max_epochs=2, max_steps=40), 8),
    "a budget with no other limit": (lambda: fit(rule(Linear(), budget="8 samples")), 8),
    "a deadline that is not reached": (
        lambda: fit(rule(Constant(), cooldown=Cooldown("10%", when="deadline")), max_time={"hours": 1}, max_epochs=2),
        8,
    ),
    "a cooldown that is never asked for": (
        lambda: resumed(*[rule(Constant(), cooldown=Cooldown(12)) for _ in range(2)], min_epochs=4),
        16,
    ),
    "a resume": (lambda: resumed(rule(plateau=Plateau()), rule(plateau=Plateau())), 16),
    "a resume on more devices": (lambda: resumed(rule(), rule(), batches=2), 12),
    "an extension": (lambda: resumed(rule(WSD()), rule(WSD(), on_change="follow"), max_epochs=8), 32),
    "a smooth extension": (lambda: resumed(rule(), rule(on_change="smooth"), max_epochs=8), 32),
    "a kept plan": (lambda: resumed(rule(), rule(on_change="keep"), max_epochs=8), 32),
    "a branch": (lambda: resumed(rule(), rule(cooldown=Cooldown(4, when="resume")), max_epochs=99), 12),
    "a job that is requeued after its end": (requeued_after_its_end, 8),
    "a replaced scheduler": (
        lambda: fit(rule(replace_scheduler=True), model=Stock(partial(StepLR, step_size=1)), max_epochs=2),
        8,
    ),
    "an end value above a low peak": (
        lambda: fit(rule(Cosine(end_value=0.1)), model=Toy([1.0, 0.01]), max_epochs=2),
        8,
    ),
    "a module that logs its rate": (
        lambda: fit(rule(), LearningRateMonitor(), model=logs_its_rate(), logger=CSVLogger("logs"), max_steps=60),
        60,
    ),
}


@pytest.mark.filterwarnings("error:lightning_lr")
@pytest.mark.parametrize("name", RUNS)
def test_it_runs_to_its_end_without_a_warning(name):
    run, steps = RUNS[name]
    assert run().global_step == steps
