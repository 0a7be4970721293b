"""A replay leaves no trace."""

import csv
import itertools
import random
from collections import deque
from collections.abc import MutableMapping

import numpy
import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_lr import DivergenceRecovery, ScheduleCallback, in_trial
from tests.harness import fit
from tests.trainer.recovery.runs import NAN, Harmed, Network, every_16, everything, guarded, scaler

CALLS = []


class Meter:
    def __init__(self):
        self.total, self.values = 0.0, numpy.zeros(2)


class Busy(LightningModule):
    """It changes all that a `training_step` can. Its loss is three times as high from step 30."""

    def __init__(self, manual=False):
        super().__init__()
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
        self.teacher = nn.Linear(3, 4).requires_grad_(False)
        self.metric, self.meter, self.memory = torchmetrics.MeanMetric(), Meter(), deque(maxlen=5)
        self.calls, self.history, self.total = 0, {"losses": []}, torch.zeros(())
        self.generators = torch.Generator().manual_seed(0), random.Random(0), numpy.random.default_rng(0)
        self.automatic_optimization = not manual

    def training_step(self, batch, batch_idx):
        CALLS.append(in_trial(self.trainer))
        own = torch.rand((), generator=self.generators[0]) + self.generators[1].random() + self.generators[2].random()
        inputs = batch.pop("inputs").mul_(2) + (torch.randn(3) + random.random() + numpy.random.rand() + own) / 100
        self.teacher.weight.data.lerp_(self.layers[0].weight.data, 0.1)
        loss = (self.layers(inputs).float() - self.teacher(inputs) / 10).square().mean() + 2 * (self.global_step >= 30)
        self.calls += 1
        self.total += loss.item()
        self.meter.total += loss.item()
        self.meter.values += loss.item()
        self.history["losses"].append(loss.item())
        self.memory.append(batch_idx)
        self.metric.update(loss)
        self.log_dict({"loss": loss, "mean": self.metric}, on_epoch=True, batch_size=8)
        self.logger.log_metrics({"direct": loss.item()}, self.global_step)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def on_after_backward(self):
        CALLS.append("hook")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.layers.parameters(), lr=0.01)


@pytest.mark.parametrize("kind", ["plain", "manual", "accumulated", "scaler"])
def test_a_run_with_replays_is_the_same_in_every_respect(kind):
    def run(*callbacks):
        CALLS.clear()
        model, logger = Busy(kind == "manual"), CSVLogger("logs")
        options = {"accumulated": {"accumulate_grad_batches": 2}, "scaler": scaler()}.get(kind, {})
        batches = [{"inputs": torch.randn(8, 3)} for _ in range(120)]
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        trainer = fit(
            ScheduleCallback(),
            *callbacks,
            model=model,
            batches=loader,
            val=None,
            max_epochs=1,
            logger=logger,
            log_every_n_steps=1,
            **options,
        )
        with open(f"{logger.log_dir}/metrics.csv") as file:
            rows = [
                [row[key] for key in ("step", "loss_step", "loss_epoch", "mean_epoch", "direct")]
                for row in csv.DictReader(file)
            ]
        kept = (
            model.calls,
            model.history,
            model.total.item(),
            model.meter.total,
            model.meter.values.tolist(),
            model.memory,
        )
        return (
            everything(trainer),
            kept,
            rows,
            CALLS.count("hook"),
            torch.rand(()),
            random.random(),
            numpy.random.rand(),
        )

    bare = run()
    assert run(DivergenceRecovery(rewind_on_loss=True)) == bare
    assert CALLS.count(False) == 120
    assert CALLS.count(True) >= 8


def test_other_callbacks_see_nothing_of_a_replay():
    calls, hooks = [], [name for name in dir(Callback) if name.startswith(("on_before", "on_after", "on_train_batch"))]
    watcher = type("Watcher", (Callback,), {name: lambda *_, name=name: calls.append(name) for name in hooks})()
    assert guarded(Harmed({20: 50}, gradient={3: NAN}), watcher, steps=30).rewinds
    assert {calls.count(name) for name in hooks} == {30}


def test_a_checkpoint_in_the_middle_of_a_replay_holds_the_real_state():
    class Signalled(Harmed):
        def training_step(self, batch):
            if in_trial(self.trainer) and self.weight > -50:  # The saved weights are in place.
                self.trainer.save_checkpoint("signal.ckpt")
            return super().training_step(batch)

    guarded(Signalled(loss=dict.fromkeys(range(50, 60), 9.0)), steps=56, recovery=every_16())
    saved = torch.load("signal.ckpt")
    assert (saved["global_step"], saved["state_dict"]["weight"]) == (55, -55)


@pytest.mark.parametrize("obstacle", ["iterator", "error", "dataloader_iter"])
def test_what_cannot_be_replayed_is_told_and_nothing_is_cut_without_evidence(obstacle):
    class Drawing(Harmed):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    class Awkward(Harmed):
        def training_step(self, batch):
            assert obstacle != "error" or not in_trial(self.trainer)
            return super().training_step(next(self.source) if obstacle == "iterator" else batch)

    model = (Drawing if obstacle == "dataloader_iter" else Awkward)({20: 50}, gradient={30: NAN})
    model.source = itertools.count() if obstacle == "iterator" else None
    with pytest.warns(UserWarning, match=f"cannot replay a batch, because .*{obstacle.replace('error', 'Error')}"):
        trainer = guarded(model, steps=40)
    assert (trainer.rewinds, trainer.skips, model.batches) == ([], [30], list(range(40)))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="this torch cannot leave compiled code out")
def test_a_compiled_model_is_replayed_uncompiled():
    model = Network({5: NAN})
    model.layers = torch.compile(model.layers, backend="eager")
    (skip,) = guarded(model, steps=8).faults
    assert skip["module"] == "layers.0"


def test_in_trial_wants_the_trainer():
    with pytest.raises(TypeError, match="got Harmed: call in_trial"):
        in_trial(Harmed())


def test_a_batch_of_the_users_own_mapping_type_is_left_as_it_is():
    class Fields(MutableMapping):
        def __init__(self, index):
            self.contents = {"index": index}

        def __getitem__(self, key):
            return self.contents[key]

        def __setitem__(self, key, value):
            self.contents[key] = value

        def __delitem__(self, key):
            del self.contents[key]

        def __iter__(self):
            return iter(self.contents)

        def __len__(self):
            return len(self.contents)

    indices = list(torch.arange(10))
    batches, model = [Fields(index) for index in indices], Network({9: NAN})
    model.inputs = lambda batch, inputs=model.inputs: inputs(batch["index"])
    model.transfer_batch_to_device = lambda batch, *_: batch
    loader = torch.utils.data.DataLoader(batches, None, collate_fn=lambda batch: batch)
    assert guarded(model, steps=10, batches=loader).faults[0]["module"] == "layers.0"
    assert all(batch["index"] is index for batch, index in zip(batches, indices, strict=True))
