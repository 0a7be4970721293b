"""The peak search on real processes, which it has to start itself. test_devices.py judges what each rank writes."""

import json
import os
import signal
import sys
import warnings
from pathlib import Path

import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_lr import AutoPeak, Linear, ScheduleCallback, find_peak
from tests.harness import SHARDS_ON_CPU, loader, on, trainer_with
from tests.programs.two_ranks import report
from tests.programs.two_ranks_recovering import Network, weights


class Scored(Network):
    """Each rank has a score of its own, and above a rate of 1 only rank 1 blows up."""

    def training_step(self, batch):
        assert self.trainer.world_size == 2
        too_high = self.global_rank and self.trainer.optimizers[0].param_groups[0]["lr"] > 1
        return super().training_step(batch) * torch.rand(()).add(1) + (torch.nan if too_high else 0)

    def validation_step(self, batch):
        self.log("val_loss", super().training_step(batch) + self.global_rank, batch_size=1)


def run(kind, apply):
    seed_everything(0)
    rates, model, search = [], Scored(kind), None
    record = on("on_train_batch_start", lambda trainer: rates.append(trainer.optimizers[0].param_groups[0]["lr"]))
    strategy = ModelParallelStrategy(2, 1) if kind == "fsdp2" else "ddp"
    trainer = trainer_with(ScheduleCallback(Linear(), peak=0.5), record, max_steps=20, devices=2, strategy=strategy)
    if apply is not None:
        search = find_peak(trainer, model, loader(100), loader(2), cost=110, apply=apply)
    trainer.fit(model, loader(100))
    result = {"weights": weights(trainer), "rates": rates, "search": search and [search.peak, search.trials]}
    report(f"{kind}_{apply}", trainer.global_rank, result)


class Reporting(Scored):
    """It reports from within the fit, since a spawned process ends with that."""

    def on_train_end(self):
        search = self.trainer.callbacks[0].peak_search
        result = {"weights": weights(self.trainer), "peak": search and search.peak}
        report(f"{self.kind}_{'auto' if search else 'given'}", self.global_rank, result)


def run_auto(kind, also_given=True):
    for peak in (AutoPeak(cost=60), *[None] * also_given):
        seed_everything(0)
        peak = peak or json.loads(Path(f"{kind}_auto.rank0.json").read_text())["peak"]
        strategy = ModelParallelStrategy(2, 1) if kind == "fsdp2" else kind
        trainer = trainer_with(ScheduleCallback(Linear(), peak=peak), max_steps=8, devices=2, strategy=strategy)
        trainer.fit(Reporting(kind), loader(100), loader(2))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()


def uneven_validation():
    rule, rank = ScheduleCallback(Linear(), peak=AutoPeak(cost=120)), torch.distributed.get_rank()
    options = {"max_steps": 4, "devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    trainer_with(rule, **options).fit(Scored("ddp"), loader(100), loader(3 - rank))
    report("uneven", rank, rule.peak_search.trials)


class Terminated(Scored):
    def on_train_batch_end(self, *_):
        if self.global_step == 3 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def terminated():
    trainer = trainer_with(ScheduleCallback(peak=AutoPeak(cost=120)), max_steps=40, devices=2, strategy="ddp")
    try:
        trainer.fit(Terminated("ddp"), loader(100), loader(2))
    except SIGTERMException:
        report("terminated", trainer.global_rank, trainer.global_step)


def process_groups_of_find_peak():
    def groups():
        return len(torch.distributed.distributed_c10d._world.pg_map)

    added = []
    for cost in (4, 30):
        before = groups()
        trainer = trainer_with(ScheduleCallback(), max_steps=20, devices=2, strategy=ModelParallelStrategy(2, 1))
        find_peak(trainer, Scored("fsdp2"), loader(100), cost=cost)
        added.append(groups() - before)
    report("groups", trainer.global_rank, added)


if __name__ == "__main__" and sys.argv[1:] == ["spawn"]:
    run_auto("ddp_spawn", also_given=False)
elif __name__ == "__main__":
    warnings.simplefilter("ignore")
    for kind in ("ddp", *["fsdp2"] * SHARDS_ON_CPU):
        for apply in (False, True, None):
            run(kind, apply)
        run_auto(kind)
    uneven_validation()
    if SHARDS_ON_CPU:
        process_groups_of_find_peak()
    terminated()
