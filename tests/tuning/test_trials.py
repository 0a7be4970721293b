"""What a trial shares with the run, and how a search ends."""

import itertools
import math
import os
import random
import signal
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.callbacks import BackboneFinetuning, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.utils.data import DataLoader

from lightning_lr import AutoPeak, Linear, ScheduleCallback, find_peak, in_trial
from lightning_lr.trainer.rehearsal import stand_ins, writers
from lightning_lr.trainer.rehearsal.own_strategy import Strategies
from tests.harness import SGD, Stream, close, fit, loader, on, trainer_with, used
from tests.tuning.test_auto import QUICK, Regression, rows, trained
from tests.tuning.test_peak import BEST, Known, Shared

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:lightning_lr")]


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def shrink(batch):
    batch[0] /= 255


class Shrinking(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        shrink(batch)


class Plainly(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0].div_(255)


class Secretly(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        shrink(batch)


def declared():
    callback = Secretly()
    callback.in_trials = True
    return callback


def as_a_lambda():
    return LambdaCallback(on_train_batch_start=lambda trainer, module, batch, _: shrink(batch))


@pytest.mark.parametrize(("make", "searches"), [(Plainly, 1), (declared, 1), (Secretly, 2), (as_a_lambda, 2)])
def test_a_callback_that_changes_the_batch_is_searched_with_and_a_watcher_is_not(make, searches, said):
    calls = []
    watcher = on("on_train_batch_start", lambda trainer: calls.append(in_trial(trainer)))
    search, weights, trainer = trained(QUICK, more=[watcher, make()])
    assert sum("Searching for" in line for line in said) == searches
    assert (search, weights) == trained(QUICK, Shrinking)[:2]
    assert calls == [False] * 40
    assert [event["peak"] for event in trainer.callbacks[0].events] == [search.peak]


def test_a_first_step_that_differs_keeps_the_users_rate():
    class Different(Regression):
        def training_step(self, batch):
            return super().training_step(batch) * (1 if in_trial(self.trainer) else 3)

    with pytest.warns(UserWarning, match="the peak stays at 0.003: its loss is"):
        search, weights, trainer = trained(QUICK, Different)
    assert (search.applied, trainer.callbacks[0].events, weights) == (False, [], trained(None, Different)[1])


def test_the_fit_after_find_peak_is_checked_too():
    trainer, model = trainer_with(ScheduleCallback(), Secretly(), max_steps=4), Regression()
    assert find_peak(trainer, model, DataLoader(rows(), 8), cost=60).applied
    with pytest.warns(UserWarning, match="Give Secretly `in_trials = True`"):
        trainer.fit(model, DataLoader(rows(), 8))
    assert trainer.optimizers[0].param_groups[1]["lr"] == 0.003


def test_random_numbers_that_no_trial_can_repeat_are_no_reason_to_give_up():
    class Unseeded(list):
        def __getitem__(self, index):
            inputs = torch.tensor(np.random.default_rng().normal(size=3), dtype=torch.float32)
            return inputs, inputs.sum(0, keepdim=True)

    drawing = on("on_train_start", lambda _: torch.rand(1))
    rule = ScheduleCallback(Linear(), peak=AutoPeak(cost=120))
    fit(rule, drawing, model=Regression(), batches=DataLoader(Unseeded(range(6400)), 64), val=None, max_steps=20)
    assert rule.peak_search.applied


class Watching(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        norms = {}
        for name, weight in module.named_parameters():
            norms[name] = weight.norm()
            self.total += weight.norm()
        picture = batch[0].clone()
        picture.mul_(2)
        trainer.should_stop = self.report(module)

    def report(self, module):
        module.eval()

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["mine"] = 1


class Freezing(Callback):
    def on_train_epoch_start(self, trainer, module):
        self.freeze_all(module.backbone)

    def freeze_all(self, part):
        for weight in part.parameters():
            weight.requires_grad = False


class Clipping(Callback):
    def on_after_backward(self, trainer, module):
        nn.utils.clip_grad_norm_(module.parameters(), 1)


class Annealing(Callback):
    def on_train_epoch_end(self, trainer, module):
        module.beta += 0.1


def test_the_source_shows_a_write_that_comes_only_later():
    assert list(map(writers.writes, (Watching, Freezing, Clipping, Annealing))) == [False, True, True, True]


class Thawing(Known):
    def __init__(self):
        super().__init__()
        self.backbone, self.read = nn.Linear(1, 1), Shared()

    def training_step(self, batch, batch_idx):
        self.read.append(int(batch))
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return SGD(self.groups())


@pytest.mark.parametrize(("epochs", "batches"), [(6, 60), (360, 1)])
def test_a_trial_meets_the_thaw_at_the_same_share_and_reads_on(epochs, batches):
    model = Thawing()
    trainer = trainer_with(ScheduleCallback(), BackboneFinetuning(epochs // 3), max_epochs=epochs)
    search = find_peak(trainer, model, loader(batches), loader(1), cost=104)
    assert {trial.steps for trial in search.trials} == {12}
    assert {len(used(run[0], 1)) for run in model.runs} == {8}
    assert model.read[:12] == [step % batches for step in range(12)]


def test_trials_ignore_steering():
    class Steered(Known):
        def on_train_start(self):
            Path("scale").write_text("0.1")
            rule.set_scale(0.1) if in_trial(self.trainer) else None

    rule, model = ScheduleCallback(peak=AutoPeak(cost=900), scale_file="scale"), Steered()
    fit(rule, model=model, batches=100, max_steps=24)
    assert [set(used(run[0])) for run in model.runs[:2]] == [{trial.peak} for trial in rule.peak_search.trials[:2]]
    assert BEST / 2 < rule.peak_search.peak < 2 * BEST


def test_a_module_that_gathers_its_outputs_gets_them_in_order():
    class Gathering(Known):
        def on_validation_epoch_end(self):
            pass

    model = Gathering()
    find_peak(trainer_with(ScheduleCallback(), max_steps=640), model, loader(640), loader(1000), cost=160)
    assert model.validated == [0, 1] * len(model.runs)


def test_an_endless_validation_stream_with_a_batch_size():
    trainer = trainer_with(ScheduleCallback(), max_steps=640)
    assert find_peak(trainer, Known(), loader(640), DataLoader(Stream(), 4), cost=160).applied


@pytest.mark.parametrize("kind", ["mapped", "a view of it", "an array for the loader"])
def test_data_that_the_module_holds_is_not_copied(kind):
    class Holding(Known):
        def train_dataloader(self):
            return DataLoader(self.samples if kind == "an array for the loader" else range(100))

    model = Holding()
    mapped = np.memmap("samples", "float32", "w+", shape=(2**12, 2**10))
    model.samples = {"mapped": mapped, "a view of it": np.asarray(mapped)[1:]}.get(kind, np.array(mapped))
    rule = ScheduleCallback(peak=AutoPeak(cost=8))
    tracemalloc.start()
    fit(rule, model=model, batches=None, max_steps=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(rule.peak_search.trials) > 1, peak < mapped.nbytes / 2) == (True, True)


def test_a_trial_has_its_own_hook_state_and_checkpoint_io(monkeypatch):
    from lightning.pytorch.strategies import DDPStrategy
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))  # As on a Mac.
    state, io = PowerSGDState(group := iter(each for each in ())), TorchCheckpointIO()
    real = trainer_with(strategy=DDPStrategy(ddp_comm_state=state, checkpoint_io=io), devices=2)
    own = stand_ins.for_trial(real, [], Strategies(real).new(), "folder").strategy
    own._ddp_comm_state.error_dict[0] = math.nan
    assert (state.error_dict, own._ddp_comm_state.process_group, own.checkpoint_io is io) == ({}, group, False)


def known(*callbacks, model=None, cost=140, **options):
    rule = ScheduleCallback(peak=AutoPeak(cost=cost))
    trainer = fit(rule, *callbacks, model=model or Known(), **{"batches": 1000, "max_steps": 30} | options)
    return rule.peak_search, used(trainer.optimizers[0])


def test_a_checkpoint_from_within_the_search_does_not_switch_it_off():
    class Requeued(Known):
        def on_validation_end(self):
            real.save_checkpoint("step0.ckpt")
            raise KeyboardInterrupt

    real = trainer_with(ScheduleCallback(peak="auto"), max_steps=30)
    with pytest.raises((SystemExit, NameError)):  # The second is Lightning 2.4's.
        real.fit(Requeued(), loader(1000), loader(2))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert known(ckpt="step0.ckpt") == known()


def test_the_saved_peak_wins_over_a_new_search():
    search, _ = known(ModelCheckpoint(".", "saved", every_n_train_steps=20))
    trainer, model = trainer_with(ScheduleCallback(), max_steps=30), Known()
    assert find_peak(trainer, model, loader(1000), loader(1), cost=12).peak != search.peak
    trainer.fit(model, loader(1000), ckpt_path="saved.ckpt")
    assert used(trainer.optimizers[0]) == close([search.peak] * 10)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_start"])
@pytest.mark.parametrize("way", ["auto", "find_peak"])
def test_sigterm_ends_the_search_within_one_step(way, hook):
    steps = []

    def terminate(self, *_):
        if len(self.runs) == 2 and not steps:
            steps.append(sum(len(used(run[0])) for run in self.runs))
            os.kill(os.getpid(), signal.SIGTERM)

    model = type("Terminated", (Known,), {hook: terminate})()
    trainer = trainer_with(ScheduleCallback(peak=AutoPeak(cost=140)), max_steps=30)
    with pytest.raises(SIGTERMException):
        (trainer.fit if way == "auto" else lambda *all: find_peak(trainer, *all, cost=140))(
            model, loader(99), loader(2)
        )
    assert sum(len(used(run[0])) for run in model.runs) <= steps[0] + 1


def test_max_time_holds_for_the_search_and_the_run_together():
    class Slow(Known):
        def on_train_batch_end(self, *_):
            time.sleep(0.01)

    began = time.monotonic()
    search, rates = known(model=Slow(), cost="auto", max_steps=10**5, max_time={"seconds": 3})
    assert (time.monotonic() - began < 3.9, bool(search.trials), len(rates) > 20) == (True, True, True)


def test_a_trial_that_the_end_of_a_stream_stops_is_scored():
    search, rates = known(batches=DataLoader(Stream(5)), max_epochs=2, max_steps=1000)
    assert ({trial.steps for trial in search.trials}, BEST / 4 < rates[0] < 2 * BEST) == ({10}, True)


def test_an_error_that_comes_from_nan_is_a_blow_up():
    class Strict(Regression):
        def training_step(self, batch):
            return -torch.distributions.Normal(self(batch[0]) * 10**self.last.bias, 1).log_prob(batch[1]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1000)

    search, weights, _ = trained(AutoPeak(cost=200), Strict)
    assert (search.trials[0].score, search.peak < 1, math.isfinite(weights[1][0])) == (None, True, True)


def test_an_error_of_the_trials_alone_keeps_the_users_rate():
    class Asking(Known):
        def on_train_batch_end(self, *_):
            assert self.trainer.watcher

    with pytest.warns(UserWarning, match="a trial failed with AttributeError"):
        assert known(on("setup", lambda t: setattr(t, "watcher", 1)), model=Asking())[1] == [1] * 30


def test_the_fit_ends_if_every_trial_blew_up():
    class Doomed(Regression):
        def training_step(self, batch):
            return super().training_step(batch) * math.nan

    with pytest.raises(RuntimeError, match="Every trial blew up"):
        trained(QUICK, Doomed)


def test_the_fit_ends_if_a_trial_changed_the_weights():
    class Reaching(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            model.weight.data += 1
            return self.weight.sum()

        def configure_optimizers(self):
            return SGD(self.parameters(), lr=1.0)

    seed_everything(0)
    with pytest.raises(RuntimeError, match="weights cannot be trusted"):
        known(model=(model := Reaching()), val=None)


NOISE = np.random.default_rng(0)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return int(NOISE.integers(1000))


class Cycling(torch.utils.data.IterableDataset):
    def __init__(self):
        self.samples = itertools.cycle(range(17))

    def __iter__(self):
        return (each for each in self.samples)


def collating():
    draw = random.Random(0)
    return DataLoader(range(100), collate_fn=lambda _: draw.randrange(1000))


@pytest.mark.parametrize("data", [lambda: DataLoader(Noisy()), lambda: DataLoader(Cycling()), collating])
def test_what_the_data_draws_from_is_put_back(data):
    class Reading(Known):
        def on_train_batch_start(self, batch, batch_idx):
            read.append(int(batch)) if not in_trial(self.trainer) else None

    read, start = [], NOISE.bit_generator.state
    for peak in (AutoPeak(cost=120), None):
        NOISE.bit_generator.state = start
        fit(ScheduleCallback(peak=peak), model=Reading(), batches=data(), max_steps=40)
    assert read[:40] == read[40:]


@pytest.mark.parametrize("hold", [iter, itertools.cycle])
def test_a_loaders_iterator_in_the_module_is_refused(hold):
    model = Known()
    model.extra = hold(loader(9))
    with pytest.raises(ValueError, match="can be read only once"):
        fit(ScheduleCallback(peak="auto"), model=model, max_steps=40)
    assert next(model.extra) == 0


def test_a_configure_optimizers_that_works_only_once_is_refused_with_the_cause():
    class Once(Known):
        def configure_optimizers(self):
            self.settings.pop("name")
            return super().configure_optimizers()

    model = Once()
    model.settings = {"name": "SGD"}
    with pytest.raises(ValueError, match="calls configure_optimizers again.*KeyError"):
        fit(ScheduleCallback(peak="auto"), model=model, max_steps=40)


def test_writers_are_known_by_their_source_and_the_others_are_named(said):
    class Clipping(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.apply(lambda each: None)

    def thaw(trainer, module):
        module.weights.requires_grad_(True)

    watcher = on("on_train_batch_end", lambda trainer: None)
    callbacks = Clipping(), LambdaCallback(on_train_epoch_end=thaw), watcher
    fit(ScheduleCallback(peak=AutoPeak(cost=120)), *callbacks, model=Known(), batches=20, max_epochs=2)
    assert sum("The trials leave out Hook." in line for line in said) == 1


def test_find_peak_keeps_to_the_rules_options():
    trainer = trainer_with(ScheduleCallback(peak=AutoPeak(cost=100, high=BEST / 8)), max_steps=640)
    search = find_peak(trainer, Known((1e-4,)), loader(640), loader(1), cost=120)
    assert (max(each.peak for each in search.trials), search.cost <= 120) == (BEST / 8, True)
