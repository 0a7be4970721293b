import math
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torchmetrics import MeanSquaredError, R2Score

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


def test_an_ended_run_stays_ended_until_max_cuts_is_raised(capsys):
    options = {"batches": 1, "max_epochs": 20}
    fit(halving(max_cuts=1), ModelCheckpoint("saved", "end"), **options)
    with pytest.warns(UserWarning, match="stalled after its last cut"):
        assert rates(halving(max_cuts=1), ckpt="saved/end.ckpt", **options) == []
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


@pytest.mark.parametrize(("patience", "cut_is_used"), [(3, False), (4, True)])
def test_early_stopping_is_told_where_no_cut_would_be_used(patience, cut_is_used):
    model, rule = Toy(), ScheduleCallback(plateau=Plateau(patience=2))
    found = warned(rule, EarlyStopping("val_loss", patience=patience), model=model, max_epochs=20)
    assert (0.1 in used(model.trainer.optimizers[0])) == cut_is_used
    assert ["a patience of at least 4" in each for each in found] == [True] * (not cut_is_used)


def test_early_stopping_with_the_two_defaults_and_on_another_metric():
    (warning,) = warned(ScheduleCallback(plateau=Plateau()), EarlyStopping("val_loss"))
    assert "EarlyStopping(patience=3) ends the run before Plateau(patience=10)" in warning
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
