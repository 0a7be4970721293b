import csv
import re

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_lr import Constant, Linear, Plateau, ScheduleCallback
from tests.harness import SGD, Toy, checkpoint_at, close, fit, on, used


def from_csv(logger, key):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row.get(key)}


def from_tensorboard(logger, key):
    return {event.step: event.value for event in EventAccumulator(logger.log_dir).Reload().Scalars(key)}


@pytest.mark.parametrize(
    ("every", "accumulation", "resumed"), [(1, 1, False), (3, 1, False), (2, 4, False), (2, 1, True)]
)
def test_every_logger_gets_the_used_value_at_the_steps_of_the_loss(every, accumulation, resumed):
    options = {"batches": 10, "max_steps": 9, "accumulate_grad_batches": accumulation}
    path = checkpoint_at(3, ScheduleCallback(Linear()), **options) if resumed else None
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    fit(ScheduleCallback(Linear()), logger=loggers, log_every_n_steps=every, ckpt=path, **options)
    for read, logger in zip((from_csv, from_tensorboard), loggers, strict=True):
        steps = list(read(logger, "train_loss"))
        assert len(steps) >= 3
        assert read(logger, "lr") == pytest.approx({step: 1 - step / 9 for step in steps})


def test_a_step_axis_of_the_users_own():
    class Tokens(Toy):
        def training_step(self, batch, batch_idx):
            self.log("step", 100.0 * self.global_step)
            return super().training_step(batch, batch_idx)

    logger = CSVLogger("csv")
    fit(ScheduleCallback(Linear()), model=Tokens(), logger=logger, log_every_n_steps=1, max_steps=2)
    assert from_csv(logger, "lr") == {0: 1, 100: 0.5}


@pytest.mark.parametrize("monitor_first", [False, True])
def test_the_learning_rate_monitor_agrees_wherever_it_stands(monitor_first):
    callbacks = [ScheduleCallback(Constant(warmup=2), plateau=Plateau(patience=0)), LearningRateMonitor()]
    logger = CSVLogger("csv")
    trainer = fit(*callbacks[:: -1 if monitor_first else 1], logger=logger, log_every_n_steps=1, max_epochs=3)
    expected = dict(enumerate([0, 0.5, *[1] * 6, *[0.1] * 4]))
    assert from_csv(logger, "lr-Recording") == from_csv(logger, "lr") == expected
    assert dict(enumerate(used(trainer.optimizers[0]))) == expected


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_the_progress_bar_shows_a_small_rate(bar, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("rich._console", None)
    fit(ScheduleCallback(), bar(), model=Toy([3e-5]), enable_progress_bar=True, max_epochs=1)
    assert re.search(r"lr(=|: )3e-0?5", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("peaks", "expected"),
    [
        ([1.0], {"lr": 0.5}),
        ([1.0, 2.0], {"lr/0": 0.5, "lr/1": 1}),
        ({"head": 1.0, "body": 2.0}, {"lr/head": 0.5, "lr/body": 1}),
    ],
)
def test_callback_metrics_without_a_logger(peaks, expected):
    metrics = fit(ScheduleCallback(Linear()), model=Toy(peaks), max_steps=2).callback_metrics
    assert {key: value for key, value in metrics.items() if key.startswith("lr")} == expected


def test_many_groups_are_all_current_and_the_bar_shows_one():
    class Many(Toy):
        def configure_optimizers(self):
            return SGD([{"params": [torch.zeros(1)], "lr": peak, "name": "same"} for peak in range(1, 13)])

    seen = []
    watcher = on("on_train_batch_end", lambda trainer: seen.append(float(trainer.callback_metrics["lr/same-3"])))
    trainer = fit(ScheduleCallback(Linear()), watcher, model=Many(), max_steps=4)
    assert seen == close([4, 3, 2, 1])
    assert trainer.progress_bar_metrics == {"lr/same-11": 3}


def test_logging_can_be_turned_off():
    logger = CSVLogger("csv")
    trainer = fit(ScheduleCallback(Linear(), log=False), logger=logger, log_every_n_steps=1, max_steps=2)
    assert from_csv(logger, "lr") == {}
    assert "lr" not in trainer.callback_metrics
    assert used(trainer.optimizers[0]) == [1, 0.5]
