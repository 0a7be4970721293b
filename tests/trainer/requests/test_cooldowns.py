import os
import time
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _scan_checkpoints

from lightning_lr import Constant, Cooldown, Linear, Plateau, ScheduleCallback
from tests.harness import FALL, Toy, at_step, checkpoint_at, close, every_step, fit, needs_lightning, on, rates, used


def cooling(length=4, schedule=None, plateau=None, interval=None, **settings):
    cooldown = Cooldown(length, **{"shape": "linear", **settings})
    return ScheduleCallback(schedule, plateau=plateau, cooldown=cooldown, interval=interval)


def requested_at(step, callback):
    return callback, at_step(step, lambda trainer: callback.start_cooldown())


@pytest.fixture
def trunk():
    return checkpoint_at(10, ScheduleCallback(), max_steps=12)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, FALL),
        ({"shape": "1-sqrt"}, [1, 0.5, 1 - 0.5**0.5, 1 - 0.75**0.5]),
        ({"length": "1ep", "end_factor": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"length": "40%"}, FALL),
    ],
)
def test_a_branch_falls_and_stops(trunk, settings, expected):
    assert rates(cooling(when="resume", **settings), max_epochs=-1, ckpt=trunk) == close(expected)


def test_a_branch_starts_from_the_value_in_use_even_if_the_run_got_longer(said):
    path = checkpoint_at(5, ScheduleCallback(Linear()), max_steps=10)
    assert rates(cooling(4, Linear(), when="resume"), max_steps=100, ckpt=path) == [rate / 2 for rate in FALL]
    assert "was 0.5 and is now 0.5" in " ".join(said)


def test_a_branch_from_a_checkpoint_made_without_this_library():
    path = checkpoint_at(5, model=Toy([0.5]), max_steps=6)
    assert rates(cooling(when="resume"), max_steps=100, ckpt=path) == [rate / 2 for rate in FALL]


def test_without_stop_the_end_is_held(trunk):
    assert rates(cooling(2, when="resume", end_factor=0.5, stop=False), max_steps=15, ckpt=trunk) == [
        1,
        0.75,
        0.5,
        0.5,
        0.5,
    ]


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 5}])
@pytest.mark.parametrize("validating", [{}, {"check_val_every_n_epoch": 50}])
def test_it_ends_with_one_validation_and_a_checkpoint(trunk, saving, validating):
    validated = []
    watcher = on("on_validation_end", lambda trainer: validated.append(trainer.global_step))
    fit(cooling(when="resume"), watcher, ModelCheckpoint("end", **saving), max_epochs=99, ckpt=trunk, **validating)
    assert validated.count(14) == 1
    assert [torch.load(path, weights_only=True)["global_step"] for path in Path("end").iterdir()] == [14]


@pytest.mark.parametrize("again", [lambda: cooling(when="resume"), ScheduleCallback], ids=["same code", "no cooldown"])
def test_an_interrupted_cooldown_continues(trunk, again):
    fit(cooling(when="resume"), every_step("branch"), max_steps=99, ckpt=trunk)
    assert rates(again(), max_steps=99, ckpt="branch/step=12.ckpt") == FALL[2:]


def test_after_a_finished_cooldown(trunk, said):
    path = checkpoint_at(14, cooling(when="resume"), folder="branch", max_steps=99, ckpt=trunk)
    assert rates(cooling(when="resume"), max_steps=99, ckpt=path) == []
    assert "stops here" in " ".join(said)
    with pytest.warns(UserWarning, match="schedule takes over"):
        assert rates(ScheduleCallback(), max_steps=16, ckpt=path) == [1, 1]


def test_in_place_of_the_first_cut_and_the_plateau_rests():
    callback = cooling(8, Constant(warmup=2), Plateau(patience=0), when="plateau")
    assert rates(callback, max_epochs=-1) == [0, 0.5] + [1] * 6 + [1 - t / 8 for t in range(8)]
    assert [(event["kind"], event["step"]) for event in callback.events] == [
        ("warmup_end", 2),
        ("cooldown_start", 8),
        ("cooldown_end", 16),
    ]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_on_request_the_schedule_rests(accumulation):
    values = rates(*requested_at(2, cooling(4, Linear())), max_steps=10, accumulate_grad_batches=accumulation)
    assert values == close([1, 0.9] + [0.8 * rate for rate in FALL])


def test_by_epoch_a_count_is_epochs():
    assert rates(*requested_at(2, cooling(1, interval="epoch")), max_epochs=9) == [1, 1, *FALL]


def test_a_late_request_is_shortened_and_says_so():
    with pytest.warns(UserWarning, match="cut to 2 steps"):
        assert rates(*requested_at(4, cooling()), max_steps=6) == [1] * 5 + [0.5]


def test_a_trigger_file_is_seen_soon_and_seldom_looked_for(monkeypatch):
    looks, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **kwargs: looks.append(path) or stat(path, **kwargs))
    values = rates(cooling(trigger_file="now"), at_step(53, lambda trainer: Path("now").touch()), max_steps=99)
    assert values == [1] * 60 + FALL
    assert [os.path.basename(str(path)) for path in looks].count("now") == 8


