import io
import warnings

import pytest
import torch
from lightning.pytorch import callbacks as lightning
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_lr import Constant, Cooldown, Linear, Plateau, ScheduleCallback, ScheduleMixin, with_schedule
from tests.harness import (
    FALL,
    SGD,
    Toy,
    at_step,
    close,
    every_step,
    fit,
    loader,
    needs_lightning,
    on,
    rates,
    trainer_with,
    used,
)


class Tunable(Toy):
    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 1.0, 1

    def training_step(self, batch, batch_idx):
        return sum(((weight - 1) ** 2).sum() for weight in self.weights)

    def train_dataloader(self):
        return DataLoader(range(64), self.batch_size)

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=self.lr)


class TunableHelper(Tunable):
    def configure_optimizers(self):
        return with_schedule(self, super().configure_optimizers(), Linear())


class TunableMixin(ScheduleMixin, Tunable):
    schedule = Linear()


WAYS = {
    "callback": lambda: (Tunable(), [ScheduleCallback(Linear())]),
    "helper": lambda: (TunableHelper(), []),
    "mixin": lambda: (TunableMixin(), []),
}


@pytest.mark.parametrize("way", WAYS)
def test_lr_find_sweeps_untouched_and_its_suggestion_is_the_peak(way):
    def sweep(model, callbacks):
        trainer = trainer_with(*callbacks, max_steps=4)
        found = Tuner(trainer).lr_find(model, num_training=30)
        return trainer, found, used(trainer.optimizers[0])

    model, callbacks = WAYS[way]()
    trainer, found, swept = sweep(model, callbacks)
    assert swept == sweep(Tunable(), [])[2]
    trainer.fit(model)
    assert found.suggestion() != 1
    assert used(trainer.optimizers[0]) == close([found.suggestion() * rate for rate in FALL])


@needs_lightning("2.6")
@pytest.mark.parametrize("way", WAYS)
def test_the_finder_as_a_callback(way):
    (model, callbacks), finder = WAYS[way](), lightning.LearningRateFinder(num_training_steps=30)
    values = rates(*callbacks, finder, model=model, batches=None, val=None, max_steps=4)
    assert values[-4:] == close([finder.optimal_lr.suggestion() * rate for rate in FALL])


