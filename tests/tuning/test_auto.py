"""`peak="auto"`: the fit searches by itself, on any module, and leaves no trace of it."""

import contextlib
import gc
import io
import json
import math
import os
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_lr import (
    AutoPeak,
    Budget,
    CombinedOptimizer,
    DivergenceRecovery,
    Linear,
    ScheduleCallback,
    ScheduleMixin,
    find_peak,
    in_trial,
    preview,
    with_schedule,
)
from lightning_lr.__main__ import main
from lightning_lr.cli import ScheduleCLI
from lightning_lr.demo import DemoModel
from tests.harness import SGD, Stock, close, every_step, fit, loader, on, rates, save_at, told, trainer_with, used
from tests.tuning.test_peak import BEST, Known

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:lightning_lr. (No bracket|Run too short|Near|Noisy)"),
]

QUICK = AutoPeak(cost=60)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # seed_everything writes into it.


def rows():
    inputs = torch.randn(160, 3, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def shuffled():
    return DataLoader(rows(), 8, shuffle=True, generator=torch.Generator().manual_seed(1))


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.error = nn.Linear(3, 8), nn.Linear(8, 1), torchmetrics.MeanSquaredError()

    def forward(self, inputs):
        return self.last(nn.functional.dropout(self.first(inputs), 0.1, self.training))

    def training_step(self, batch):
        inputs, targets = batch["only"] if isinstance(batch, dict) else batch
        self.log("loss", loss := (self(inputs) - targets).square().mean(), batch_size=8)
        return loss

    def validation_step(self, batch):
        self.error(self(batch[0]), batch[1])
        self.log("val/loss", self.error)

    def configure_optimizers(self):
        groups = [{"params": self.first.parameters(), "lr_scale": 0.7}, {"params": self.last.parameters()}]
        return torch.optim.Adam(groups, lr=0.003)


class Data(LightningDataModule):
    def setup(self, stage):
        self.calls = [*getattr(self, "calls", []), "setup"]

    def teardown(self, stage):
        self.calls.append("teardown")

    def train_dataloader(self):
        return shuffled()

    def val_dataloader(self):
        return DataLoader(rows(), 80)


def trained(peak, make=Regression, way="callback", data="loaders", more=(), **options):
    seed_everything(0)
    rule, model = ScheduleCallback(Linear(), peak=peak), make()
    if way == "mixin":
        model.__class__ = type(
            "Mixed", (ScheduleMixin, make), {"configure_schedules": lambda self: ScheduleCallback(Linear(), peak=peak)}
        )
    elif way == "helper":
        helped = {"configure_optimizers": lambda s: with_schedule(s, make.configure_optimizers(s), Linear(), peak=peak)}
        model.__class__ = type("Helped", (make,), helped)
    trainer = trainer_with(*[rule] * (way == "callback"), *more, max_epochs=2, num_sanity_val_steps=1, **options)
    train = CombinedLoader({"only": shuffled()}) if data == "combined" else shuffled()
    trainer.fit(model, *([Data()] if data == "datamodule" else [train, DataLoader(rows(), 80)]))
    (rule,) = [each for each in trainer.callbacks if isinstance(each, ScheduleCallback)]
    return rule.peak_search, [each.tolist() for each in model.state_dict().values()], trainer


@pytest.mark.parametrize(("way", "data"), [("callback", "loaders"), ("mixin", "datamodule"), ("helper", "combined")])
def test_the_run_is_that_of_the_found_peak_bit_for_bit_and_nobody_sees_the_trials(way, data):
    def run(peak, folder):
        calls = []
        more = on("on_train_batch_end", lambda trainer: calls.append(in_trial(trainer))), ModelCheckpoint(folder)
        logger = CSVLogger(folder, version=0)
        search, weights, trainer = trained(peak, way=way, data=data, more=more, logger=logger, log_every_n_steps=1)
        files = sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))
        logged = Path(logger.log_dir, "metrics.csv").read_text()
        return search, (weights, calls, files, logged, getattr(trainer.datamodule, "calls", None), torch.rand(1))

    search, searched = run(QUICK, "searched")
    assert (search.applied, search.monitor, search.peak > 0.01) == (True, "val/loss", True)
    assert run(search.peak, "given") == (None, searched)


