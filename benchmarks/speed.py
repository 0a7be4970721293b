"""What a step costs, against other schedulers. Rivals take turns, so that a noisy machine slows all alike."""

import gc
import importlib
import importlib.util
import logging
import math
import platform
import statistics
import subprocess
import sys
import time
import tracemalloc
import types
import warnings

import lightning
import torch
import transformers
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer import call
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, SequentialLR

from lightning_lr import Cosine, ScheduleCallback, ScheduledLR

STEPS, WARMUP, ROUNDS = 1000, 50, 9


def optimizer_with(groups):
    optimizer = torch.optim.SGD(
        [{"params": [torch.nn.Parameter(torch.zeros(1))], "lr": 0.1 + index / 1e4} for index in range(groups)]
    )
    optimizer.step()
    return optimizer


def factor(step):
    return step / WARMUP if step < WARMUP else 0.5 + 0.5 * math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))


def timm_cosine(optimizer):
    """Only timm's schedulers are loaded, since its models need torchvision."""
    if "timm" not in sys.modules:
        package = types.ModuleType("timm")
        package.__path__ = importlib.util.find_spec("timm").submodule_search_locations
        sys.modules["timm"] = package
    cls = importlib.import_module("timm.scheduler").CosineLRScheduler
    return cls(optimizer, STEPS - WARMUP, warmup_t=WARMUP, warmup_prefix=True, t_in_epochs=False)


SCHEDULERS = {
    "ScheduledLR": lambda o: ScheduledLR(o, Cosine(warmup=WARMUP), total_steps=STEPS),
    "LambdaLR": lambda o: LambdaLR(o, factor),
    "SequentialLR": lambda o: SequentialLR(o, [LinearLR(o, 1e-3, 1, WARMUP), CosineAnnealingLR(o, STEPS)], [WARMUP]),
    "transformers": lambda o: transformers.get_cosine_schedule_with_warmup(o, WARMUP, STEPS),
    "timm": timm_cosine,
}


def time_scheduler(name, groups):
    scheduler = SCHEDULERS[name](optimizer_with(groups))
    began = time.perf_counter()
    if name == "timm":
        for step in range(STEPS):
            scheduler.step_update(step)
    else:
        for _ in range(STEPS):
            scheduler.step()
    return (time.perf_counter() - began) / STEPS


class Idle(LightningModule):
    def __init__(self, groups, native):
        super().__init__()
        self.groups, self.native = groups, native
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        optimizer = optimizer_with(self.groups)
        if not self.native:
            return optimizer
        return [optimizer], [{"scheduler": LambdaLR(optimizer, factor), "interval": "step"}]


def time_trainer(name, groups):
    """The time within Lightning's dispatch to callbacks and schedulers. A whole step's noise would hide it."""
    callbacks = {"bare": [], "callback": [ScheduleCallback(Cosine(warmup=WARMUP))], "native": [LearningRateMonitor()]}
    quiet = dict.fromkeys(("enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
    trainer = Trainer(max_steps=STEPS, callbacks=callbacks[name], logger=DummyLogger(), accelerator="cpu", **quiet)
    spent = 0.0

    def timed(function):
        def wrapper(*args, **kwargs):
            nonlocal spent
            began = time.perf_counter()
            function(*args, **kwargs)
            if 0 < trainer.global_step < STEPS:
                spent += time.perf_counter() - began

        return wrapper

    dispatch, loop = call._call_callback_hooks, trainer.fit_loop.epoch_loop
    call._call_callback_hooks, loop.update_lr_schedulers = timed(dispatch), timed(loop.update_lr_schedulers)
    try:
        trainer.fit(Idle(groups, name == "native"), range(STEPS))
    finally:
        call._call_callback_hooks = dispatch
    return spent / (STEPS - 1)


def medians(measure, names, groups, rounds=ROUNDS):
    """In microseconds."""
    gc.collect()
    runs = [{name: measure(name, groups) for name in names} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(run[name] for run in runs) for name in names}


def row(work, groups, ours, rival, theirs, target):
    goal = "" if target is None else f"{target}x"
    print(f"| {work} | {groups} | {ours:.2f} | {rival}, {theirs:.2f} | {ours / theirs:.2f}x | {goal} |", flush=True)


def memory_growth():
    scheduler = ScheduledLR(optimizer_with(1), Cosine(warmup=WARMUP), total_steps=10**6)
    tracemalloc.start()
    for _ in range(10**6):
        scheduler.step()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held


def import_times():
    code = "import time as t; a = t.time(); import lightning; b = t.time(); import lightning_lr; print(b-a, t.time()-b)"
    runs = [subprocess.check_output([sys.executable, "-c", code], text=True).split() for _ in range(3)]
    return [statistics.median(map(float, each)) for each in zip(*runs, strict=True)]


def main():
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}")
    print("| Work | Groups | Microseconds | Fastest rival | Ratio | Target |")
    for groups, target in ((1, 0.5), (200, 0.2), (2000, None)):
        times = medians(time_scheduler, SCHEDULERS, groups, {1: 99, 200: 9, 2000: 3}[groups])
        ours = times.pop("ScheduledLR")
        rival = min(times, key=times.get)
        row("`ScheduledLR.step()`", groups, ours, rival, times[rival], target)
    for groups, target in ((1, 1.0), (200, 0.4), (2000, None)):
        times = medians(time_trainer, ("bare", "callback", "native"), groups, 1 if groups > 200 else ROUNDS)
        ours, theirs = (times[name] - times["bare"] for name in ("callback", "native"))
        row("Added to a Trainer step", groups, ours, "LambdaLR and monitor", theirs, target)
    print(f"Memory held after a million steps: {memory_growth()} bytes more than before them")
    theirs, ours = import_times()
    print(f"The import adds {ours:.2f} s to Lightning's {theirs:.2f} s ({ours / theirs:.0%})")


if __name__ == "__main__":
    main()
