"""The plateau rule in a Trainer: which readings count, and when."""

import pytest
import torch
import torchmetrics

from lightning_lr import Constant, Linear, Plateau, ScheduleCallback
from tests.harness import (
    Toy,
    at_step,
    checkpoint_at,
    close,
    every_step,
    fit,
    loader,
    rates,
    save_at,
    stop,
    trainer_with,
    used,
)


def halving(schedule=None, monitor="val_loss", patience=0, interval=None, **settings):
    plateau = Plateau(monitor, factor=0.5, patience=patience, **settings)
    return ScheduleCallback(schedule, plateau=plateau, interval=interval)


def cuts(values):
    return [step for step in range(1, len(values)) if values[step] == values[step - 1] / 2 > 0]


def test_after_a_warmup(said):
    expected = [0, 0.5, 1, 1] + [1] * 4 + [0.5] * 4 + [0.25] * 4
    assert rates(halving(Constant(warmup=2)), max_epochs=4, num_sanity_val_steps=2) == expected
    assert said[1] == (
        "lightning_lr: At step 8 (epoch 2), plateau cut from 1 to 0.5: val_loss was 1, "
        "and had not improved on 1 for 1 reading."
    )
    assert len(said) == 4


@pytest.mark.parametrize(
    ("callback", "options", "expected"),
    [
        (halving(Constant(warmup=6)), {"max_epochs": 4}, [12]),
        (halving(Constant(warmup=4)), {"max_epochs": 4}, [12]),
        (halving(patience=1), {"batches": 8, "max_epochs": 2, "val_check_interval": 2}, [6, 10, 14]),
        (halving(patience=1), {"max_epochs": 8, "check_val_every_n_epoch": 2}, [24]),
        (halving(patience=2), {"max_epochs": 8, "model": Toy(metric=-1.0)}, [16, 28]),
        (halving(Constant(warmup=1, start_factor=0.1), interval="epoch"), {"max_epochs": 4}, [12]),
    ],
)
def test_where_the_cuts_fall(callback, options, expected):
    assert cuts(rates(callback, **options)) == expected


def test_it_is_a_factor_on_any_curve():
    assert rates(halving(Linear()), batches=2, max_epochs=4) == close(
        [1, 7 / 8, 6 / 8, 5 / 8, 4 / 16, 3 / 16, 2 / 32, 1 / 32]
    )


def test_by_epoch_a_cut_waits_for_the_next_epoch():
    assert rates(halving(interval="epoch"), max_epochs=2, val_check_interval=1) == [1] * 4 + [0.125] * 4


SERIES = [3.0, 2.0, 2.0, 1.0, 1.0, 1.0]  # Read one validation late, it would cut at other steps.


class Series(Toy):
    def __init__(self, hook, as_metric=False):
        super().__init__()
        self.hook, self.mean = hook, torchmetrics.MeanMetric() if as_metric else None

    def report(self, hook, **options):
        if hook == self.hook:
            value = SERIES[self.current_epoch]
            if self.mean is not None:
                self.mean.update(value)
            self.log("score", value if self.mean is None else self.mean, batch_size=1, **options)

    def training_step(self, batch, batch_idx):
        self.report("training_step", on_step=False, on_epoch=True)
        self.report("every_step")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if dataloader_idx == 0:
            self.report("validation_step")

    def on_validation_epoch_end(self):
        self.report("on_validation_epoch_end")

    def on_train_epoch_end(self):
        self.report("on_train_epoch_end")


@pytest.mark.parametrize("loaders", [1, 2])
@pytest.mark.parametrize("as_metric", [False, True])
@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_validation_metrics_are_read_fresh(hook, as_metric, loaders):
    monitor = "score/dataloader_idx_0" if loaders == 2 and hook == "validation_step" else "score"
    val = [loader(2) for _ in range(loaders)]
    assert cuts(rates(halving(monitor=monitor), model=Series(hook, as_metric), val=val, max_epochs=6)) == [12, 20]


@pytest.mark.parametrize("val", [None, 2])
@pytest.mark.parametrize("hook", ["training_step", "every_step", "on_train_epoch_end"])
def test_training_metrics_are_read_once_an_epoch(hook, val):
    assert cuts(rates(halving(monitor="score"), model=Series(hook), val=val, max_epochs=6)) == [12, 20]


def test_a_value_not_logged_afresh_is_ignored():
    class EveryOther(Toy):
        def validation_step(self, batch, batch_idx):
            if self.current_epoch % 2 == 0:
                super().validation_step(batch, batch_idx)

    assert cuts(rates(halving(), model=EveryOther(), max_epochs=6)) == [12, 20]