def through_a_lambda():
    model = Regression()
    model.forward = lambda inputs: Regression.forward(model, inputs)
    return model


def with_a_compiled_method():
    model = Regression()
    model.first.forward = torch.compile(model.first.forward, backend="eager")
    return model


def with_a_hook():
    model, seen = Regression(), {}
    model.seen, last = seen, model.last
    model.first.register_forward_hook(lambda _, __, output, to=seen: to.update(output=output) or output + last.bias)
    return model


def with_weight_norm():
    model = Regression()
    nn.utils.weight_norm(model.first)
    nn.utils.parametrizations.weight_norm(model.last)
    return model


def with_a_lock_and_a_file():
    model = Regression()
    model.lock, model.file = threading.Lock(), io.TextIOWrapper(io.FileIO("notes.txt", "w"), write_through=True)
    model.on_train_batch_end = lambda *_: model.file.write(".")
    return model


def with_lazy_layers():
    model = Regression()
    model.first = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    return model


@pytest.mark.parametrize(
    "make",
    [through_a_lambda, with_a_compiled_method, with_a_hook, with_weight_norm, with_a_lock_and_a_file, with_lazy_layers],
)
def test_modules_that_deepcopy_gets_wrong_are_searched_and_left_as_they_were(make):
    search, weights, _ = trained(QUICK, make)
    assert (search.applied, search.peak > 0.01) == (True, True)
    assert not Path("notes.txt").exists() or Path("notes.txt").read_text() == "." * 40
    assert trained(search.peak, make)[1] == weights


@pytest.mark.parametrize("leak", ["model", "data"])
def test_trials_that_are_not_independent_are_told_and_apply_nothing(leak):
    outside = {"calls": 0}

    class Leaking(Regression):
        def forward(self, inputs):
            outside["calls"] += in_trial(self.trainer)
            if leak == "model":
                return Regression.forward(outside.setdefault("model", self), inputs) + 0 * self.last.bias
            return super().forward(inputs) + in_trial(self.trainer) * outside["calls"]

    with pytest.warns(UserWarning, match="changed your own model" if leak == "model" else "did not start alike"):
        search, weights, _ = trained(QUICK, Leaking)
    assert (search.verdict, search.applied, search.peak) == ("unstable", False, 0.003)
    outside.pop("model", None)
    assert trained(None, Leaking)[1] == weights


def test_hooks_work_in_a_trial_and_write_to_a_folder_that_is_thrown_away():
    models, alive = [], []

    class Writing(Regression):
        def on_train_start(self):
            trainer, logger = self.trainer, self.logger
            for folder in (trainer.log_dir, logger.log_dir, logger.save_dir, trainer.checkpoint_callback.dirpath):
                os.makedirs(folder, exist_ok=True)
                Path(folder, "trial" if in_trial(trainer) else "real").touch()
            alive.append(sum(each() is not None for each in models))
            models.append(weakref.ref(self))

        def on_train_end(self):
            assert not in_trial(self.trainer)

        on_fit_end = on_train_end

    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        trained(QUICK, Writing, logger=CSVLogger("logs"), enable_checkpointing=True)
    assert (list(Path().rglob("trial")), len(list(Path().rglob("real")))) == ([], 3)
    assert (len(alive) > 4, set(alive)) == (True, {0})


def test_with_recovery_trials_skip_bad_batches_too():
    class Faulty(Regression):
        def training_step(self, batch):
            return super().training_step(batch) * (math.nan if self.global_step in (0, 3) else 1)

    search, weights, _ = trained(QUICK, Faulty, more=[DivergenceRecovery()])
    assert (search.applied, search.trials[0].score is not None, math.isfinite(weights[1][0])) == (True, True, True)