def test_a_stale_trigger_file_is_announced_and_ignored_until_touched(said):
    Path("now").touch()
    os.utime("now", (0, 0))
    values = rates(cooling(trigger_file=Path("now")), at_step(25, lambda trainer: Path("now").touch()), max_steps=99)
    assert values == [1] * 30 + FALL
    assert "from before this run" in said[0]


@pytest.mark.parametrize("is_stale", [False, True])
@pytest.mark.parametrize("is_touched", [False, True])
def test_a_trigger_file_that_is_touched_between_two_jobs(is_stale, is_touched):
    if is_stale:
        Path("now").touch()
        os.utime("now", (0, 0))
    first = checkpoint_at(3, cooling(trigger_file="now"), max_steps=8)
    second = checkpoint_at(5, cooling(trigger_file="now"), folder="second", max_steps=8, ckpt=first)
    if is_touched:
        Path("now").touch()
    assert rates(cooling(trigger_file="now"), max_steps=25, ckpt=second) == (FALL if is_touched else [1] * 20)


def test_another_trigger_file_at_a_resume_is_not_taken_for_a_touch():
    path = checkpoint_at(3, cooling(trigger_file="now"), max_steps=8)
    Path("other").touch()
    assert rates(cooling(trigger_file="other"), max_steps=15, ckpt=path) == [1] * 12


@pytest.fixture
def one_minute_a_batch(monkeypatch):
    """A real Timer, on a clock that only training moves."""
    now = [time.monotonic()]
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    now[0] = 0.0
    return lambda: on("on_before_optimizer_step", lambda trainer: now.__setitem__(0, now[0] + 60))


@pytest.mark.parametrize("length", ["4min", "40%", "240s"])
def test_a_deadline_and_a_resume_within_it(one_minute_a_batch, length):
    def run(*callbacks, **options):
        return rates(
            cooling(length, when="deadline"), one_minute_a_batch(), *callbacks, max_time={"minutes": 10}, **options
        )

    assert run(every_step()) == close([1] * 6 + FALL)
    assert run(ckpt="steps/step=8.ckpt") == close(FALL[2:])


