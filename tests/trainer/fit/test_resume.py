"""Every kind of interruption, against the uninterrupted run, bit for bit. A warning fails these tests."""

import os
import signal
import sys

import numpy
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.optim.lr_scheduler import LambdaLR
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_lr import Constant, Cosine, Exponential, Function, Linear, Plateau, ScheduleCallback
from tests.frozen import cases
from tests.harness import (
    DATA,
    LIGHTNING,
    SGD,
    Stock,
    Toy,
    at_step,
    checkpoint_at,
    close,
    every_step,
    fit,
    loader,
    needs_lightning,
    on,
    rates,
    save_at,
    trainer_with,
    used,
)

PLANS = {
    "by step": lambda: ScheduleCallback(Cosine(warmup=3)),
    "by epoch": lambda: ScheduleCallback(Linear(), interval="epoch"),
    "plateau": lambda: ScheduleCallback(Constant(warmup=3), plateau=Plateau(factor=0.5, patience=0)),
}


class Interrupted(Exception):
    pass


class Failing(Toy):
    """Raises in one hook, at one step."""

    def __init__(self, hook=None, step=None):
        super().__init__()
        self.failure = hook, step

    def training_step(self, batch, batch_idx):
        if self.failure == ("training_step", self.global_step):
            raise Interrupted
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        if self.failure == ("validation_step", self.global_step) and batch_idx == 1:
            raise Interrupted
        self.log("val_loss", [1.0, 3.0, 2.0][batch_idx], batch_size=1)  # Part of a validation would look better.


class SaveOnException(Callback):
    def on_exception(self, trainer, module, exception):
        trainer.save_checkpoint("saved.ckpt")


def saver(**options):
    def interrupt(step, callback, **run):
        checkpoints = ModelCheckpoint(f"from{step}", "{step}", save_top_k=-1, **options)
        fit(callback, checkpoints, model=Failing(), **run)
        return f"from{step}/step={step}.ckpt"

    return interrupt


def failure(hook=None, callback_hook=None, action=None, first=False):
    def interrupt(step, callback, **run):
        extra = [at_step(step, action, callback_hook)] if action else []
        callbacks = [*extra, callback] if first else [callback, *extra]
        with pytest.raises((Interrupted, SystemExit)):
            fit(*callbacks, SaveOnException(), model=Failing(hook, step), **run)
        os.replace("saved.ckpt", f"saved{step}.ckpt")
        return f"saved{step}.ckpt"

    return interrupt


def throw(trainer):
    raise Interrupted


def after_fit(step, callback, **run):
    stopper = at_step(step, lambda trainer: setattr(trainer, "should_stop", True), "on_train_epoch_end")
    fit(callback, stopper, model=Failing(), **run).save_checkpoint(f"saved{step}.ckpt")
    return f"saved{step}.ckpt"