@pytest.mark.parametrize("fault", ["random labels", "detached"])
def test_a_model_that_cannot_learn_keeps_its_rate(fault):
    class Hopeless(Regression):
        def step(self, inputs):
            scores = self.first(inputs) / 10
            scores = scores.detach() + 0 * scores if fault == "detached" else scores
            return nn.functional.cross_entropy(scores, torch.randint(8, (len(inputs),)))

        def training_step(self, batch):
            return self.step(batch[0])

        def validation_step(self, batch):
            self.log("val_loss", self.step(batch[0]))

    with pytest.warns(UserWarning, match="no trial did clearly better than the untrained model"):
        search, _, trainer = trained(AutoPeak(cost=120), Hopeless)
    assert (search.verdict, search.applied, search.peak) == ("no learning", False, 0.003)
    assert [event["kind"] for event in trainer.callbacks[0].events] == []


def known_run(*callbacks, peak=None, start=1.0, **options):
    rule = ScheduleCallback(peak=peak or AutoPeak(cost=140))
    trainer = fit(rule, *callbacks, model=Known((start,)), batches=1000, **{"max_steps": 30} | options)
    return rule, used(trainer.optimizers[0]), trainer.lightning_module.runs


def test_it_says_the_cost_first_saves_the_result_and_no_resume_searches_again(said, capsys, monkeypatch):
    rule, rates, _ = known_run(ModelCheckpoint("saved", every_n_train_steps=25, save_last=True))
    search = rule.peak_search
    assert "Searching for the peak rate, from 1. This takes up to 140 steps, or 467% of the run" in said[0]
    assert "At this speed the search takes up to about 00:" in said[1]
    assert BEST / 2 < search.peak < 2 * BEST
    assert rates == [search.peak] * 30
    capsys.readouterr()
    assert main(["explain", "saved/last.ckpt"]) == 0
    assert str(search) in capsys.readouterr().out
    assert main(["explain", "saved/last.ckpt", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rules"][0]["peak_search"]["verdict"] == search.verdict

    saver = ModelCheckpoint("saved", save_top_k=0)
    for more, options in (([], {"ckpt": "saved/last.ckpt"}), ([saver], {"ckpt": "last", "start": 0.5})):
        rule, rates, runs = known_run(*more, max_steps=32, **options)
        assert (rates, len(runs), rule.peak_search) == (close([search.peak] * len(rates)), 1, search)

    Path("saved/last.ckpt").rename("hpc_ckpt_1.ckpt")
    monkeypatch.setattr("lightning.pytorch.plugins.environments.SLURMEnvironment.detect", lambda: True)
    rule, rates, runs = known_run(max_steps=32, plugins=[LightningEnvironment()])
    assert (set(rates), len(runs)) == ({search.peak}, 1)
    model, trainer = Known(), trainer_with(ScheduleCallback(), max_steps=32, plugins=[LightningEnvironment()])
    assert (find_peak(trainer, model, loader(1000)), model.runs) == (search, [])


@pytest.mark.parametrize("given", [1.0, 0.5])
def test_an_explicit_peak_wins_at_a_resume_even_if_it_is_the_optimizers_own(given):
    known_run(every_step(), max_steps=20)
    with pytest.warns(UserWarning, match="the peak of lr was"):
        assert known_run(peak=given, max_steps=20, ckpt="steps/step=18.ckpt")[1] == [given] * 2


def test_fast_dev_run_and_preview_make_no_search(said):
    rule, rates, runs = known_run(fast_dev_run=True, max_steps=-1)
    assert (rule.peak_search, rates, len(runs)) == (None, [1], 1)
    assert "fast_dev_run makes no peak search" in said[0]
    model = Known()
    shown = preview(trainer_with(ScheduleCallback(peak="auto"), max_steps=4), model, loader(4))
    assert ("the peak that the search will choose" in str(shown), model.runs) == (True, [])


def test_only_the_rules_that_ask_for_it_are_searched():
    rules = ScheduleCallback(groups=0, peak=AutoPeak(cost=140)), ScheduleCallback(groups=1, peak=2.0)
    (optimizer,) = fit(*rules, model=Known((1.0, 0.1)), batches=1000, max_steps=30).optimizers
    assert (set(used(optimizer)), set(used(optimizer, 1))) == ({rules[0].peak_search.peak}, {2.0})


def test_a_found_peak_belongs_to_the_model_that_was_searched():
    trainer, searched = trainer_with(ScheduleCallback(), max_steps=2), Known()
    find_peak(trainer, searched, loader(100), loader(1), cost=30)
    with pytest.warns(UserWarning, match="was for another model"):
        trainer.fit(Known((0.5,)), loader(100))
    assert used(trainer.optimizers[0]) == [0.5] * 2


def test_a_fit_does_not_repeat_the_search_of_find_peak():
    rule, model = ScheduleCallback(peak="auto"), Known()
    trainer = trainer_with(rule, max_steps=2)
    search, trials = find_peak(trainer, model, loader(100), loader(1), cost=30), len(model.runs)
    trainer.fit(model, loader(100))
    assert (rule.peak_search, len(model.runs)) == (search, trials + 1)


class Accurate(Known):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_acc": -self.metric(self), "val_loss": 1.0}, batch_size=1)


@pytest.mark.parametrize(
    ("callbacks", "options"),
    [
        ([EarlyStopping("val_acc", mode="max", strict=False), ModelCheckpoint(monitor="val_loss")], {}),
        ([ModelCheckpoint(monitor="step", mode="max"), ModelCheckpoint(monitor="val_acc", mode="max")], {}),
        ([], {"monitor": "val_acc"}),
    ],
    ids=["EarlyStopping", "ModelCheckpoint", "by name"],
)
def test_the_metric_and_its_mode_are_those_of_the_run(callbacks, options):
    rule = ScheduleCallback(peak=AutoPeak(cost=140, **options))
    fit(rule, *callbacks, model=Accurate(), batches=1000, max_steps=30)
    search = rule.peak_search
    assert (search.monitor, search.mode, BEST / 2 < search.peak < 2 * BEST) == ("val_acc", "max", True)


def test_what_would_waste_the_search_is_told_before_any_trial():
    model = Accurate()
    with pytest.raises(UserWarning, match="by its name higher is better"):  # Warnings are errors here.
        fit(ScheduleCallback(peak=AutoPeak("val_acc", "min", 100)), model=model, batches=1000, max_steps=640)
    assert model.runs == []


def test_a_cost_in_the_budgets_unit(said):
    rule = ScheduleCallback(budget=Budget("60 tokens", count=lambda batch: 2), peak=AutoPeak(cost="280 tokens"))
    fit(rule, model=Known(), batches=1000, max_epochs=-1)
    assert "up to 140 steps" in said[0]
    assert 100 < rule.peak_search.cost <= 140


def test_the_remedy_for_a_module_with_its_own_scheduler_works(recwarn):
    with pytest.raises(ValueError, match="replace_scheduler=True") as error:
        find_peak(trainer_with(max_steps=200), Stock(), loader(100), loader(1))
    rule = eval(str(error.value).partition("such as ")[2].partition(" or ")[0])
    assert find_peak(trainer_with(rule, max_steps=200), Stock(), loader(100), loader(1)).trials
    assert not any("scheduler" in warning for warning in told(recwarn))


@pytest.mark.filterwarnings("ignore:lightning_lr")
@pytest.mark.parametrize(
    ("cli", "flags"),
    [
        (ScheduleCLI, ["--schedule=Linear", "--schedule_options.peak=auto", "--optimizer=SGD", "--optimizer.lr=0.001"]),
        (ScheduleCLI, ["--schedule_options.peak=AutoPeak", "--schedule_options.peak.cost=200%"]),
        (LightningCLI, ["--trainer.callbacks+=ScheduleCallback", "--trainer.callbacks.peak=auto"]),
    ],
)
def test_from_the_command_line_and_from_its_saved_config(cli, flags):
    def found(*arguments):
        trainer = cli(DemoModel, args=["fit", *arguments], save_config_kwargs={"overwrite": True}).trainer
        return next(each for each in trainer.callbacks if isinstance(each, ScheduleCallback)).peak_search

    search = found("--trainer.max_steps=40", "--trainer.logger=false", "--seed_everything=0", *flags)
    assert (search.applied, search.cost > 40) == (True, "200%" in flags[-1])
    assert found("--config=config.yaml") == search


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ScheduleCallback(peak="best"), 'Or give "auto"'),
        (lambda: ScheduleCallback(peak="auto", hyperparameter="momentum"), "searches for a rate"),
        (lambda: AutoPeak(monitor=""), "name a metric"),
        (lambda: AutoPeak(mode="max"), "none was given"),
        (lambda: AutoPeak(cost="lots"), "cost='lots'"),
        (lambda: AutoPeak(cost="1000000%"), "cost="),
    ],
)
def test_bad_options(build, message):
    with pytest.raises(ValueError, match=message):
        build()


