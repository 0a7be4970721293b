"""Skips, and the callback's options. Rewinds, replays and evidence have their own files."""

import copy
import csv
import json
import math
import pickle
import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_lr import DivergenceRecovery, Linear, Plateau, ScheduleCallback, ScheduleMixin, preview, with_schedule
from lightning_lr.__main__ import main
from tests.harness import Scripted, Toy, at_step, every_step, fit, loader, on, rates, save_at, told, trainer_with
from tests.trainer.recovery.runs import NAN, Harmed, Network, every_16, everything, guarded, recorded, scaler, spoil

SET_UPS = {
    "plain": (dict, {}),
    "clipped": (lambda: {"gradient_clip_val": 0.1}, {}),
    "clipped by value": (lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}, {}),
    "accumulated": (lambda: {"accumulate_grad_batches": 2}, {}),
    "bf16": (lambda: {"precision": "bf16-mixed"}, {}),
    "scaler": (lambda: scaler() | {"gradient_clip_val": 0.1}, {}),
    "fused scaler": (scaler, {"fused": True}),
    "fused, disabled scaler": (lambda: scaler(enabled=False), {"fused": True}),
}


@pytest.mark.parametrize("fault", [NAN, math.inf, 300])
@pytest.mark.parametrize("name", SET_UPS)
def test_a_bad_batch_leaves_weights_buffers_and_moments_as_they_were(name, fault):
    options, settings = SET_UPS[name]
    batch, seen = 12 * options().get("accumulate_grad_batches", 1), {}
    record = on("on_train_batch_end", lambda trainer: seen.setdefault(trainer.global_step, everything(trainer)))
    trainer = guarded(Network({batch: fault}, **settings), record, steps=14, **options())
    assert (trainer.skips, trainer.rewinds) == ([12], [])
    assert seen[11] != seen[12] == seen[13] != seen[14]


def test_without_it_that_batch_ruins_the_run():
    assert fit(model=Network({3: NAN}), max_steps=4, val=None).lightning_module.layers[0].weight.isnan().all()


def test_a_skipped_step_counts_on_the_clock():
    model = Scripted(gradient={1: NAN})
    guarded(model, steps=4, rule=ScheduleCallback(Linear()))
    assert model.moves == [1, 0, 0.5, 0.25]


def test_a_gradient_that_a_later_hook_spoils_is_not_applied():
    model = Scripted()
    model.on_before_optimizer_step = lambda _: model.global_step == 1 and model.weight.grad.fill_(NAN)
    guarded(model, steps=3)
    assert model.moves == [1, 0, 1]


def test_outliers_are_applied_if_asked():
    model = Scripted(gradient={15: 1000})
    guarded(model, recovery=DivergenceRecovery(skip_outliers=False))
    assert model.moves[15] == 1000


def test_a_lasting_shift_becomes_the_new_normal():
    model = Scripted(gradient=dict.fromkeys(range(30, 60), 100))
    assert guarded(model, steps=60).rewinds == []
    assert model.moves == [1] * 30 + [0] * 8 + [100] * 22


def test_a_kind_of_batch_that_recurs_is_not_skipped_for_long():
    model = Scripted(gradient=dict.fromkeys(range(20, 300, 10), 100))
    guarded(model, steps=300)
    assert model.moves[20:300:10] == [0] * 8 + [100] * 20


@pytest.mark.parametrize("name", ["plain", "clipped", "scaler"])
def test_a_clean_run_is_the_same_bit_for_bit(name):
    bare = fit(ScheduleCallback(), model=Network(), batches=100, val=None, max_steps=70, **SET_UPS[name][0]())
    assert everything(guarded(Network(), steps=70, **SET_UPS[name][0]())) == everything(bare)


def test_the_scalers_search_for_its_scale_is_no_trouble_and_is_saved_under_its_own_key():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**40))
    trainer = guarded(Network(), every_step(), steps=40, plugins=[plugin])
    assert (trainer.skips, trainer.rewinds, type(plugin)) == ([], [], MixedPrecision)
    assert torch.load("steps/step=40.ckpt")["MixedPrecision"]["scale"] < 2.0**20


def test_one_batch_in_25_is_data_too():
    model = Scripted(gradient=dict.fromkeys(range(25, 500, 25), 100))
    guarded(model, steps=500)
    assert model.moves[25:500:25] == [0] * 8 + [100] * 11


def test_an_outlier_must_be_far_above_every_earlier_level():
    model = Scripted(gradient=dict.fromkeys(range(8), 50) | {500: 150, 510: 250})
    assert guarded(model, steps=520).skips == [510]


class Stubborn(torch.optim.SGD):
    """It takes a missing gradient for zero, and decays every weight in each step."""

    def step(self, closure):
        with torch.enable_grad():
            closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(0.5 + (0 if parameter.grad is None else parameter.grad))


@pytest.mark.parametrize("fault", [NAN, 100])
def test_a_skip_moves_nothing_whatever_the_optimizer(fault):
    model = Scripted(gradient={10: fault})
    model.configure_optimizers = lambda: Stubborn(model.parameters(), lr=1)
    guarded(model, steps=12)
    assert model.moves[9:] == [1.5, 0, 1.5]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", ["loss", "gradient", "outlier"])
