"""What a step costs on a device: waits, collective calls, memory and traffic."""

import gc
import itertools

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_lr import Cooldown, DivergenceRecovery, Linear, Plateau, ScheduleCallback, in_trial
from tests.harness import fit, on
from tests.second_device import device, ranks, trainers
from tests.trainer.recovery.runs import NAN, guarded

WIDTH = 256
WEIGHTS = 4 * 4 * WIDTH * WIDTH  # Bytes.


class Wide(LightningModule):
    """Its weights are far larger than its activations. `factors` are on the loss, by step."""

    def __init__(self, factors=None, optimizer=torch.optim.SGD, manual=False, **settings):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))
        for layer in self.layers:
            nn.init.eye_(layer.weight)
        self.factors, self.optimizer, self.settings = factors or {}, optimizer, {"lr": 1e-5} | settings
        self.automatic_optimization = not manual
        self.replays = itertools.count().__next__  # A replay puts plain attributes back.

    def training_step(self, batch):
        if in_trial(self.trainer):
            self.replays()
        loss = self.layers(torch.ones(2, WIDTH, device=self.device)).float().square().mean()
        loss = loss * self.factors.get(self.global_step, 1)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), **self.settings)


def in_steps(first, last, seen, what, callbacks, model, **options):
    """What the watch has added to one of its lists from the start of one step to that of another."""
    marks = {}
    mark = on(
        "on_train_batch_start", lambda t: t.global_rank or marks.update({t.global_step: len(getattr(seen, what))})
    )
    fit(mark, *callbacks, model=model, batches=200, val=None, max_steps=last + 1, **options)
    return marks and getattr(seen, what)[marks[first] : marks[last]]


def waits(*callbacks, model=None, **options):
    with device.watch() as seen:
        return in_steps(4, 14, seen, "waits", callbacks, model or Wide(), **trainers.options(), **options)


@pytest.mark.filterwarnings("ignore:lightning_lr")
@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_schedule_adds_no_wait_to_a_step(is_tensor):
    rule = ScheduleCallback(Linear(warmup=2), plateau=Plateau("lr", mode="min"), cooldown=Cooldown(2), scale_file="x")
    settings = {"lr": torch.tensor(1e-5, device=device.NAME), "fused": True} if is_tensor else {}
    found = waits(rule, model=Wide(**settings), logger=CSVLogger("logs"), log_every_n_steps=1)
    assert [place for place in found if place.startswith("lightning_lr")] == []
    assert len(found) == len(waits(model=Wide(**settings), logger=CSVLogger("logs"), log_every_n_steps=1))


@pytest.mark.parametrize("manual", [False, True])
def test_a_healthy_step_of_recovery_adds_one_wait(manual):
    recovery = DivergenceRecovery(snapshot_every=16, rewind_on_loss=True)
    model = Wide(manual=manual)
    model.register_buffer("mask", torch.zeros(100, 100))
    model.register_buffer("count", torch.zeros(()))
    assert len(waits(ScheduleCallback(), recovery, model=model)) == len(waits(model=Wide(manual=manual))) + 10


@pytest.mark.parametrize(("with_recovery", "added"), [(False, []), (True, ["allreduce"] * 10)])
def test_only_recovery_adds_a_collective_call_and_only_one(with_recovery, added):
    def calls(callbacks):
        with device.watch() as seen:

            def run(rank):
                return in_steps(4, 14, seen, "collectives", callbacks(), Wide(), **trainers.options(ddp={}))

            return ranks.on_ranks(2, run)[0]

    found = calls(lambda: [ScheduleCallback(Linear()), *[DivergenceRecovery(snapshot_every=16)] * with_recovery])
    assert sorted(found) == sorted([*calls(list), *added])


def peak_bytes(run):
    gc.collect()
    before = device.live_bytes()
    with device.watch() as seen:
        run()
    return seen.peak_bytes - before


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("factors", [{12: NAN}, dict.fromkeys(range(20, 40), 3)], ids=["a skip", "a rise"])
def test_a_replay_fits_where_a_step_fits(factors, manual):
    model, recovery = Wide(factors, manual=manual), DivergenceRecovery(rewind_on_loss=True)
    with_replays = peak_bytes(lambda: guarded(model, steps=40, recovery=recovery, **trainers.options()))
    bare = peak_bytes(lambda: fit(model=Wide(manual=manual), val=None, max_steps=3, **trainers.options()))
    assert model.replays() > 0
    assert with_replays < bare + WEIGHTS / 20


@pytest.mark.parametrize("manual", [False, True])
def test_an_overflow_sends_no_weights_to_the_host(manual):
    model, sent = Wide(dict.fromkeys(range(6), 1000), torch.optim.Adam, manual), {}
    with device.watch() as seen:
        note = on("on_train_batch_start", lambda trainer: sent.update({trainer.global_step: seen.bytes_to_host}))
        recovery = DivergenceRecovery(snapshot_every=16)
        trainer = guarded(model, note, steps=8, recovery=recovery, **trainers.options(precision="16-mixed"))
    assert (trainer.precision_plugin.scaler.get_scale() < 2**14, trainer.faults) == (True, [])
    assert sent[7] - sent[1] < WEIGHTS / 100


@pytest.mark.parametrize(("changes", "copies"), [(False, 0.1), (True, 1.1)])
@pytest.mark.parametrize(("count", "size"), [(2, 2**20), (512, 2**12 + 1)])
def test_recovery_holds_one_copy_of_the_buffers_that_change(changes, copies, count, size):
    def run(*callbacks):
        model = Wide()
        for index in range(count):
            model.register_buffer(f"bank{index}", torch.zeros(size))
        change = on("on_before_backward", lambda _: changes and [each.add_(1) for each in model.buffers()])
        fit(*callbacks, change, model=model, val=None, max_steps=3, **trainers.options())

    added = peak_bytes(lambda: run(ScheduleCallback(), DivergenceRecovery())) - peak_bytes(run)
    assert added < copies * 4 * count * size
