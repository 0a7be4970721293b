import csv
import math
import os
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_lr import (
    Budget,
    Constant,
    Linear,
    Plateau,
    ScheduleCallback,
    ScheduleMixin,
    find_peak,
    preview,
    with_schedule,
)
from tests.harness import SGD, Steps, Stream, Toy, close, every_step, loader, trainer_with, used

pytestmark = pytest.mark.slow

BEST = 0.03


class Shared(list):
    """The copies of a model all write into it."""

    def __deepcopy__(self, memo):
        return self


class KnownSteps(Steps):
    """Its val_loss is least where the first group's highest rate was BEST. `runs` has each trained copy's optimizer."""

    def build(self, peaks=(1.0,), metric=None):
        super().build(peaks, metric or (lambda m: 1 + math.log(max(used(m.trainer.optimizers[0]) or [1]) / BEST) ** 2))
        self.runs, self.validated = Shared(), Shared()

    def training_step(self, batch, batch_idx):
        if self.trainer.optimizers not in self.runs:
            self.runs.append(self.trainer.optimizers)
        return super().training_step(batch, batch_idx)

    def on_validation_batch_end(self, outputs, batch, *_):
        self.validated.append(batch)


class Known(KnownSteps, LightningModule):
    def __init__(self, *args, **kwargs):
        super().__init__()
        self.build(*args, **kwargs)


def searched(*callbacks, model=None, batches=10**4, val=2, search=None, **options):
    model = model or Known()
    trainer = trainer_with(*(callbacks or [ScheduleCallback(Linear())]), **{"max_steps": 640} | options)
    return find_peak(trainer, model, loader(batches), loader(val), **{"cost": "25%"} | (search or {})), trainer, model


def falling(steps, peak=1.0):
    return pytest.approx([peak * (1 - step / steps) for step in range(steps)], abs=0.02 * peak)


@pytest.mark.parametrize("start", [BEST / 100, BEST, BEST * 100])
def test_it_finds_a_known_peak_within_the_cost(start, capsys):
    search, _, model = searched(model=Known((start,)))
    assert BEST / 1.5 < search.peak < 1.5 * BEST
    assert sum(len(used(run[0])) for run in model.runs) + len(model.validated) == search.cost <= 160
    assert (search.trials[0].peak, search.monitor, search.warnings) == (start, "val_loss", [])
    assert capsys.readouterr().out == f"{search}\n"
    assert (search.verdict, search.applied) == ("clear", start != BEST)
    assert search.good_range[0] < BEST < search.good_range[1] < 10 * BEST