sigterm = failure(None, "on_train_batch_end", lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
KINDS = {  # How, at which step of 4 an epoch, and whether there is a validation in mid-epoch too.
    "every n steps, mid-epoch": (saver(every_n_train_steps=2), 6, False),
    "every n steps, last batch": (saver(every_n_train_steps=2), 8, False),
    "every n steps, on a mid-epoch validation": (saver(every_n_train_steps=2), 6, True),
    "train epoch end": (saver(save_on_train_epoch_end=True), 8, False),
    "validation end, at the epoch's end": (saver(save_on_train_epoch_end=False), 8, False),
    "validation end, mid-epoch": (saver(save_on_train_epoch_end=False), 6, True),
    "exception in training_step": (failure("training_step"), 6, False),
    "exception in the last training_step": (failure("training_step"), 7, False),
    "exception in validation_step": (failure("validation_step"), 8, False),
    "SIGTERM mid-epoch": (sigterm, 6, False),
    "SIGTERM on a mid-epoch validation": (sigterm, 6, True),
    "SIGTERM in the last batch": (sigterm, 8, False),
    "save_checkpoint after fit": (after_fit, 8, False),
    "exception in an earlier callback": (failure(None, "on_train_batch_end", throw, first=True), 8, False),
    "exception in on_validation_start": (failure(None, "on_validation_start", throw), 8, False),
}


LIMITS = {"epochs": {"max_epochs": 6}, "steps": {"max_steps": 24}}
SETTINGS = [("epochs", 1), ("steps", 2), ("epochs", 2), ("steps", 1)]
# Any two values of the four parameters meet in some case.
PAIRWISE = [
    (kind, plan, *SETTINGS[(row + column) % 4]) for row, kind in enumerate(KINDS) for column, plan in enumerate(PLANS)
]


@pytest.mark.parametrize(("kind", "plan", "limit", "accumulation"), PAIRWISE)
@pytest.mark.slow
def test_resumed_once_and_twice(kind, plan, limit, accumulation):
    interrupt, step, mid_epoch = KINDS[kind]
    run = {"batches": 4 * accumulation, "val": 3, "accumulate_grad_batches": accumulation, **LIMITS[limit]}
    run |= {"val_check_interval": 2 * accumulation} if mid_epoch else {}
    expected = rates(PLANS[plan](), model=Failing(), **run)
    assert len(expected) == 24
    path = None
    for stopped_at in (step, step + 8):
        path = interrupt(stopped_at, PLANS[plan](), ckpt=path, **run)
        assert torch.load(path, weights_only=True)["global_step"] == stopped_at
        assert rates(PLANS[plan](), model=Failing(), ckpt=path, **run) == expected[stopped_at:]


def test_a_recovered_validation_sees_its_own_epoch_and_leaves_no_trace(said):
    def run(**options):
        model = Toy(metric=lambda module: [3.0, 3.0, 2.0, 2.0][module.current_epoch] + 0 * torch.rand(()))
        return rates(
            PLANS["plateau"](), ModelCheckpoint("epochs", "{step}", save_top_k=-1), model=model, max_epochs=4, **options
        )

    path = checkpoint_at(8, PLANS["plateau"](), model=Toy(metric=3.0), max_epochs=4)
    assert run(ckpt=path) == [0.5] * 8
    assert any("validation that was due at step 8" in line for line in said)
    if LIGHTNING.release >= (2, 5):
        assert sorted(os.listdir("epochs")) == ["step=12.ckpt", "step=16.ckpt"]


class EpochLoss(Toy):
    def on_train_epoch_end(self):
        self.log("epoch_loss", 1.0)


@pytest.mark.parametrize("val", [None, 2])
def test_a_reading_that_cannot_be_recovered_is_told_and_only_then(val, said):
    def run(*callbacks, **options):
        plan = ScheduleCallback(plateau=Plateau("epoch_loss", factor=0.5, patience=0))
        return rates(plan, *callbacks, model=EpochLoss(), val=val, max_epochs=4, **options)

    expected = run(every_step(), ModelCheckpoint("epochs", "{step}", save_top_k=-1, save_on_train_epoch_end=True))
    assert run(ckpt="epochs/step=8.ckpt") == expected[8:] == [0.5] * 4 + [0.25] * 4
    assert run(ckpt="steps/step=6.ckpt") == expected[6:]
    assert "missed" not in " ".join(said)
    run(ckpt="steps/step=8.ckpt")
    assert "missed the reading at step 8" in " ".join(said)


def test_within_an_epoch_of_changed_accumulation():
    def run(*callbacks, **options):
        return rates(
            ScheduleCallback(Linear()),
            GradientAccumulationScheduler({1: 4}),
            *callbacks,
            batches=8,
            max_epochs=3,
            **options,
        )

    assert run(every_step())[9:] == run(ckpt="steps/step=9.ckpt") == close([3 / 12, 2 / 12, 1 / 12])


def version_1_plan():
    return ScheduleCallback(Linear(warmup=2), plateau=Plateau(factor=0.5, patience=1))


def test_the_checkpoint_of_format_version_1():
    """Saved at step 14 of 20, after one cut. It must resume in every later release: never write it anew."""
    expected = [(20 - step) / 18 * 0.5 for step in range(14, 20)]
    callback = version_1_plan()
    optimizer = fit(callback, model=Toy({"a": 1.0, "b": 0.1}), max_epochs=5, ckpt=DATA / "version_1.ckpt").optimizers[0]
    assert used(optimizer, 0) == close(expected)
    assert used(optimizer, 1) == close([rate / 10 for rate in expected])
    assert [(event["kind"], event["step"]) for event in callback.events] == [
        ("warmup_end", 2),
        ("plateau_cut", 12),
        ("plateau_cut", 20),
    ]
    assert torch.load(DATA / "version_1.ckpt", weights_only=True)["hyper_parameters"] == {"schedule": Linear(warmup=2)}


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 3}, "Upgrade"), ({"step": "six"}, "damaged"), ({"loop": None}, "damaged")]
)
def test_unreadable_state_is_an_error_before_any_update(change, message):
    checkpoint = torch.load(checkpoint_at(6, version_1_plan(), max_epochs=2), weights_only=True)
    checkpoint["callbacks"]["ScheduleCallback"] |= change
    torch.save(checkpoint, "changed.ckpt")
    model = Toy()
    with pytest.raises(ValueError, match=message):
        fit(version_1_plan(), model=model, max_epochs=2, ckpt="changed.ckpt")
    assert not any(used(optimizer) for optimizer in model.trainer.optimizers)


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("kind", ["every n steps, mid-epoch", "train epoch end", "validation end, at the epoch's end"])
def test_a_checkpoint_made_without_this_library(kind, interval):
    def decay(trainer):
        trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    interrupt, step, _ = KINDS[kind]
    path = interrupt(step, on("on_train_batch_end", decay), max_epochs=4)
    expected = [0.1 * (1 - (t if interval == "step" else t // 4 * 4) / 16) for t in range(step, 16)]
    with pytest.warns(UserWarning, match=f"jumps from the checkpoint's {0.5**step:.4g} to {expected[0]:.4g}"):
        values = rates(ScheduleCallback(Linear(), interval=interval), model=Toy([0.1]), max_epochs=4, ckpt=path)
    assert values == close(expected)


class SeesBatches(Toy):
    def on_train_batch_start(self, batch, batch_idx):
        vars(self).setdefault("seen", []).append(int(batch))


@needs_lightning("2.5")
def test_a_stateful_loader_keeps_its_position():
    path = checkpoint_at(3, ScheduleCallback(Linear()), batches=StatefulDataLoader(range(6)), max_epochs=1)
    model = SeesBatches()
    resumed = rates(
        ScheduleCallback(Linear()), model=model, batches=StatefulDataLoader(range(6)), max_epochs=1, ckpt=path
    )
    assert (model.seen, resumed) == ([3, 4, 5], close([3 / 6, 2 / 6, 1 / 6]))


class OneOptimizer(Toy):
    """As under LightningCLI's --optimizer, the same object is returned every time."""

    def configure_optimizers(self):
        return vars(self).setdefault("only", SGD(self.groups()))


@pytest.mark.parametrize("model_class", [Toy, OneOptimizer])
def test_a_new_trainer_starts_fresh_and_a_second_fit_continues(model_class):
    callback, model = PLANS["plateau"](), model_class()
    expected = rates(PLANS["plateau"](), max_epochs=5)
    fit(callback, model=model, max_epochs=3)
    trainer = fit(callback, model=model, max_epochs=3)
    assert used(trainer.optimizers[0])[-12:] == expected[:12]
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, loader(4), loader(2))
    assert used(trainer.optimizers[0])[-8:] == expected[12:]


def test_testing_a_checkpoint_does_not_disturb_a_later_fit():
    path = checkpoint_at(3, ScheduleCallback(Linear()), max_steps=4)
    trainer, model = trainer_with(ScheduleCallback(Linear()), max_steps=4), Toy()
    trainer.validate(model, loader(1), ckpt_path=path, verbose=False)
    trainer.fit(model, loader(4))
    assert used(trainer.optimizers[0]) == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("val", [None, 2])
def test_a_users_callback_saves_before_ours_has_seen_the_batch(val):
    def run(*callbacks, **options):
        return rates(*callbacks, ScheduleCallback(Exponential(0.5), interval="epoch"), val=val, max_epochs=3, **options)

    assert run(save_at(4)) == [1] * 4 + [0.5] * 4 + [0.25] * 4
    assert run(ckpt="saved.ckpt") == [0.5] * 4 + [0.25] * 4


def test_a_signal_handler_saves_at_any_line():
    """As on SLURM: here, at each line of ours that runs after the epoch's last update."""
    paths = []

    def trace(frame, event, argument):
        ours = "/lightning_lr/" in frame.f_code.co_filename
        if ours and event == "line" and trainer.global_step == 4:
            paths.append(f"line{len(paths)}.ckpt")
            trainer.save_checkpoint(paths[-1])
        return trace if ours else None

    def rule():
        return ScheduleCallback(Exponential(0.5), interval="epoch")

    start = at_step(3, lambda trainer: sys.settrace(trace), "on_before_optimizer_step")
    trainer = trainer_with(start, rule(), at_step(4, lambda trainer: sys.settrace(None)), max_epochs=2)
    trainer.fit(Toy(), loader(4))
    assert len(paths) > 30
    for path in paths[::4]:
        assert rates(rule(), val=None, max_epochs=2, ckpt=path) == [0.5] * 4


@pytest.mark.parametrize("limit", [1e1, numpy.int64(10), numpy.float32(10), 9.5, torch.tensor(10)], ids=repr)
def test_any_kind_of_number_as_a_limit(limit):
    path = checkpoint_at(5, ScheduleCallback(Linear()), max_steps=limit)
    assert rates(ScheduleCallback(Linear()), max_steps=limit, ckpt=path) == close([0.5, 0.4, 0.3, 0.2, 0.1])


def test_a_float_total_that_the_first_release_saved():
    checkpoint = torch.load(DATA / "version_1" / "function.ckpt", weights_only=True)
    checkpoint["callbacks"]["ScheduleCallback"]["run"]["total_steps"] = 16.0
    torch.save(checkpoint, "float.ckpt")
    _, updates = cases.train(cases.CHECKPOINTS["function"], ckpt="float.ckpt")
    assert updates[0][0][0][0] == 1 / 4


def test_a_jump_is_told_whatever_its_cause():
    table = [1.0] * 8

    def rule():
        return ScheduleCallback(Function(lambda step, total: table[min(step, 7)]))

    path = checkpoint_at(4, rule(), max_steps=8)
    table[:] = [0.1] * 8
    with pytest.warns(UserWarning, match="lr jumps from the checkpoint's 1 to 0.1"):
        assert rates(rule(), max_steps=8, ckpt=path) == [0.1] * 4


def test_no_jump_is_told_where_a_stock_scheduler_had_the_same_curve():
    model = Stock(lambda optimizer: {"scheduler": LambdaLR(optimizer, lambda t: 1 - t / 8), "interval": "step"})
    path = checkpoint_at(4, model=model, max_steps=8)
    assert rates(ScheduleCallback(Linear()), max_steps=8, ckpt=path) == [0.5, 0.375, 0.25, 0.125]


@pytest.mark.parametrize(
    ("saved_under", "resumed_under", "unit", "expected"),
    [
        ({"max_steps": 8}, {"max_epochs": 2}, "an optimizer step", [0.5**t for t in range(4, 16, 2)]),
        ({"max_epochs": 2}, {"max_steps": 10}, "a training batch", [0.5**t for t in range(2, 5)]),
    ],
)
def test_manual_optimization_keeps_its_unit_under_another_limit(saved_under, resumed_under, unit, expected, said):
    path = checkpoint_at(4, ScheduleCallback(Exponential(0.5)), model=cases.Manual(), **saved_under)
    assert rates(ScheduleCallback(Exponential(0.5)), model=cases.Manual(), ckpt=path, **resumed_under) == expected
    assert f"a step is {unit}" in [line for line in said if "a step is" in line][-1]


def test_a_curve_in_global_steps_still_ends_with_a_run_in_epochs():
    path = checkpoint_at(4, ScheduleCallback(Linear()), model=cases.Manual(), max_steps=16)
    values = rates(ScheduleCallback(Linear()), model=cases.Manual(), max_epochs=2, ckpt=path)
    assert values == [1 - t / 16 for t in range(4, 16, 2)]