def test_validate_and_the_extra_validation_of_a_stopped_run_do_not_count():
    callback, model = halving(), Toy()
    trainer = trainer_with(callback, at_step(6, stop), max_epochs=3)
    trainer.validate(model, loader(2), verbose=False)
    trainer.fit(model, loader(4), loader(2))
    trainer.validate(model, loader(2), verbose=False)
    assert callback.events == []
    assert callback.state_dict()["plateau_progress"]["readings"] == 1


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}])
def test_a_missing_monitor_lists_the_keys(options):
    model = Toy()
    with pytest.raises(ValueError, match="'val_los'.*Did you mean 'val_loss'.*train_loss, val_loss.*strict=False"):
        fit(halving(Constant(warmup=10), "val_los"), model=model, max_epochs=5, **options)
    assert model.global_step == options.get("val_check_interval", 4)


def test_not_strict_warns_once_and_spends_no_patience():
    class Late(Toy):
        def validation_step(self, batch, batch_idx):
            if self.current_epoch >= 3:
                super().validation_step(batch, batch_idx)

    with pytest.warns(UserWarning, match="not logged") as caught:
        trainer = fit(halving(strict=False), model=Late(), max_epochs=6)
    assert sum("lightning_lr" in str(warning.message) for warning in caught) == 1
    assert cuts(used(trainer.optimizers[0])) == [20]


def test_a_metric_that_is_not_a_scalar():
    class PerClass(Toy):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.classification.MulticlassAccuracy(3, average=None)

        def validation_step(self, batch, batch_idx):
            self.accuracy.update(torch.tensor([0, 1]), torch.tensor([0, 2]))
            self.log("val_loss", self.accuracy, batch_size=1)

    with pytest.raises(ValueError, match="'val_loss', which is not a scalar"):
        fit(halving(), model=PerClass(), max_epochs=1)


@pytest.mark.parametrize("interval", [0.5, 3])
@pytest.mark.parametrize("hook", ["training_step", "on_train_epoch_end"])
def test_an_epochs_metric_beside_validations_within_the_epoch(hook, interval):
    def run(*callbacks, **options):
        options |= {"model": Series(hook), "max_epochs": 6, "val_check_interval": interval}
        return rates(halving(monitor="score"), *callbacks, **options)

    values = run(save_at(11, "on_validation_end") if interval == 3 else save_at(10, "on_validation_end"))
    assert cuts(values) == [12, 20]
    assert run(ckpt="saved.ckpt") == values[11 if interval == 3 else 10 :]


@pytest.mark.parametrize("options", [{"val": None}, {"limit_val_batches": 0}])
@pytest.mark.parametrize(("monitor", "step"), [("val_loss", 0), ("score", 4)])
def test_validation_that_is_switched_off_is_named(options, monitor, step):
    model = Toy()
    with pytest.raises(ValueError, match="validation is switched off"):
        fit(halving(monitor=monitor), model=model, max_epochs=2, **options)
    assert model.global_step == step


@pytest.mark.parametrize("options", [{}, {"val": None}, {"val_check_interval": 2}])
@pytest.mark.parametrize("monitor", ["train/loss", "train/loss_epoch"])
def test_a_metric_that_is_logged_by_step_and_by_epoch_is_read_as_its_mean(monitor, options):
    class Both(Toy):
        def training_step(self, batch, batch_idx):
            offset = (batch_idx - 1.5) * self.current_epoch  # The last batch only ever gets worse.
            self.log("train/loss", [3, 2, 2, 2, 1][self.current_epoch] + offset, on_step=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

    assert rates(halving(monitor=monitor), model=Both(), max_epochs=5, **options)[::4] == [1, 1, 1, 0.5, 0.25]


class Sometimes(Toy):
    def __init__(self, *epochs):
        super().__init__()
        self.epochs = epochs

    def validation_step(self, batch, batch_idx):
        if self.current_epoch in self.epochs:
            super().validation_step(batch, batch_idx)


@pytest.mark.parametrize(("saved_at", "refused_at"), [(9, 12), (5, 16)])
def test_a_strict_rule_whose_metric_is_gone_after_a_resume(saved_at, refused_at):
    path, model = checkpoint_at(saved_at, halving(), max_epochs=3), Sometimes()
    with pytest.raises(ValueError, match="'val_loss', which was not logged"):
        fit(halving(), model=model, max_epochs=9, ckpt=path)
    assert model.global_step == refused_at


@pytest.mark.parametrize("saved_at", [5, 9, 17])
def test_a_metric_of_some_validations_is_not_taken_for_gone(saved_at):
    def run(*callbacks, **options):
        return rates(halving(), *callbacks, model=Sometimes(0, 3, 6), max_epochs=8, **options)

    assert run(every_step())[saved_at:] == run(ckpt=f"steps/step={saved_at}.ckpt")
