import csv
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_lr import Constant, Cooldown, Linear, Plateau, ScheduleCallback
from tests.frozen.cases import Growing
from tests.harness import SGD, Toy, at_step, checkpoint_at, close, fit, on, used


def from_csv(logger, key):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return {int(float(row["step"])): float(row[key]) for row in csv.DictReader(file) if row.get(key)}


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


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_train_batch_end"])
def test_the_rate_is_on_the_axis_of_the_loss_wherever_step_is_logged(hook):
    model, logger = Toy(), CSVLogger("csv")
    setattr(
        model, hook, lambda *args: model.log("step", float(model.current_epoch + 10 * model.global_step * bool(args)))
    )
    fit(ScheduleCallback(Linear()), model=model, logger=logger, log_every_n_steps=2, max_epochs=2)
    steps = list(from_csv(logger, "train_loss"))
    assert steps == ([1, 3, 5, 7] if "validation" in hook else [20, 40, 61, 81])
    assert from_csv(logger, "lr") == dict(zip(steps, [7 / 8, 5 / 8, 3 / 8, 1 / 8], strict=True))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert [row["epoch"] for row in csv.DictReader(file) if row["lr"]] == ["0", "0", "1", "1"]


def test_the_last_step_of_a_cooldown_is_logged():
    rule, logger = ScheduleCallback(cooldown=Cooldown(4, shape="linear")), CSVLogger("csv")
    fit(rule, at_step(1, lambda trainer: rule.start_cooldown()), logger=logger, log_every_n_steps=50, max_steps=99)
    assert from_csv(logger, "lr") == {4: 0.25}
    assert list(from_csv(logger, "train_loss")) == [4]


class Many(Toy):
    def configure_optimizers(self):
        return SGD([{"params": [torch.zeros(1)]} for _ in range(9)], lr=1.0)


def test_a_value_that_somebody_keeps_is_not_changed():
    kept = []
    keeper = on("on_train_batch_end", lambda trainer: kept.append(trainer.callback_metrics["lr/0"]))
    trainer = fit(ScheduleCallback(Linear()), keeper, EarlyStopping("lr/0", patience=1), model=Many(), max_epochs=4)
    assert trainer.global_step == 16
    assert [float(value) for value in kept] == [1 - t / 16 for t in range(16)]


@pytest.mark.slow
def test_mlflows_file_store_when_a_group_joins(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(save_dir=str(Path("mlruns").resolve()))
    fit(ScheduleCallback(Linear()), model=Growing(), logger=logger, log_every_n_steps=1, max_steps=4)
    logged = {key: logger.experiment.get_metric_history(logger.run_id, key) for key in ("lr", "lr-head", "lr-late")}
    assert {key: [point.value for point in points] for key, points in logged.items()} == {
        "lr": [1, 0.75, 0.5],
        "lr-head": [0.25],
        "lr-late": [0.025],
    }


def test_mlflows_file_store_beside_a_key_of_the_module(monkeypatch):
    class Model(Toy):
        def on_train_batch_start(self, *_):
            self.log("lr/mine", 2.0)

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(save_dir=str(Path("mlruns").resolve()))
    fit(ScheduleCallback(Linear()), model=Model(), logger=logger, log_every_n_steps=1, max_steps=2)
    assert [point.value for point in logger.experiment.get_metric_history(logger.run_id, "lr-all")] == [1, 0.5]


def calls_of(model, batches=10, val=None, **options):
    """Each call that a logger gets in four epochs of a linear decay, as its step and its metrics."""
    calls = []

    class Recording(CSVLogger):
        def log_metrics(self, metrics, step=None):
            calls.append((step, metrics))

    options |= {"batches": batches, "val": val, "logger": Recording("csv"), "max_epochs": 4}
    fit(ScheduleCallback(Linear()), model=model, **options)
    return calls


def logging(own_step=False, **options):
    class Model(Toy):
        def training_step(self, batch, batch_idx):
            if options:
                self.log("loss", 1.0, batch_size=1, **options)
            if own_step:
                self.log("step", float(self.current_epoch), batch_size=1, **options)
            return self.weights[0].sum()

    return Model()


def test_the_rate_travels_in_the_call_that_logs_the_loss():
    calls = calls_of(logging(on_step=True), log_every_n_steps=1)
    assert calls == [(t, {"loss": 1, "lr": close(1 - t / 40), "epoch": t // 10}) for t in range(40)]


@pytest.mark.parametrize("every", [50, 10])
@pytest.mark.parametrize("own_step", [False, True])
def test_the_rate_stands_beside_a_loss_that_is_logged_by_epoch(own_step, every):
    calls = calls_of(logging(own_step, on_step=False, on_epoch=True), log_every_n_steps=every)
    last_steps = enumerate([9, 19, 29, 39])
    assert calls == [(e if own_step else t, {"loss": 1, "lr": close(1 - t / 40), "epoch": e}) for e, t in last_steps]


def test_no_point_lies_on_another_axis_than_the_modules_own():
    calls = calls_of(logging(own_step=True, on_step=False, on_epoch=True), log_every_n_steps=3)
    assert [step for step, _ in calls] == [0, 1, 2, 3]


def test_the_rate_stands_beside_the_validation_loss_if_that_is_the_only_one():
    calls = calls_of(logging(), val=1)
    assert [(step, metrics["lr"]) for step, metrics in calls] == [(t, close(1 - t / 40)) for t in (9, 19, 29, 39)]


def test_a_key_of_the_users_own_stays_theirs():
    model = Toy()
    model.on_train_batch_start = lambda *args: model.log("lr", 7.0)
    assert [metrics["lr"] for _, metrics in calls_of(model, batches=1, log_every_n_steps=1)] == [7] * 4


@pytest.mark.parametrize("saves_its_own", [False, True])
def test_tensorboards_event_file_has_the_plan(saves_its_own):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    class Saving(Toy):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()

    logger = TensorBoardLogger("logs")
    fit(ScheduleCallback(Linear(warmup=2)), model=Saving() if saves_its_own else Toy(), logger=logger, max_steps=4)
    content = EventAccumulator(logger.log_dir).Reload().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    shown = metadata.parse_session_start_info_plugin_data(content).hparams
    assert shown["schedule/warmup"].number_value == 2
    assert ("width" in shown) == saves_its_own
