import math
import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchmetrics import MeanMetric, MeanSquaredError, R2Score

from lightning_lr import Constant, Cooldown, Linear, Plateau, ScheduleCallback, ScheduledLR
from lightning_lr.__main__ import main
from tests.harness import Toy, close, current, every_step, fit, plain_optimizer, rates, told, used


def halving(*schedule, cooldown=None, **options):
    return ScheduleCallback(*schedule, plateau=Plateau(factor=0.5, patience=0, **options), cooldown=cooldown)


def reading(values):
    return Toy(metric=lambda module: float(values[module.global_step - 1]))


@pytest.mark.parametrize(
    ("window", "readings", "expected"),
    [
        (1, [1, 0.5, 0.7, 0.2, 0.6, 0], [1, 1, 1, 0.5, 0.5, 0.25]),
        (2, [1, 0.5, 0.7, 0.2, 0.6, 0], [1] * 6),
        (3, [3, 0, 0, 3, 3, 0], [1, 1, 1, 1, 0.5, 0.25]),
        (2, [1, math.nan, 0.5, 0.4, 0], [1, 1, 0.5, 0.5, 0.5]),
    ],
)
def test_window_fresh_and_resumed(window, readings, expected):
    options = {"batches": 1, "max_epochs": len(readings)}
    assert rates(halving(window=window), every_step(), model=reading(readings), **options) == expected
    for step in range(1, len(readings)):
        resumed = rates(halving(window=window), model=reading(readings), ckpt=f"steps/step={step}.ckpt", **options)
        assert resumed == expected[step:]


@pytest.mark.parametrize(("max_cuts", "expected"), [(0, [1, 1]), (2, [1, 1, 0.5, 0.25])])
def test_the_stall_after_the_last_cut_ends_the_run(max_cuts, expected, said):
    assert rates(halving(max_cuts=max_cuts), batches=1, max_epochs=20) == expected
    assert f"after {max_cuts} cuts, which is max_cuts, so the run ends" in said[-1]


def test_it_ends_the_run_within_an_epoch_and_saves_it():
    saver = ModelCheckpoint("saved", save_on_train_epoch_end=True, every_n_epochs=5)
    assert rates(halving(max_cuts=1), saver, batches=20, val_check_interval=2, max_epochs=9) == [1] * 4 + [0.5] * 2
    assert saver.best_model_path.endswith("plateau-step=6.ckpt")


def test_or_starts_the_cooldown():
    rule = halving(max_cuts=2, cooldown=Cooldown(2, when="plateau", shape="linear"))
    assert rates(rule, batches=1, max_epochs=20) == [1, 1, 0.5, 0.25, 0.25, 0.125]


def test_cuts_that_the_floor_makes_void_count():
    assert rates(halving(max_cuts=3, min_factor=0.5), batches=1, max_epochs=20) == [1, 1, 0.5, 0.5, 0.5]


def test_an_ended_run_stays_ended_until_max_cuts_is_raised(capsys, said):
    options = {"batches": 1, "max_epochs": 20}
    fit(halving(max_cuts=1), ModelCheckpoint("saved", "end"), **options)
    assert rates(halving(max_cuts=1), ckpt="saved/end.ckpt", **options) == []
    assert "stalled after its last cut" in " ".join(said)
    with pytest.warns(UserWarning, match="plan differs"):
        assert rates(halving(max_cuts=2), ckpt="saved/end.ckpt", **options) == [0.5, 0.25]
    assert main(["explain", "saved/end.ckpt"]) == 0
    assert "has stalled after the last cut" in capsys.readouterr().out


def test_max_cuts_in_a_plain_loop():
    scheduler = ScheduledLR(plain_optimizer(1.0), Constant(), plateau=Plateau(factor=0.5, patience=0, max_cuts=1))
    for _ in range(5):
        scheduler.observe(1.0)
    assert current(scheduler.optimizer) == [0.5]
    assert [event["kind"] for event in scheduler.events] == ["plateau_cut", "plateau_stop"]


def test_min_factor_is_relative_to_each_peak():
    (optimizer,) = fit(halving(min_factor=0.25), model=Toy((1.0, 0.1)), batches=1, max_epochs=6).optimizers
    assert used(optimizer) == [1, 1, 0.5, 0.25, 0.25, 0.25]
    assert used(optimizer, 1) == close([0.1, 0.1, 0.05, 0.025, 0.025, 0.025])


def test_the_higher_floor_holds_and_lifts_no_curve():
    rule = halving(Linear(), min_factor=0.1, min_lr=0.3)
    assert rates(rule, batches=1, max_epochs=5) == close([1, 0.8, 0.3, 0.3, 0.2])


@pytest.mark.parametrize(
    "argument", [{"window": 0}, {"window": 10**9}, {"max_cuts": -1}, {"min_factor": 2}, {"restore_best": "yes"}]
)
def test_bad_arguments(argument):
    with pytest.raises(ValueError, match=f"{next(iter(argument))}="):
        Plateau(**argument)


