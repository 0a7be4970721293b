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
import tempfile
import time
import tracemalloc
import types
import warnings
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer import call
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, SequentialLR

from lightning_lr import Cosine, Plateau, ScheduleCallback, ScheduledLR

STEPS, WARMUP, ROUNDS = 1000, 50, 9
LEAD_IN = 2 * (WARMUP + 1)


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


COSINE, HALVING = Cosine(warmup=WARMUP), Plateau(factor=0.5, patience=0)
PATHS = {
    "cosine": {"schedule": COSINE},
    "after a cut": {"schedule": COSINE, "plateau": HALVING},
    "`end_value`": {"schedule": Cosine(warmup=WARMUP, end_value=1e-4)},
    "both": {"schedule": Cosine(warmup=WARMUP, end_value=1e-4), "plateau": HALVING},
}

SCALE_FILE = Path(tempfile.gettempdir()) / "lightning_lr_scale.txt"
BUDGETED = {"schedule": COSINE, "budget": f"{2 * STEPS} samples", "scale_file": str(SCALE_FILE)}
RULES = PATHS | {"budget": BUDGETED}


def ours(optimizer, options):
    scheduler = ScheduledLR(optimizer, total_steps=STEPS, **options)
    if "plateau" in options:
        scheduler.step(WARMUP + 1)
        scheduler.observe(1.0)
        scheduler.observe(1.0)
        assert scheduler.events[-1]["kind"] == "plateau_cut"
        scheduler.step(0)
    return scheduler


RIVALS = {
    "LambdaLR": lambda o: LambdaLR(o, factor),
    "SequentialLR": lambda o: SequentialLR(o, [LinearLR(o, 1e-3, 1, WARMUP), CosineAnnealingLR(o, STEPS)], [WARMUP]),
    "transformers": lambda o: transformers.get_cosine_schedule_with_warmup(o, WARMUP, STEPS),
    "timm": timm_cosine,
}


def time_scheduler(name, groups):
    optimizer = optimizer_with(groups)
    scheduler = RIVALS[name](optimizer) if name in RIVALS else ours(optimizer, PATHS[name])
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

    def validation_step(self, batch):
        self.log("val_loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = optimizer_with(self.groups)
        if not self.native:
            return optimizer
        return [optimizer], [{"scheduler": LambdaLR(optimizer, factor), "interval": "step"}]


def time_trainer(name, groups):
    """The time within Lightning's dispatch to callbacks, schedulers and loggers: a whole step's noise would hide it.

    Two short epochs come first, whose validations bring the cut. They are not timed.
    """
    callbacks = [ScheduleCallback(**RULES[name])] if name in RULES else [LearningRateMonitor()] * (name == "native")
    quiet = dict.fromkeys(("enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
    trainer = Trainer(
        max_steps=LEAD_IN + STEPS,
        callbacks=callbacks,
        logger=DummyLogger(),
        accelerator="cpu",
        reload_dataloaders_every_n_epochs=1,
        **quiet,
    )
    module, spent = Idle(groups, name in ("native", "LambdaLR alone")), 0.0
    module.train_dataloader = lambda: torch.zeros(LEAD_IN // 2 if trainer.current_epoch < 2 else 2 * STEPS, 1)
    module.val_dataloader = lambda: range(1)

    def timed(function):
        def wrapper(*args, **kwargs):
            nonlocal spent
            began = time.perf_counter()
            function(*args, **kwargs)
            if LEAD_IN < trainer.global_step < LEAD_IN + STEPS:
                spent += time.perf_counter() - began

        return wrapper

    dispatch, loop, logging_part = call._call_callback_hooks, trainer.fit_loop.epoch_loop, trainer._logger_connector
    call._call_callback_hooks, loop.update_lr_schedulers = timed(dispatch), timed(loop.update_lr_schedulers)
    logging_part.update_train_step_metrics = timed(logging_part.update_train_step_metrics)
    try:
        trainer.fit(module)
    finally:
        call._call_callback_hooks = dispatch
    assert "plateau" not in PATHS.get(name, ()) or callbacks[0].events[-1]["kind"] == "plateau_cut"
    return spent / (STEPS - 1)


def medians(measure, names, groups, rounds=ROUNDS):
    """In microseconds."""
    gc.collect()
    runs = [{name: measure(name, groups) for name in names} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(run[name] for run in runs) for name in names}


def row(work, groups, times, rival, target):
    ratios = " | ".join(f"{times[path] / times[rival]:.2f}x" if path in times else "" for path in RULES)
    print(f"| {work} | {groups} | {rival}, {times[rival]:.2f} | {ratios} | {target} |", flush=True)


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


def start_up_ratios():
    """Of the command, to importing torch."""
    preview = ["preview", "--schedule=Cosine", "--total_steps=1000"]
    commands = ["-c", "import torch"], ["-m", "lightning_lr", *preview], ["-m", "lightning_lr", "preview", "--help"]

    def seconds(command):
        began = time.perf_counter()
        subprocess.check_output([sys.executable, *command])
        return time.perf_counter() - began

    runs = [[seconds(command) for command in commands] for _ in range(5)]
    return [statistics.median(run[index] / run[0] for run in runs) for index in (1, 2)]


def main():
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    SCALE_FILE.write_text("0.5\n")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}")
    print(f"| Work | Groups | Fastest rival, microseconds | {' | '.join(RULES)} | Target |")
    for groups, target, rounds in ((1, 1.0, 99), (200, 0.3, ROUNDS)):
        times = medians(time_scheduler, [*PATHS, *RIVALS], groups, rounds)
        row("`ScheduledLR.step()`", groups, times, min(RIVALS, key=times.get), f"{target}x")
    for groups, target in ((1, 1.3), (200, 0.6)):
        times = medians(time_trainer, ["bare", "native", "LambdaLR alone", *RULES], groups, 5)
        added = {name: spent - times["bare"] for name, spent in times.items()}
        row("Added to a Trainer step", groups, added, "native", f"{target}x")
        row("Added to a Trainer step", groups, added, "LambdaLR alone", "none")
    print(f"Memory held after a million steps: {memory_growth()} bytes more than before them")
    theirs, added = import_times()
    print(f"The import adds {added:.2f} s to Lightning's {theirs:.2f} s ({added / theirs:.0%})")
    print(
        "lightning-lr preview takes {:.2f}x as long as importing torch, and --help {:.2f}x".format(*start_up_ratios())
    )


if __name__ == "__main__":
    main()