class TwoValleys(Known):
    """Each optimizer has a best rate of its own: BEST, and a sixteenth of that."""

    def __init__(self, is_combined):
        super().__init__((BEST, BEST), self.miss)
        self.is_combined = self.automatic_optimization = is_combined

    @staticmethod
    def miss(module):
        pairs = zip(module.parts, (BEST, BEST / 16), strict=True)
        return 1 + sum(math.log(max(used(part)) / best) ** 2 for part, best in pairs)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if not self.is_combined:
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
        return loss

    def configure_optimizers(self):
        self.parts = [SGD([group]) for group in self.groups()]
        return CombinedOptimizer(*self.parts) if self.is_combined else self.parts


@pytest.mark.parametrize("kind", ["one rule", "two rules", "combined"])
def test_each_optimizer_gets_its_own_factor_and_a_resume_keeps_it(kind):
    def run(**options):
        model, numbers = TwoValleys(kind == "combined"), (0, 1) if kind == "two rules" else (None,)
        rules = [ScheduleCallback(peak=AutoPeak(cost=700), optimizer=number) for number in numbers]
        fit(*rules, save_at(10), model=model, batches=30, val=1, max_epochs=1, **options)
        return [set(used(part)) for part in model.parts], rules[0].peak_search

    ((first,), (second,)), search = run()
    assert (first / second, BEST / 2 < first < 2 * BEST) == (pytest.approx(16, rel=0.01), True)
    assert sorted(search.peaks.values()) == close([second, first])
    assert run(ckpt="saved.ckpt")[0] == [{first}, {second}]