@pytest.mark.filterwarnings("ignore:lightning_lr. Near a blow-up")
def test_on_a_real_problem_it_ends_near_the_best_of_full_runs():
    class Regression(LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.weight, self.lr = nn.Parameter(torch.zeros(16)), lr

        def training_step(self, index):
            draw = torch.randn(8, 17, generator=torch.Generator().manual_seed(int(index)))
            return ((draw[:, 1:] * torch.logspace(0, -1.5, 16)) @ (self.weight - 3) + 0.3 * draw[:, 0]).square().mean()

        def validation_step(self, _):
            self.log("val_loss", (torch.logspace(0, -1.5, 16) * (self.weight - 3)).square().sum() + 0.09, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    def final_loss(peak):
        trainer = trainer_with(ScheduleCallback(Linear()), max_epochs=1)
        trainer.fit(Regression(peak), range(1000), range(1))
        return float(trainer.callback_metrics["val_loss"])

    search, *_ = searched(model=Regression(0.003), batches=1000, max_steps=1000, val=1)
    assert final_loss(search.peak) < 1.1 * min(map(final_loss, (0.125, 0.25, 0.5))) < final_loss(0.003)


def test_one_multiplier_serves_all_owned_groups_and_the_next_fit_uses_it(said):
    rules = ScheduleCallback(Linear(), groups=0), ScheduleCallback(Constant(), groups=1)
    search, trainer, model = searched(*rules, model=Known((1.0, 0.1, 0.7)))
    (second,) = model.runs[1]
    assert used(second) == falling(12, 4)
    assert (used(second, 1), used(second, 2)) == (close([0.4] * 12), [0.7] * 12)
    assert preview(trainer, model, loader(10**4)).values()["lr/0"][0] == close(search.peak)
    trainer.fit(model, loader(10**4), loader(2))
    (optimizer,) = trainer.optimizers
    assert used(optimizer) == close([search.peak * (1 - step / 640) for step in range(640)])
    assert (used(optimizer, 1), used(optimizer, 2)) == (close([search.peak / 10] * 640), [0.7] * 640)
    assert rules[0].events[0] == {"kind": "peak_searched", "step": 0, "epoch": 0, "peak": search.peak}


class Mixed(ScheduleMixin, Known):
    schedule = Linear()


class Helped(Known):
    def configure_optimizers(self):
        return with_schedule(self, super().configure_optimizers(), Linear())


class OtherName(KnownSteps, pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.build()


@pytest.mark.parametrize("way", ["callback", "peak=", "mixin", "helper", "factory", "pytorch_lightning"])
def test_each_way_in_is_searched_applied_and_resumed_without_a_warning(way):
    def built(*more):
        model = {"mixin": Mixed, "helper": Helped, "pytorch_lightning": OtherName}.get(way, Known)()
        schedule = partial(LinearLR, start_factor=1, end_factor=0, total_iters=480) if way == "factory" else Linear()
        rules = [] if way in ("mixin", "helper") else [ScheduleCallback(schedule, peak=0.5 if way == "peak=" else None)]
        options = {"cls": pytorch_lightning.Trainer} if way == "pytorch_lightning" else {}
        return trainer_with(*rules, *more, max_steps=480, **options), model

    saver = pytorch_lightning.callbacks.ModelCheckpoint if way == "pytorch_lightning" else ModelCheckpoint
    trainer, model = built(saver("saved", "{step}", every_n_train_steps=470))
    search = find_peak(trainer, model, loader(1000), loader(1))
    assert used(model.runs[0][0]) == falling(13, search.start)
    trainer.fit(model, loader(1000), loader(1))
    expected = [search.peak * (1 - step / 480) for step in range(480)]
    assert used(trainer.optimizers[0]) == close(expected)
    trainer, model = built()
    trainer.fit(model, loader(1000), loader(1), ckpt_path="saved/step=470.ckpt")
    assert used(trainer.optimizers[0]) == close(expected[470:])


def test_a_resume_may_be_given_the_peak_or_another():
    search, trainer, model = searched(ScheduleCallback(), ModelCheckpoint("saved", "{step}", every_n_train_steps=630))
    trainer.fit(model, loader(1000))

    def resumed(start, peak=None):
        trainer = trainer_with(ScheduleCallback(peak=peak), max_steps=631)
        trainer.fit(Known((start,)), loader(1000), ckpt_path="saved/step=630.ckpt")
        return used(trainer.optimizers[0])

    assert resumed(search.peak) == resumed(1.0, search.peak) == close([search.peak])
    with pytest.warns(UserWarning, match="the peak of lr was"):
        assert resumed(0.5) == [0.5]


def test_a_group_that_joins_later_keeps_its_ratio():
    class Growing(Known):
        def on_train_batch_end(self, *_):
            if self.global_step == 5:
                self.trainer.optimizers[0].add_param_group({"params": [nn.Parameter(torch.zeros(1))], "lr": 0.1})

    search, trainer, model = searched(ScheduleCallback(), model=Growing())
    assert used(model.runs[1][0], 1) == close([0.4] * 7)
    trainer.fit(model, loader(1000))
    assert used(trainer.optimizers[0], 1) == close([search.peak / 10] * 635)


def one(batch):
    return 1


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ({"schedule": Linear(length=640)}, {}),
        ({"schedule": Linear(length="10ep")}, {"batches": 128, "accumulate_grad_batches": 2}),
        ({"schedule": Linear(), "budget": Budget("640 samples", count=one)}, {"max_steps": -1, "max_epochs": -1}),
        ({"schedule": Linear(), "total_steps": 640}, {"max_steps": -1, "max_epochs": -1}),
    ],
    ids=["steps", "epochs", "budget", "total_steps"],
)
def test_lengths_in_any_unit_are_squeezed(rule, options):
    search, _, model = searched(ScheduleCallback(**rule), **options)
    assert used(model.runs[-1][0]) == falling(search.trials[-1].steps, search.trials[-1].peak)
    assert (search.run_steps, search.cost <= 160) == (640, True)


def test_a_schedule_by_epochs_and_a_warmup_in_steps_under_a_budget():
    *_, model = searched(ScheduleCallback(Linear(), interval="epoch"), batches=320)
    assert used(model.runs[0][0]) == [1] * 6 + [0.5] * 6
    rule = ScheduleCallback(Linear(warmup=106), budget=Budget("640 samples", count=one))
    *_, model = searched(rule, max_steps=-1, max_epochs=-1, search={"cost": 147})
    assert used(model.runs[1][0]) == pytest.approx([0, 0.5, *(1 - step / 10 for step in range(10))], abs=0.01)


@pytest.mark.filterwarnings("ignore:lightning_lr")
def test_a_time_budget_is_measured():
    search, *_ = searched(ScheduleCallback(Linear(), budget="2s"), max_steps=-1, max_epochs=-1)
    assert search.trials
    assert search.cost <= search.run_steps / 4


def test_trials_have_the_trainers_clipping_accumulation_and_precision():
    class Observed(Known):
        def on_train_epoch_end(self):
            self.validated.append(
                (self.weights[0][0].item(), self.weights[0].dtype, self.trainer.fit_loop.total_batch_idx)
            )

    options = {"gradient_clip_val": 0.25, "gradient_clip_algorithm": "value", "accumulate_grad_batches": 3}
    search, _, model = searched(ScheduleCallback(), model=Observed(), precision="bf16-true", **options)
    assert model.validated[2] == (-0.25 * 13, torch.bfloat16, 3 * 13 - 1)
    assert search.trials[0].steps == 13


@pytest.mark.parametrize("limit", [{"max_steps": 1280}, {"max_steps": -1, "max_epochs": 1}])
def test_several_optimizers(limit):
    class Two(Known):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [SGD([group]) for group in self.groups()]

    model = Two((1.0, 0.5))
    model.automatic_optimization = False
    search, *_ = searched(model=model, batches=640, **limit)
    batches = search.trials[1].steps // (2 if limit["max_steps"] > 0 else 1)
    assert [used(each) for each in model.runs[1]] == [falling(batches, 4), falling(batches, 2)]
    assert BEST / 2 < search.peak < 2 * BEST
    assert search.cost <= search.run_steps / 4


def test_a_rule_without_a_decay_of_its_own_gets_one_and_lends_its_metric():
    class Scoring(Known):
        def validation_step(self, batch, batch_idx):
            self.log("score", -self.metric(self), batch_size=1)

    search, _, model = searched(
        ScheduleCallback(plateau=Plateau("score", mode="max")), model=Scoring(), search={"cost": 176}
    )
    assert used(model.runs[0][0]) == close([1] * 10 + [5 / 6, 5 / 12])
    assert (search.monitor, search.mode, BEST / 2 < search.peak < 2 * BEST) == ("score", "max", True)
    assert "scored by score (higher is better)" in " ".join(str(search).split())


class Bowl(Known):
    """Gradient descent on it is best at a rate of 0.5, and blows up beyond 1."""

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        return (self.weights[0] - 1).square().sum() + 1


@pytest.mark.filterwarnings("ignore:lightning_lr. Flat")
def test_without_validation_the_training_loss_scores_and_a_blown_up_trial_ends_at_once():
    search, *_ = searched(ScheduleCallback(), model=Bowl((50.0,)), val=None)
    assert search.monitor == "the training loss"
    assert (search.trials[0].score, search.trials[0].steps <= 5) == (None, True)
    assert 0.05 < search.peak < 0.5
    assert "blew up" in str(search)


def test_a_large_validation_set_is_sampled_across_its_length():
    search, _, model = searched(val=1000)
    assert search.cost <= 160
    assert model.validated == model.validated[:2] * len(model.runs)
    assert max(model.validated) > 100


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"model": lambda: Known((1e-12,))}, "No bracket: the best trial had the highest"),
        ({"model": lambda: Known(metric=1.0)}, "Flat result"),
        ({"max_steps": 160}, "Run too short: the cost allows trials of only 4 steps"),
        ({"max_steps": 4}, "the cost allows no trial"),
        ({"max_steps": 1280, "batches": 20}, "passes over its data 64 times"),
        ({"model": lambda: Known(metric=math.nan)}, "every trial blew up"),
    ],
)
def test_it_says_when_not_to_trust_it(options, warning, capsys):
    with pytest.warns(UserWarning, match="lightning_lr") as caught:
        search, *_ = searched(**options | {"model": options.get("model", Known)()})
    assert sum(warning in str(each.message) for each in caught) == 1
    assert warning not in " ".join(capsys.readouterr().out.split())
    assert search.verdict != "clear"
    assert search.good_range[0] <= search.peak <= search.good_range[1]
    assert warning in " ".join(str(search).split())
    assert search.cost <= search.run_steps / 4


