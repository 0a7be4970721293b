"""Runs that `EarlyStopping` ends."""

import math
import time

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_lr import AutoPeak, Constant, Cooldown, Linear, ScheduleCallback, preview
from tests.harness import FALL, Toy, at_step, close, every_step, fit, loader, on, rates, stop, trainer_with
from tests.tuning.test_peak import Known


def cooling(length=4, schedule=None, **options):
    return ScheduleCallback(schedule, cooldown=Cooldown(length, when="early_stop", shape="linear"), **options)


def stopper(**options):
    return EarlyStopping("val_loss", **{"patience": 2} | options)


class Loud(EarlyStopping):
    def on_validation_end(self, trainer, module):
        self._run_early_stopping_check(trainer)

    def on_train_epoch_end(self, trainer, module):
        pass


@pytest.mark.parametrize(
    "make", [stopper, lambda: stopper(check_on_train_epoch_end=False), lambda: Loud("val_loss", patience=2)]
)
def test_it_cools_down_and_then_stops_also_after_any_resume(make):
    expected = [1] * 12 + FALL
    assert rates(cooling(), make(), ModelCheckpoint("epochs", "{step}", save_top_k=-1), max_epochs=1000) == expected
    for step in (4, 8, 12):
        assert rates(cooling(), make(), max_epochs=1000, ckpt=f"epochs/step={step}.ckpt") == expected[step:]
    rates(cooling(), make(), every_step(), max_epochs=1000)
    for step in (10, 13, 15):
        assert rates(cooling(), make(), max_epochs=1000, ckpt=f"steps/step={step}.ckpt") == expected[step:]


@pytest.mark.parametrize("patience", [1, 2])
def test_a_percentage_is_of_the_steps_so_far_and_the_cooled_model_is_ranked(patience):
    steps = 4 * (patience + 1)
    saver, total = ModelCheckpoint(".", "{step}", "val_loss"), steps + steps * 3 // 4
    model = Toy(metric=lambda module: 0.5 if module.global_step == total else 1.0)
    found = rates(cooling("75%"), stopper(patience=patience), saver, model=model, max_epochs=1000)
    assert found == close([1] * steps + [1 - step / (total - steps) for step in range(total - steps)])
    assert (saver.best_model_score, saver.best_model_path.endswith(f"step={total}.ckpt")) == (0.5, True)


def test_if_the_limit_comes_first_the_cooldown_ends_with_it():
    improving = {"model": Toy(metric=lambda module: -module.global_step), "max_epochs": 5}
    assert rates(cooling("25%"), stopper(), **improving) == [1] * 16 + FALL


def test_max_time_is_such_a_limit():
    slow = on("on_train_batch_end", lambda _: time.sleep(0.01))
    found = rates(cooling("50%"), stopper(patience=999), slow, max_time={"seconds": 1}, batches=1000)
    assert (found[len(found) // 2], found[-1] < 0.3) == (1, True)


@pytest.mark.parametrize(
    ("callbacks", "last"),
    [
        (lambda: [stopper()], math.nan),
        (lambda: [stopper(stopping_threshold=0.5)], 0.1),
        (lambda: [stopper(divergence_threshold=5)], 9.0),
        (lambda: [stopper(), at_step(12, stop)], 1.0),
    ],
)
def test_a_stop_for_another_cause_stays_a_stop(callbacks, last):
    model = Toy(metric=lambda module: last if module.global_step == 12 else 1.0)
    assert rates(cooling(), *callbacks(), model=model, max_epochs=1000) == [1] * 12


@pytest.mark.parametrize("patience", [1, 2])
def test_readings_within_a_warmup_use_up_no_patience(patience):
    assert (
        len(rates(ScheduleCallback(Constant(warmup=16)), stopper(patience=patience), max_epochs=99))
        == 16 + 4 * patience
    )


def test_it_needs_a_stopper():
    with pytest.raises(ValueError, match="waits for an EarlyStopping"):
        fit(cooling(), max_epochs=9)
    assert "early_stop" in str(preview(trainer_with(cooling(), stopper(), max_epochs=9), Toy(), loader(4)))


def test_a_share_of_an_unlikely_limit_is_told_with_the_recipe():
    with pytest.warns(UserWarning, match='likely to end the run long before.*when="early_stop"'):
        fit(ScheduleCallback(Linear()), stopper(), max_epochs=1000)
    fit(ScheduleCallback(Linear()), stopper(), max_epochs=50)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lightning_lr")
def test_the_search_goes_by_the_likely_length():
    rule = cooling("20%", peak=AutoPeak())
    fit(rule, stopper(patience=3), model=Known(), batches=12, max_epochs=1000)
    assert (rule.peak_search.applied, rule.peak_search.cost <= 240) == (True, True)