def test_batches_that_are_bad_in_themselves_leave_the_scale_alone(fault, fused):
    bad = range(12, 15 if fault == "outlier" else 32)
    model = Network(dict.fromkeys(bad, {"loss": NAN, "gradient": 1, "outlier": 100}[fault]), fused=fused)
    if fault == "gradient":
        model.layers[1].weight.register_hook(lambda gradient: gradient * (NAN if model.global_step in bad else 1))
    trainer = guarded(model, steps=40, **scaler(init_scale=16.0))
    assert (trainer.skips, trainer.rewinds, trainer.precision_plugin.scaler.get_scale()) == ([*bad], [], 16)


def test_a_real_overflow_lowers_the_scale_as_without_recovery():
    options = [scaler(init_scale=2.0**24, growth_interval=5) for _ in range(2)]
    bare = fit(ScheduleCallback(), model=Network(), batches=100, val=None, max_steps=60, **options[0])
    trainer = guarded(Network(), steps=60, **options[1])
    assert everything(trainer) == everything(bare)
    assert trainer.precision_plugin.scaler.get_scale() == bare.precision_plugin.scaler.get_scale() < 2.0**24


@pytest.mark.parametrize("hook", ["on_before_backward", "on_after_backward", "on_before_optimizer_step"])
def test_a_checkpoint_from_within_a_bad_batch_has_sound_buffers(hook):
    seen, record = recorded(lambda trainer: trainer.lightning_module.layers[1].running_var.tolist())
    guarded(Network({5: NAN}), record, save_at(5, hook), steps=7)
    assert torch.load("saved.ckpt")["state_dict"]["layers.1.running_var"].tolist() == seen[5] == seen[6] != seen[7]


def test_a_long_row_of_bad_batches_costs_no_rate_and_is_told_ever_louder(recwarn):
    model = Scripted(gradient=dict.fromkeys(range(40, 150), NAN))
    assert guarded(model, steps=152, recovery=DivergenceRecovery(max_rewinds=0)).rewinds == []
    assert model.moves == [1] * 40 + [0] * 110 + [1] * 2
    first, second = told(recwarn)
    assert "learnt nothing for 25 steps" in first
    assert "for 100 steps" in second
    assert "stops after 400 more" in second


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lightning_lr. The model has learnt nothing")
def test_data_that_stays_bad_stops_the_run_with_its_weights_intact():
    model = Scripted(gradient=dict.fromkeys(range(40, 1000), NAN))
    with pytest.raises(RuntimeError, match="data is bad: 500 updates in a row.*batch 539 of epoch 0"):
        guarded(model, steps=1000)
    assert model.weight.item() == -40


@pytest.mark.parametrize(("fault", "loss"), [(NAN, NAN), (1000, 1000.0)])
def test_an_epochs_mean_that_a_skipped_batch_spoiled_brings_no_cut(fault, loss):
    class Logging(Scripted):
        def training_step(self, batch):
            self.log("train_loss", loss := super().training_step(batch), on_step=False, on_epoch=True, batch_size=1)
            return loss

    falling = {step: 1 - min(step, 29) // 10 / 10 for step in range(50)}
    model = Logging(loss=falling | {15: loss}, gradient={15: fault})
    rule = ScheduleCallback(plateau=Plateau("train_loss", factor=0.5, patience=0))
    guarded(model, steps=50, batches=10, rule=rule)
    assert model.moves == [1] * 15 + [0] + [1] * 24 + [0.5] * 10  # Only the real stall, in the fourth epoch, cuts.


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a device, when they come from the package."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "equal", "cpu", "nonzero"):
            self.count += "lightning_lr" in sys._getframe(1).f_globals["__name__"]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["plain", "accumulated", "fused scaler"])
def test_a_healthy_step_waits_for_the_device_once(name):
    (options, settings), waits = SET_UPS[name], Waits()
    seen, record = recorded(lambda trainer: waits.count)
    with waits:
        guarded(Network(**settings), record, steps=14, recovery=every_16(), **options())
    assert seen[14] - seen[5] == 9


def test_a_burst_of_bad_batches_is_only_skipped():
    faults = dict.fromkeys(range(40, 45), NAN) | dict.fromkeys(range(45, 50), 1000.0)
    model = Scripted(loss=faults, gradient=faults)
    assert guarded(model, steps=60).rewinds == []
    assert model.moves == [1] * 40 + [0] * 10 + [1] * 10


def test_it_works_beside_the_mixin_and_the_helper():
    class Mixed(ScheduleMixin, Scripted):
        schedule = Linear()

    class Helped(Scripted):
        def configure_optimizers(self):
            return with_schedule(self, super().configure_optimizers(), Linear())

    for model in (Mixed(gradient={1: NAN}), Helped(gradient={1: NAN})):
        fit(DivergenceRecovery(), model=model, val=None, max_steps=4)
        assert model.moves == [1, 0, 0.5, 0.25]


