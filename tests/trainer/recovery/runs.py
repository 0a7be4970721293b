"""Models and helpers for the tests of recovery."""

import math

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_lr import DivergenceRecovery, ScheduleCallback
from tests.harness import Scripted, fit, on

NAN = math.nan


def guarded(model, *callbacks, steps=20, rule=None, recovery=None, **options):
    rule = rule or ScheduleCallback()
    options = {"batches": 10**4, "val": None, "max_steps": steps} | options
    trainer = fit(rule, recovery or DivergenceRecovery(), *callbacks, model=model, **options)
    trainer.rewinds = [(e["step"], e["to_step"]) for e in rule.events if e["kind"] == "rewind"]
    trainer.skips = [e["step"] - 1 for e in rule.events if e["kind"] == "skip"]
    trainer.faults = [e for e in rule.events if e["kind"] in ("skip", "rewind")]
    return trainer


def every_16(*arguments, **options):
    """With snapshots at steps 0, 16, 32 and so on."""
    return DivergenceRecovery(*arguments, snapshot_every=16, **options)


class Network(LightningModule):
    """A batch depends on its index alone. `faults` holds factors on the inputs."""

    def __init__(self, faults=None, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        self.faults, self.settings = faults or {}, settings
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def inputs(self, batch):
        inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(int(batch)))
        return (inputs * self.faults.get(int(batch), 1)).to(self.device)

    def training_step(self, batch):
        inputs = self.inputs(batch)
        return (self.layers(inputs) - inputs[:, :1]).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, **self.settings)


class Harmed(Scripted):
    """Its loss falls from 2 to 1 in the first steps. `harm` gives a weight a value that is added to the loss."""

    def __init__(self, harm=None, **script):
        super().__init__(**script)
        self.damage, self.harm = nn.Parameter(torch.zeros((), dtype=torch.float64)), harm or {}

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step in self.harm:
            self.damage.data.fill_(self.harm[self.global_step])

    def training_step(self, batch):
        return super().training_step(batch) + self.damage.item() + (self.weight.item() > -2.5)


def at_batch(step, action):
    """Calls `action(model)` before the batch of that step."""
    return on("on_train_batch_start", lambda trainer: trainer.global_step == step and action(trainer.lightning_module))


def spoil(step):
    """Makes the trained weights NaN before that step, which brings a rewind at its end."""
    return at_batch(step, lambda model: [p.data.fill_(NAN) for p in model.parameters() if p.requires_grad])


def everything(trainer):
    tensors = [t for t in trainer.lightning_module.state_dict().values() if isinstance(t, torch.Tensor)]
    states = sorted(trainer.optimizers[0].state_dict()["state"].items())
    return [t.tolist() for t in (*tensors, *(t for _, state in states for t in state.values()))]


def recorded(read=everything):
    """A dict that gets `read(trainer)` after each update, by the count of steps, and the callback that fills it."""
    seen = {}
    return seen, on("on_train_batch_end", lambda trainer: seen.setdefault(trainer.global_step, read(trainer)))


def scaler(**options):
    return {
        "plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **{"init_scale": 64.0} | options))]
    }