def test_a_run_that_overfits_gets_a_peak_that_goes_about_as_far_as_the_best_trial():
    """The training loss falls with the distance gone, and the validation loss is least at a distance of 5."""
    model = Known(metric=lambda module: 1 + math.log(-module.weights[0][0].item() / 5) ** 2)
    with pytest.warns(UserWarning, match="Overfitting"):
        search, trainer, _ = searched(model=model, max_steps=1280, batches=20)
    trainer.fit(model, loader(20))
    assert 5 / 3 < -model.weights[0][0].item() < 5 * 3
    assert search.cost <= 320


class Noisy(LightningModule):
    """It draws on every source of chance, and counts in a plain attribute."""

    def __init__(self, fault=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        self.fault, self.count, self.seen = fault, 0, Shared()

    def training_step(self, batch):
        self.count += 1
        if self.fault and len(self.seen) == 30:
            self.seen.append(None)
            raise self.fault
        inputs = (batch["a"] if isinstance(batch, dict) else batch)[0] + random.random() + np.random.rand()
        self.seen.append((self.count, inputs.sum().item()))
        self.logger.log_metrics({"count": self.count}, self.global_step)
        return (self.layers(inputs).float() - inputs[:, :1]).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", (self.layers(batch[0]).float() - batch[0][:, :1]).square().mean())

    def configure_callbacks(self):
        return [EarlyStopping("val_loss", patience=100), ModelCheckpoint("checkpoints")]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Drawing(IterableDataset):
    def __init__(self):
        self.generator, self.position = np.random.default_rng(0), 0

    def __iter__(self):
        for _ in range(30):
            self.position += 1
            yield [torch.tensor(self.generator.random((4, 3)) + self.position / 100, dtype=torch.float32)]


def rows():
    return TensorDataset(torch.arange(360.0).view(120, 3).sin())


class Data(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.generator, self.set_ups = torch.Generator().manual_seed(0), Shared()

    def setup(self, stage):
        self.rows = TensorDataset(torch.randn(120, 3, generator=self.generator))

    def train_dataloader(self):
        return DataLoader(self.rows, 4, shuffle=True, generator=self.generator)

    def val_dataloader(self):
        return DataLoader(self.rows, 8)


DATA = {
    "shuffled": lambda: DataLoader(rows(), 4, shuffle=True),
    "generator": lambda: DataLoader(rows(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(rows(), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(rows(), 4, shuffle=True),
    "stream": lambda: DataLoader(Drawing(), None),
    "combined": lambda: CombinedLoader({"a": DATA["generator"](), "b": DATA["shuffled"]()}),
    "datamodule": Data,
}


@pytest.mark.filterwarnings("ignore:lightning_lr")
@pytest.mark.parametrize(
    ("data", "fault"), [*((name, None) for name in DATA), ("generator", KeyboardInterrupt), ("stream", OSError)]
)
def test_it_leaves_nothing_behind(data, fault, monkeypatch):
    def run(folder, searches):
        Path(folder).mkdir()
        monkeypatch.chdir(folder)
        seed_everything(0)
        model, rule, handler = Noisy(fault), ScheduleCallback(Linear(warmup=3)), signal.getsignal(signal.SIGINT)
        loaders = [DATA[data](), *[DataLoader(rows(), 8)] * (data != "datamodule")]
        plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]
        trainer = trainer_with(rule, max_steps=60, logger=CSVLogger("."), enable_checkpointing=True, plugins=plugins)
        if searches and fault:
            with pytest.raises(fault):
                find_peak(trainer, model, *loaders, cost=200)
        elif searches:
            search = find_peak(trainer, model, *loaders, cost=100, apply=False)
            steps = search.trials[0].steps
            assert model.seen[:steps] == model.seen[steps : 2 * steps]
        assert (os.listdir(), signal.getsignal(signal.SIGINT)) == ([], handler)
        model.fault, model.seen = None, []
        trainer.fit(model, *loaders)
        files = {str(path): path.read_text() if path.suffix == ".csv" else None for path in Path().rglob("*")}
        monkeypatch.chdir("..")
        weights = [each.tolist() for each in model.state_dict().values()]
        return weights, model.seen, rule.state_dict(), files, torch.rand(1).item(), random.random()

    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert run("searched", True) == run("plain", False)


@pytest.mark.filterwarnings("ignore:lightning_lr")
def test_a_datamodule_is_set_up_and_torn_down_once():
    calls = []

    class Counting(Data):
        def setup(self, stage):
            calls.append("setup")
            super().setup(stage)

        def teardown(self, stage):
            calls.append("teardown")

    find_peak(trainer_with(ScheduleCallback(), max_steps=200, logger=CSVLogger(".")), Noisy(), datamodule=Counting())
    assert calls == ["setup", "teardown"]


def test_the_result_saves_and_draws_itself():
    search, *_ = searched()
    for kind in ("png", "svg", "csv"):
        search.save(f"search.{kind}")
    assert Path("search.png").read_bytes()[:4] == search._repr_png_()[:4] == b"\x89PNG"
    picture = Path("search.svg").read_text()
    assert all(words in picture for words in ("val_loss after 12 steps", "(clear, applied)", "good range", ">0.1<"))
    assert "mathdefault" not in picture
    with open("search.csv") as file:
        assert [float(row["peak"]) for row in csv.DictReader(file)] == [trial.peak for trial in search.trials]


def test_there_is_a_progress_bar_where_the_trainer_has_one(capsys):
    searched(enable_progress_bar=True)
    assert "Peak search" in capsys.readouterr().err


def test_a_run_of_unknown_length_takes_a_cost_in_steps():
    options = {"max_steps": -1, "batches": DataLoader(Stream())}
    with pytest.raises(ValueError, match="Give it in steps"):
        searched(ScheduleCallback(), **options)
    assert BEST / 2 < searched(ScheduleCallback(), search={"cost": "160 steps"}, **options)[0].peak < 2 * BEST


def drawing():
    model = Known()
    model.source = (each for each in range(10))
    return model


def borrowing():
    """A method of its class reaches the original, which no copy can change."""

    class Borrowing(Known):
        def configure_optimizers(self):
            return SGD(model.groups())

    model = Borrowing()
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"strategy": "ddp_spawn", "devices": 2}, 'does not work under this DDPStrategy.*peak="auto"'),
        (lambda: {"batches": (each for each in range(1000))}, "can be read only once"),
        (lambda: {"model": drawing()}, "holds a generator"),
        (lambda: {"model": borrowing()}, "gave the original's parameters"),
        (lambda: {"model": Known((0.0,))}, "rate is 0"),
        (lambda: {"search": {"cost": "2h"}}, "cost='7200s' is not valid"),
        (lambda: {"search": {"cost": 0}}, "cost=0 is empty"),
        (lambda: {"search": {"mode": "max"}}, "none was given"),
        (lambda: {"search": {"mode": "up"}}, "mode='up' is not valid"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(options, message):
    options = {"model": Known()} | options()
    with pytest.raises(ValueError, match=message):
        searched(**options)
    assert options["model"].runs == []


def test_other_errors():
    with pytest.raises(ValueError, match="there is none. Add one"):
        searched(every_step())
    with pytest.raises(ValueError, match="keep one of them"):
        searched(ScheduleCallback(), LearningRateFinder())
    with pytest.raises(ValueError, match="'val_los' was not logged. Did you mean 'val_loss'"):
        searched(search={"monitor": "val_los"})
    trainer = trainer_with(ScheduleCallback(), max_steps=1)
    trainer.fit(Toy(), loader(1))
    with pytest.raises(ValueError, match="has begun one"):
        find_peak(trainer, Toy(), loader(1))
    with pytest.raises(TypeError, match="the Trainer, then the model"):
        find_peak(Toy(), trainer)


@pytest.mark.filterwarnings("ignore:lightning_lr")
@pytest.mark.parametrize("count", [2, 3])
def test_the_search_plans_the_steps_that_several_manual_optimizers_then_make(count):
    class Several(Toy):
        def training_step(self, batch, batch_idx):
            self.manual_backward(loss := super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            return loss

        def configure_optimizers(self):
            return [SGD([weight], lr=0.1) for weight in self.weights[:count]]

    model = Several()
    model.automatic_optimization = False
    rule = ScheduleCallback(Linear(), budget="320 samples")
    trainer, data = trainer_with(rule, max_steps=1000), DataLoader(range(10**4), batch_size=8)
    search = find_peak(trainer, model, data, cost=40)
    trainer.fit(model, data)
    assert search.run_steps == trainer.global_step == 40 * count
