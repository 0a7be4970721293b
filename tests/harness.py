"""A tiny model in a real Trainer, whose optimizer records the values that each update really used."""

import contextlib
import json
import logging
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from packaging.version import Version
from torch.utils.data import DataLoader, IterableDataset

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
LIGHTNING = Version(sys.modules["lightning"].__version__)
SHARDS_ON_CPU = torch.__version__ >= "2.8"
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
FALL = [1, 0.75, 0.5, 0.25]
COSINE_10_WARMUP_2 = [0, 0.5, *((1 + math.cos(math.pi * t / 8)) / 2 for t in range(8))]


def needs_lightning(version):
    return pytest.mark.skipif(Version(version) > LIGHTNING, reason=f"Lightning's own behaviour from {version} on")


def recording(optimizer_class):
    class Recording(optimizer_class):
        def step(self, closure=None):
            with torch.enable_grad():
                loss = None if closure is None else closure()
            groups = [{k: v for k, v in group.items() if k != "params"} for group in self.param_groups]
            vars(self).setdefault("used", []).append([{**group, "lr": float(group["lr"])} for group in groups])
            super().step()
            return loss

    return Recording


SGD, AdamW = recording(torch.optim.SGD), recording(torch.optim.AdamW)


def used(optimizer, group=0, key="lr"):
    """One group's value in each update that it took part in."""
    return [groups[group][key] for groups in getattr(optimizer, "used", []) if group < len(groups)]


class Steps:
    """The hooks of `Toy`, apart from a base class. The loss is the sum of the weights, so each gradient is 1."""

    def build(self, peaks, metric):
        self.weights = torch.nn.ParameterList(torch.zeros(2, dtype=torch.float64) for _ in range(3))
        self.peaks, self.metric = peaks, metric

    def training_step(self, batch, batch_idx):
        loss = sum(weight.sum() for weight in self.weights)
        self.log("train_loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.metric(self) if callable(self.metric) else self.metric, batch_size=1)

    def groups(self):
        """One group for each peak; the last takes the remaining weights."""
        last = len(self.peaks) - 1
        named = self.peaks if isinstance(self.peaks, dict) else dict.fromkeys(range(last + 1))
        return [
            {"params": list(self.weights)[i : None if i == last else i + 1], "lr": self.peaks[key]}
            | ({"name": key} if isinstance(key, str) else {})
            for i, key in enumerate(named)
        ]

    def configure_optimizers(self):
        return SGD(self.groups())


class Toy(Steps, LightningModule):
    def __init__(self, peaks=(1.0,), metric=1.0):
        super().__init__()
        self.build(peaks, metric)


class Scripted(LightningModule):
    """One weight, whose loss and gradient at each step are given, or else 1. `moves` holds what each update did."""

    def __init__(self, loss=None, gradient=None, peak=1.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.loss, self.gradient, self.peak = loss or {}, gradient or {}, peak
        self.moves, self.batches = [], []

    def training_step(self, batch):
        self.before = self.weight.item()
        self.batches.append(int(batch))
        change = self.weight - self.before
        change.register_hook(lambda gradient: gradient * self.gradient.get(self.global_step, 1))
        return change + self.loss.get(self.global_step, 1.0)

    def on_train_batch_end(self, *_):
        self.moves.append(self.before - self.weight.item())

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=self.peak)


def stock_plateau(optimizer):
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    return {"scheduler": plateau, "monitor": "val_loss"}


class Stock(Toy):
    """With one of torch's schedulers, stepped by Lightning."""

    def __init__(self, scheduler=stock_plateau, peaks=(1.0,), metric=1.0):
        super().__init__(peaks, metric)
        self.scheduler = scheduler

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return {"optimizer": optimizer, "lr_scheduler": self.scheduler(optimizer)}


class Stream(IterableDataset):
    def __init__(self, length=10**9):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def loader(batches):
    return DataLoader(range(batches)) if isinstance(batches, int) else batches


def trainer_with(*callbacks, cls=Trainer, **options):
    saving = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
    return cls(callbacks=list(callbacks), **{**QUIET, "enable_checkpointing": saving, **options})


def fit(*callbacks, model=None, batches=4, val=2, ckpt=None, **options):
    trainer = trainer_with(*callbacks, **options)
    trainer.fit(model or Toy(), loader(batches), loader(val), ckpt_path=ckpt)
    return trainer


def rates(*callbacks, **options):
    return used(fit(*callbacks, **options).optimizers[0])


def every_step(folder="steps"):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


def checkpoint_at(step, *callbacks, folder="steps", **options):
    """Run to the end, and return the checkpoint that was saved on the way."""
    fit(*callbacks, every_step(folder), **options)
    return f"{folder}/step={step}.ckpt"


def on(hook, action):
    """A callback with one hook, which calls `action(trainer)`."""
    return type("Hook", (Callback,), {hook: lambda self, trainer, *args, **kwargs: action(trainer)})()


def save_at(step, hook="on_train_batch_end", path="saved.ckpt"):
    """A user's own callback that saves."""
    return at_step(step, lambda trainer: trainer.save_checkpoint(path), hook)


def told(caught):
    """This library's warnings among those caught."""
    return [str(warning.message) for warning in caught if str(warning.message).startswith("lightning_lr")]


@contextlib.contextmanager
def printed():
    """Collect the lines that rank zero prints."""
    lines = []

    class Handler(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("lightning_lr"):
                lines.append(record.getMessage())

    handler, loggers = Handler(), [logging.getLogger(name) for name in ("lightning.pytorch", "pytorch_lightning")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield lines
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


@contextlib.contextmanager
def says(pattern):
    """Expect a plain line."""
    with printed() as lines:
        yield
    assert any(re.search(pattern, line) for line in lines), lines


def at_step(step, action, hook="on_train_batch_end"):
    return on(hook, lambda trainer: action(trainer) if trainer.global_step == step else None)


def within(context, callback):
    """The callback, with each hook of a training step run within `context(trainer)`."""

    def wrapped(hook):
        def call(trainer, *args):
            with context(trainer):
                hook(trainer, *args)

        return call

    for name in ("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"):
        setattr(callback, name, wrapped(getattr(callback, name)))
    return callback


def stop(trainer):
    trainer.should_stop = True


def reference(name):
    cases = json.loads((DATA / "reference" / f"{name}.json").read_text())["cases"]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["class"])


def plain_optimizer(*peaks, cls=torch.optim.SGD):
    return cls([{"params": [torch.nn.Parameter(torch.zeros(1))], "lr": peak} for peak in peaks])


def current(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-16)


def python(*arguments, timeout=240):
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests" / "at_start"]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, check=False)