@pytest.mark.parametrize(("bounds", "peak"), [({"low": 0.2}, 0.2), ({"low": 1e-4, "high": 1e-3}, 1e-3)])
def test_bounds_hold_and_the_last_line_gives_the_peak(bounds, peak, capsys):
    rule = ScheduleCallback(peak=AutoPeak(cost=140, **bounds))
    assert set(rates(rule, model=Known((10.0,)), batches=1000, max_steps=30)) == {rule.peak_search.peak}
    assert rule.peak_search.peak == pytest.approx(peak, rel=0.05)
    assert all(bounds["low"] <= each.peak <= bounds.get("high", 99) for each in rule.peak_search.trials)
    assert capsys.readouterr().out.strip().endswith(f"pass peak={rule.peak_search.peak}")


def test_one_spike_among_the_validation_batches_does_not_decide():
    class Spiking(Known):
        def validation_step(self, batch, batch_idx):
            spike = 1e3 * (batch_idx == 1 and max(used(self.trainer.optimizers[0])) > BEST / 20)
            self.log("val_loss", self.metric(self) + spike, batch_size=1)

    rule = ScheduleCallback(peak=AutoPeak(cost=4000))
    fit(rule, model=Spiking((BEST / 30,)), batches=1000, val=13, max_steps=900)
    assert BEST / 2 < rule.peak_search.peak < 2 * BEST