def test_a_deadline_on_the_real_clock():
    callback = cooling("50%", when="deadline")
    pause = on("on_before_optimizer_step", lambda trainer: time.sleep(0.01))
    values = used(fit(callback, pause, max_time={"seconds": 2}, val=None).optimizers[0])
    assert values == sorted(values, reverse=True)
    assert values[-1] < values[0] == 1
    assert [event["kind"] for event in callback.events] == ["cooldown_start", "cooldown_end"]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"when": "resume"}, {"max_steps": 9}, "ckpt_path"),
        ({"when": "plateau"}, {"max_steps": 9}, "plateau=Plateau"),
        ({"when": "deadline", "length": "10%"}, {"max_steps": 9}, "max_time"),
        ({"when": "deadline", "length": "2h"}, {"max_time": {"hours": 1}}, "does not fit"),
        ({"length": 10}, {"max_steps": 9}, "does not fit"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(settings, options, message):
    model = Toy()
    with pytest.raises(ValueError, match=message):
        fit(cooling(**settings), model=model, **options)
    assert model.global_step == 0


def test_a_branch_that_does_not_fit(trunk):
    with pytest.raises(ValueError, match="allow 14 steps"):
        fit(cooling(when="resume"), max_steps=12, ckpt=trunk)


@pytest.mark.parametrize(
    "settings",
    [
        {"length": 0},
        {"length": "10min"},
        {"length": 5, "when": "deadline"},
        {"when": "later"},
        {"when": "resume", "trigger_file": "x"},
    ],
    ids=str,
)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        cooling(**settings)


def test_a_request_needs_a_cooldown_and_a_run():
    with pytest.raises(ValueError, match="cooldown=Cooldown"):
        ScheduleCallback().start_cooldown()
    with pytest.raises(ValueError, match="during training"):
        cooling().start_cooldown()


def test_a_users_own_class_named_timer_is_not_lightnings(one_minute_a_batch):
    own = type("Timer", (Callback,), {})()
    values = rates(own, cooling("4min", when="deadline"), one_minute_a_batch(), max_time={"minutes": 10})
    assert values == close([1] * 6 + FALL)


class Uploads(CSVLogger):
    def after_save_checkpoint(self, saver):
        self.told_of = {Path(path).name for _, path, _, _ in _scan_checkpoints(saver, {})}


def step_of(path):
    return torch.load(path, weights_only=True)["global_step"]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_and_the_loggers_see_the_cooled_model(trunk, save_last):
    saver, logger = ModelCheckpoint("end", every_n_train_steps=4, save_last=save_last), Uploads("logs")
    fit(cooling(when="resume"), saver, max_epochs=99, ckpt=trunk, logger=logger)
    assert [step_of(path) for path in ("end/last.ckpt", "end/cooldown-step=14.ckpt", saver.best_model_path)] == [14] * 3
    assert logger.told_of == {"last.ckpt", "cooldown-step=14.ckpt"}


@pytest.mark.parametrize("save_last", [None, True])
@pytest.mark.parametrize(("slope", "best"), [(-1.0, 14), (1.0, 12)])
def test_the_cooled_model_is_the_best_where_it_is_best(trunk, slope, best, save_last):
    options = {"monitor": "val_loss", "every_n_epochs": 3, "save_last": save_last}
    savers = [ModelCheckpoint(name, mode=name, **options) for name in ("min", "max")]
    fit(cooling(when="resume"), *savers, model=Toy(metric=lambda m: slope * m.global_step), max_epochs=99, ckpt=trunk)
    assert [step_of(saver.best_model_path) for saver in savers] == [best, 26 - best]


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    "saving",
    [
        {"save_last": True},
        {"save_last": "link", "every_n_train_steps": 2},
        {"save_last": True, "monitor": "val_loss", "save_top_k": 2},
        {"save_last": True, "filename": "model", "enable_version_counter": False},
        {"save_top_k": -1, "every_n_train_steps": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("shares_the_object", [False, True])
def test_no_branch_removes_or_replaces_a_file_that_was_there(saving, shares_the_object):
    def run(*callbacks, **options):
        saver = shared if shares_the_object else ModelCheckpoint("c", **saving)
        fit(*callbacks, saver, model=Toy(metric=lambda module: -module.global_step), **options)
        return saver

    shared = ModelCheckpoint("c", **saving)
    saver = run(ScheduleCallback(), max_epochs=3)
    start = saver.last_model_path or "c/epoch=1-step=8.ckpt"
    for length in (10, 10, 3):
        before = files_in("c")
        saver = run(cooling(length, when="resume"), max_epochs=99, ckpt=start)
        assert before.items() <= files_in("c").items()
        assert step_of(saver.last_model_path or saver.best_model_path) == step_of(start) + length


def test_an_interrupted_branch_spares_its_trunk_too():
    saving = {"save_last": True, "every_n_train_steps": 1, "enable_version_counter": False}
    fit(ScheduleCallback(), ModelCheckpoint("c", **saving), max_steps=6)
    before, saver = files_in("c"), ModelCheckpoint("c", **saving)
    with pytest.raises(ZeroDivisionError):
        fit(cooling(when="resume"), saver, at_step(9, lambda _: 1 / 0), max_steps=99, ckpt="c/last.ckpt")
    again = rates(cooling(when="resume"), ModelCheckpoint("c", **saving), max_steps=99, ckpt=saver.last_model_path)
    assert again == FALL[2:]
    assert before.items() <= files_in("c").items()


@needs_lightning("2.6")
def test_a_branch_that_fails_spares_its_trunk():
    saving = {"filename": "model", "save_on_exception": True}
    fit(ScheduleCallback(), ModelCheckpoint("c", **saving), max_steps=4)
    before, failing = files_in("c"), at_step(6, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(cooling(when="resume"), ModelCheckpoint("c", **saving), failing, max_steps=99, ckpt="c/model.ckpt")
    assert before.items() < files_in("c").items()


def test_the_closing_checkpoints_of_several_runs_get_versions():
    for _ in range(3):
        fit(ScheduleCallback(budget="3 samples"), ModelCheckpoint("c", every_n_train_steps=100), max_epochs=9)
    assert files_in("c").keys() == {"budget-step=3.ckpt", "budget-step=3-v1.ckpt", "budget-step=3-v2.ckpt"}


@pytest.mark.parametrize("minimum", [{"min_steps": 16}, {"min_epochs": 4}])
def test_no_update_follows_a_cooldown_because_of_a_minimum(trunk, minimum):
    with pytest.raises(ValueError, match="will not stop before"):
        fit(cooling(when="resume"), max_steps=40, ckpt=trunk, **minimum)
    assert rates(*requested_at(8, cooling()), max_steps=40, **minimum) == [1] * 8 + [1 - t / 8 for t in range(8)]


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}])
@pytest.mark.parametrize("patience", [0, 2])
def test_early_stopping_waits_for_the_cooldown(patience, options):
    stopper = EarlyStopping("val_loss", patience=patience)
    values = rates(stopper, *requested_at(1, cooling(20)), max_epochs=99, **options)
    assert values == close([1] + [1 - t / 20 for t in range(20)])


def test_a_trigger_file_at_a_url():
    url = f"memory://{Path.cwd().name}/now"
    touch = at_step(13, lambda trainer: fsspec.filesystem("memory").touch(url))
    assert rates(cooling(trigger_file=url), touch, max_steps=99) == [1] * 20 + FALL


def test_a_branch_that_fails_spares_the_file_of_its_trunks_failure(trunk):
    Path("on_exception.ckpt").write_text("the trunk's")
    with pytest.raises(ZeroDivisionError):
        fit(
            cooling(when="resume"),
            OnExceptionCheckpoint("."),
            at_step(12, lambda _: 1 / 0),
            max_steps=99,
            ckpt=trunk,
            enable_checkpointing=True,
        )
    assert Path("on_exception.ckpt").read_text() == "the trunk's"
    assert Path("cooldown-on_exception.ckpt").exists()