def test_it_is_logged_announced_without_flooding_and_explained(said, capsys):
    bad = [*range(0, 250, 2), *range(251, 300, 2)]
    model = Harmed({305: 50}, gradient=dict.fromkeys(bad, NAN))
    saver = ModelCheckpoint("saved", "last")
    guarded(model, saver, steps=320, logger=CSVLogger("logs", version=0), log_every_n_steps=160)
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        rows = [(row["skipped_updates"], row["rewinds"]) for row in csv.DictReader(file)]
    assert rows == [("80", "0"), ("150", "1")]
    assert sum("was skipped" in line for line in said) == 7
    summary = "Recovery: 150 updates skipped and 1 rewind, which left the rate at 0.5 times its plan."
    assert summary in said[-1]
    assert main(["explain", "saved/last.ckpt"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert summary in printed
    assert "the loss had blown up to 51, from 1 on the same batches" in printed
    assert "The fault showed in batch 2 of epoch 0 on rank 0, first in the module 'weight'" in printed
    assert main(["explain", "saved/last.ckpt", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rules"][0]["recovery"] == {"scale": 0.5, "rewinds": 1, "skipped": 150}


def test_a_run_with_no_rewind_says_nothing_of_the_rate(said):
    guarded(Scripted(gradient={1: NAN}), steps=4)
    assert said[-1].endswith("Recovery: 1 update skipped and no rewind.")


def test_preview_says_that_it_cannot_know_of_rewinds():
    trainer = trainer_with(ScheduleCallback(Linear()), DivergenceRecovery(), max_steps=4)
    assert "rewinds" in str(preview(trainer, Toy(), loader(4)))


def test_it_can_be_copied_during_the_fit():
    recovery, copies = DivergenceRecovery(0.25), []
    parts = at_step(1, lambda trainer: copies.extend(pickle.loads(pickle.dumps([recovery, trainer.precision_plugin]))))
    trainer = guarded(Scripted(), parts, recovery=recovery, steps=2)
    assert (repr(copies[0]), type(copies[1])) == (repr(copy.deepcopy(recovery)), type(trainer.precision_plugin))


def test_sparse_gradients():
    model = Network()
    model.table = nn.Embedding(3, 2, sparse=True)
    model.training_step = lambda batch: model.table(batch % 3).sum() * (NAN if batch == 1 else 1)
    model.configure_optimizers = lambda: torch.optim.SparseAdam(model.table.parameters())
    assert guarded(model, steps=3).skips == [1]
    assert model.table.weight.isfinite().all()


@pytest.mark.filterwarnings("ignore:lightning_lr. momentum has a peak of 0")
@pytest.mark.parametrize("rules", [[], [{"hyperparameter": "momentum"}]])
def test_it_works_without_a_rule_on_the_rate_also_after_a_resume(rules):
    def run(*more, **options):
        own = (ScheduleCallback(**each) for each in rules)
        return rates(DivergenceRecovery(), *own, *more, model=Scripted(), val=None, max_steps=6, **options)

    assert run(spoil(2), every_step()) == [1, 1, 0.5, 0.5, 0.5]
    assert run(ckpt="steps/step=4.ckpt") == [0.5, 0.5]


def test_what_cannot_work_is_refused_at_the_start():
    model = Scripted()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())
    with pytest.raises(ValueError, match="LBFGS"):
        guarded(model)
    model = Scripted()
    model.weight.data.fill_(NAN)
    with pytest.raises(ValueError, match="NaN before the first step"):
        guarded(model)
    trainer = trainer_with()
    trainer.strategy.__class__ = DeepSpeedStrategy
    with pytest.raises(ValueError, match="does not work under DeepSpeedStrategy"):
        DivergenceRecovery().setup(trainer, model, "fit")


@pytest.mark.parametrize(
    "argument",
    [
        {"factor": 0},
        {"factor": 2},
        {"max_rewinds": -1},
        {"skip_outliers": "no"},
        {"snapshot_every": 0},
        {"rewind_on_loss": "yes"},
        {"save_bad_steps": True},
        {"save_bad_steps": ""},
    ],
)
def test_bad_arguments(argument):
    with pytest.raises(ValueError, match=f"{next(iter(argument))}=.* is not valid"):
        DivergenceRecovery(**argument)


def test_a_damaged_state_is_named():
    with pytest.raises(ValueError, match="damaged: recovery.window.0"):
        DivergenceRecovery().load_state_dict(DivergenceRecovery().state_dict() | {"window": ["x"]})


@pytest.mark.parametrize("bad", [0, 20])
@pytest.mark.parametrize("rows", [64, 2**17])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_skip_undoes_only_its_own_write_to_a_bank(through_data, rows, bad):
    class Remembering(Network):
        def training_step(self, batch):
            (self.bank.data if through_data else self.bank)[int(batch)] = 1 + 0 * self.inputs(batch).sum()
            return super().training_step(batch)

    model = Remembering({bad: NAN})
    model.register_buffer("bank", torch.zeros(rows, 16))
    trainer = guarded(model, steps=30)
    assert (trainer.skips, trainer.rewinds) == ([bad], [])
    assert model.bank[:31, 0].tolist() == [step not in (bad, 30) for step in range(31)]