@needs_lightning("2.6")
def test_a_finder_run_within_the_fit():
    class Later(lightning.LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    finder, model = Later(num_training_steps=30), Tunable()
    values = rates(ScheduleCallback(Linear()), finder, every_step(), model=model, batches=40, val=None, max_steps=44)
    expected = [finder.optimal_lr.suggestion() * left / 44 for left in (4, 3, 2, 1)]
    assert values[-4:] == close(expected)
    resumed = rates(
        ScheduleCallback(Linear()), model=Tunable(), batches=40, val=None, max_steps=44, ckpt="steps/step=42.ckpt"
    )
    assert resumed == close(expected[2:])


def test_the_batch_size_finder_comes_before_the_length_and_spends_no_patience():
    model, callback = Tunable(), ScheduleCallback(Linear(), plateau=Plateau(patience=1))
    trainer = trainer_with(callback, lightning.BatchSizeFinder(max_trials=3), max_epochs=2)
    model.val_dataloader = lambda: loader(2)
    trainer.fit(model)
    total = 2 * -(-64 // model.batch_size)
    assert model.batch_size > 1
    assert used(trainer.optimizers[0])[-total:] == close([1 - t / total for t in range(total)])
    assert callback.state_dict()["plateau_progress"]["readings"] == 2


@pytest.mark.parametrize("annealing", ["linear", "cos"])
@pytest.mark.parametrize("saving", [{}, pytest.param({"every_n_train_steps": 1}, marks=needs_lightning("2.5"))])
def test_swa_takes_over_and_resumes_on_either_side(annealing, saving):
    def run(*callbacks, **options):
        rule = ScheduleCallback(Linear())
        swa = lightning.StochasticWeightAveraging(
            0.1, swa_epoch_start=3, annealing_epochs=2, annealing_strategy=annealing
        )
        trainer = fit(rule, swa, *callbacks, batches=2, max_epochs=5, **options)
        assert [(event["kind"], event["step"]) for event in rule.events] == [("swa", 4)]
        assert trainer.callback_metrics["lr"] == close(0.1)
        return used(trainer.optimizers[0])

    values = run(lightning.ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving))
    assert values == close([1, 0.9, 0.8, 0.7, 0.6, 0.6, 0.35, 0.35, 0.1, 0.1])
    for step in range(1, 10) if saving else (2, 4, 6, 8):
        assert run(ckpt=f"saved/step={step}.ckpt") == close(values[step:])


def test_swas_extra_epoch_is_not_part_of_the_length():
    model = Toy()
    model.norm = torch.nn.BatchNorm1d(1)
    values = rates(
        ScheduleCallback(Linear()), lightning.StochasticWeightAveraging(0.1, 3), model=model, batches=2, max_epochs=4
    )
    assert values[:4] == [1, 0.875, 0.75, 0.625]


def test_early_stopping():
    rule = ScheduleCallback(plateau=Plateau(factor=0.5, patience=0))
    assert rates(rule, lightning.EarlyStopping("val_loss", patience=3), batches=1, max_epochs=99) == [1, 1, 0.5, 0.25]


@needs_lightning("2.6")
def test_weight_averaging():
    assert rates(ScheduleCallback(Linear()), lightning.WeightAveraging(), max_epochs=1) == FALL


class Troubled(Toy):
    """Its third batch goes wrong, and its weights tell which rates were used."""

    def __init__(self, trouble=None, optimizer=torch.optim.SGD, **settings):
        super().__init__()
        self.float()
        self.trouble, self.new_optimizer = trouble, lambda: optimizer(self.groups(), **settings)

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if self.trouble == "skip" and (self.current_epoch, batch_idx) == (0, 2) else None

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return {"overflow": loss * torch.inf, "none": None}.get(self.trouble, loss) if batch_idx == 2 else loss

    def configure_optimizers(self):
        return self.new_optimizer()


@pytest.mark.parametrize(
    ("model", "scaled", "moved"),
    [
        (lambda: Troubled("overflow"), True, 1 + 0.75 + 0.25),
        (lambda: Troubled("overflow", fused=True), True, 1 + 0.75 + 0.25),
        (lambda: Troubled("none"), False, 1 + 0.75 + 0.25),
        (lambda: Troubled("none"), True, 1 + 0.75 + 0.25),
        (lambda: Troubled(None, torch.optim.Adam, fused=True), False, 2.5),
    ],
)
def test_skipped_updates_count_as_steps(model, scaled, moved):
    model = model()
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0))] if scaled else None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.step")
        fit(ScheduleCallback(Linear()), model=model, max_epochs=1, plugins=plugins)
    assert model.weights[0][0].item() == pytest.approx(-moved)


@pytest.mark.parametrize(("interval", "moved"), [("step", 2 + 4 - 15 / 6), ("epoch", 2 + 4 * 0.5)])
def test_minus_one_ends_the_epoch(interval, moved):
    model = Troubled("skip")
    fit(
        ScheduleCallback(Linear(length=6 if interval == "step" else 2), interval=interval, on_change="keep"),
        model=model,
        max_epochs=2,
    )
    assert model.weights[0][0].item() == pytest.approx(-moved)


def test_lbfgs_starts_each_step_with_the_scheduled_rate():
    seen, model = [], Troubled(None, torch.optim.LBFGS, max_iter=3)
    watcher = on(
        "on_fit_start",
        lambda t: t.optimizers[0].register_step_pre_hook(lambda o, *_: seen.append(o.param_groups[0]["lr"])),
    )
    fit(ScheduleCallback(Linear()), watcher, model=model, max_epochs=1)
    assert seen == FALL