def warned(*callbacks, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(*callbacks, **{"batches": 1, "max_epochs": 3} | options)
    return told(caught)


def test_early_stopping_is_refused_where_no_cut_would_be_used():
    def run(patience):
        rule = ScheduleCallback(plateau=Plateau(patience=2))
        return rates(rule, EarlyStopping("val_loss", patience=patience), batches=1, max_epochs=20)

    with pytest.raises(ValueError, match="a patience of at least 4"):
        run(3)
    assert run(4) == [1, 1, 1, 1, 0.1]


def test_early_stopping_with_the_two_defaults_and_on_another_metric():
    with pytest.raises(ValueError, match=r"EarlyStopping\(patience=3\) ends the run before Plateau\(patience=10\)"):
        fit(ScheduleCallback(plateau=Plateau()), EarlyStopping("val_loss"), max_epochs=2)
    assert warned(ScheduleCallback(plateau=Plateau()), EarlyStopping("train_loss")) == []
    assert warned(ScheduleCallback(plateau=Plateau(threshold=0.1)), EarlyStopping("val_loss")) == []


class Logging(Toy):
    def __init__(self, key, metric=None):
        super().__init__()
        self.key, self.scorer = key, metric

    def validation_step(self, batch, batch_idx):
        if self.scorer is not None:
            self.scorer.update(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 3.0]))
        self.log(self.key, 1.0 if self.scorer is None else self.scorer, batch_size=1)


@pytest.mark.parametrize(
    ("key", "metric", "wrong"),
    [
        ("val_acc", None, "min"),
        ("valid/F1", None, "min"),
        ("val_dice_loss", None, "max"),
        ("score", R2Score, "min"),
        ("val_acc", MeanSquaredError, "max"),
        ("val_neg_loss", None, None),
        ("acceleration", None, None),
    ],
)
@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_mode_against_the_metric_is_told_once(key, metric, wrong, mode):
    found = warned(ScheduleCallback(plateau=Plateau(key, mode=mode)), model=Logging(key, metric and metric()))
    assert [f"The mode for {key!r} is {mode!r}" in each for each in found] == [True] * (mode == wrong)


class Rising(Toy):
    """Its metric gets higher at each of the first four validations, and then stays."""

    def __init__(self, key, higher_is_better=None):
        super().__init__()
        self.key, self.scorer = key, None
        if higher_is_better is not None:
            self.scorer = type("Score", (MeanMetric,), {"higher_is_better": higher_is_better})()

    def validation_step(self, batch, batch_idx):
        value = float(min(self.current_epoch, 3))
        if self.scorer is not None:
            self.scorer.update(value)
        self.log(self.key, value if self.scorer is None else self.scorer, batch_size=1)


AS_MAX, AS_MIN = [1, 1, 1, 1, 1, 0.5], [1, 1, 0.5, 0.25, 0.125, 0.0625]


@pytest.mark.parametrize(
    ("key", "declared", "watching", "expected"),
    [
        ("val_acc", None, None, AS_MAX),
        ("val_acc", None, "min", AS_MAX),
        ("val_loss", None, None, AS_MIN),
        ("score", True, None, AS_MAX),
        ("val_acc", False, None, AS_MIN),
        ("score", None, "max", AS_MAX),
        ("score", None, "min", AS_MIN),
    ],
)
@pytest.mark.parametrize("torchs", [False, True])
def test_the_mode_follows_from_the_metric_fresh_and_resumed(key, declared, watching, expected, torchs):
    def run(*callbacks, **options):
        rule = halving(monitor=key)
        if torchs:
            rule = ScheduleCallback(partial(ReduceLROnPlateau, factor=0.5, patience=0), plateau=Plateau(key))
        watchers = [EarlyStopping(key, mode=watching, patience=99)] if watching else []
        return rates(rule, *watchers, *callbacks, model=Rising(key, declared), batches=1, max_epochs=6, **options)

    assert run(every_step()) == expected
    assert run(ckpt="steps/step=5.ckpt") == expected[5:]


def test_a_metric_that_has_only_risen_is_told_of_before_its_first_cut():
    model = Rising("score")
    with pytest.raises(UserWarning, match='only risen.*mode="max"'):
        fit(halving(monitor="score"), model=model, batches=1, max_epochs=6)
    assert used(model.trainer.optimizers[0]) == [1, 1]
    assert len(warned(halving(monitor="score"), model=Rising("score"), max_epochs=6)) == 1
    assert rates(halving(monitor="score", mode="min"), model=Rising("score"), batches=1, max_epochs=6) == AS_MIN


def test_spelling_out_the_mode_in_use_is_no_change_of_plan():
    fit(halving(), every_step(), batches=1, max_epochs=3)
    assert rates(halving(mode="min"), batches=1, max_epochs=4, ckpt="steps/step=3.ckpt") == [0.25]