@pytest.mark.parametrize(
    "hook", ["on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_validation_end"]
)
def test_another_writer_gets_one_warning_and_no_say(hook):
    def write(trainer):
        if trainer.global_step >= 12:
            trainer.optimizers[0].param_groups[1]["lr"] = 7.0

    options = {"batches": 4, "max_epochs": 4}
    with pytest.warns(UserWarning, match="group 'body'.*groups=") as caught:
        trainer = fit(ScheduleCallback(Linear()), on(hook, write), model=Toy({"head": 1.0, "body": 1.0}), **options)
    assert sum("lightning_lr" in str(warning.message) for warning in caught) == 1
    assert used(trainer.optimizers[0], 1) == [1 - t / 16 for t in range(16)]
    trainer = fit(
        ScheduleCallback(Linear(), groups="head"), on(hook, write), model=Toy({"head": 1.0, "body": 1.0}), **options
    )
    assert used(trainer.optimizers[0], 1)[-1] == 7


@pytest.mark.parametrize("way", WAYS)
def test_optimizers_replaced_within_the_fit(way):
    model, callbacks = WAYS[way]()
    replace = at_step(2, lambda trainer: trainer.strategy.setup_optimizers(trainer), "on_train_epoch_start")
    assert rates(*callbacks, replace, model=model, batches=2, max_epochs=2) == FALL[2:]


class Wrapper(torch.optim.Optimizer):
    def __init__(self, optimizer):
        self.optimizer, self.state, self.defaults = optimizer, optimizer.state, optimizer.defaults
        self.step, self.zero_grad = optimizer.step, optimizer.zero_grad

    param_groups = property(lambda self: self.optimizer.param_groups)


class LikeDeepSpeed(SingleDeviceStrategy):
    """What DeepSpeed's source does to the optimizer and the steps. It is no test of DeepSpeed itself."""

    handles_gradient_accumulation = True

    def __init__(self, **config):
        super().__init__()
        self.config = config

    def setup_optimizers(self, trainer):
        super().setup_optimizers(trainer)
        inner = self.optimizers[0]
        inner.param_groups = [group for group in inner.param_groups if group["params"]]
        self.optimizers = [Wrapper(inner)]


def test_a_strategy_that_swaps_the_optimizer_drops_groups_and_accumulates():
    class Sparse(Toy):
        def configure_optimizers(self):
            return with_schedule(self, SGD([{"params": [], "lr": 9.0}, *self.groups()]), Linear())

    trainer = fit(model=Sparse(), strategy=LikeDeepSpeed(), batches=5, accumulate_grad_batches=2, max_epochs=2)
    assert trainer.global_step == 4
    assert used(trainer.optimizers[0].optimizer) == [
        1,
        1,
        0.75,
        0.75,
        0.5,
        0.5,
        0.5,
        0.25,
        0.25,
        0,
    ]  # Called on every batch.


def test_a_scheduler_in_the_strategys_config_is_refused():
    with pytest.raises(ValueError, match="WarmupLR"):
        fit(ScheduleCallback(Constant()), strategy=LikeDeepSpeed(scheduler={"type": "WarmupLR"}), max_steps=1)


def test_a_misspelt_group_is_an_error_where_the_optimizer_holds_only_copies():
    class Flattening(LikeDeepSpeed):
        def setup_optimizers(self, trainer):
            super().setup_optimizers(trainer)
            for group in self.optimizers[0].param_groups:
                group["params"] = [torch.cat(group["params"]).detach()]

    with pytest.raises(ValueError, match="Did you mean 'head'"):
        fit(ScheduleCallback(groups="haed"), model=Toy({"head": 1.0}), strategy=Flattening(), max_steps=1)


def test_only_plain_values_are_broadcast():
    class LikeXLA(SingleDeviceStrategy):
        def broadcast(self, obj, src=0):
            torch.save(obj, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    rule = ScheduleCallback(Linear(), cooldown=Cooldown(2))
    assert rates(rule, strategy=LikeXLA(), max_epochs=1, reload_dataloaders_every_n_epochs=1) == FALL
