"""Recovery and restore_best on real processes. Each rank writes what happened, for test_devices.py to judge."""

import math
import warnings

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_lr import DivergenceRecovery, Plateau, ScheduleCallback
from tests.harness import SHARDS_ON_CPU, every_step, fit, on
from tests.programs.two_ranks import report


class Network(LightningModule):
    """`faults` holds factors on the inputs of rank 1 alone, by step."""

    def __init__(self, kind, faults=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        self.kind, self.faults = kind, faults or {}

    def configure_model(self):
        if self.kind == "fsdp2":
            torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * self.global_step + self.global_rank))
        inputs *= self.faults.get(self.global_step, 1) if self.global_rank else 1
        return (self.layers(inputs).float() - inputs[:, :2]).square().mean()

    def validation_step(self, batch):
        self.layers(torch.ones(2, 4))
        self.log("val_loss", [1, 0.8, 0.9, 0.95][self.global_step // 2 - 1], batch_size=1)

    def configure_gradient_clipping(self, optimizer, **_):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def configure_optimizers(self):
        if self.kind == "zero":
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.01)
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def weights(trainer):
    assert all(buffer.isfinite().all() for buffer in trainer.lightning_module.buffers())
    whole = (getattr(each, "full_tensor", each.clone)() for each in trainer.lightning_module.parameters())
    return [each.tolist() for each in whole]


def train(model, *callbacks, **options):
    strategy = ModelParallelStrategy(2, 1) if model.kind == "fsdp2" else "ddp"
    if model.kind == "scaler":
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))]
    return fit(*callbacks, model=model, devices=2, strategy=strategy, **options)


def recovering(kind):
    faults, rule, seen = {10: math.nan, 12: 300} | dict.fromkeys(range(50, 62), math.inf), ScheduleCallback(), {}
    record = on("on_train_batch_end", lambda trainer: seen.update({trainer.global_step: weights(trainer)}))
    options = {"batches": 1000, "val": None, "max_steps": 64, "accumulate_grad_batches": 2}
    trainer = train(Network(kind, faults), rule, DivergenceRecovery(), record, **options)
    result = {
        "unmoved": [step - 1 for step in range(2, 65) if seen[step] == seen[step - 1]],
        "back_at": min(step for step in seen if seen[step] == seen[62]),
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "weights": seen[64],
    }
    report(f"recovering_{kind}", trainer.global_rank, result)


def giving_up():
    model = Network("ddp", dict.fromkeys(range(100), math.nan))
    try:
        train(model, ScheduleCallback(), DivergenceRecovery(max_rewinds=1), batches=1000, val=None, max_steps=100)
    except RuntimeError as error:
        report("giving_up", model.global_rank, str(error))


def restoring(kind):
    seen = {"fresh": {}, "resumed": {}}
    for name, ckpt in (("fresh", None), ("resumed", f"{kind}/step=5.ckpt")):
        rule = ScheduleCallback(plateau=Plateau(factor=0.5, patience=0, restore_best=True))
        record = on("on_train_batch_end", lambda t, own=seen[name]: own.update({t.global_step: weights(t)}))
        trainer = train(
            Network(kind), rule, record, every_step(kind if ckpt is None else "unused"), ckpt=ckpt, max_steps=8
        )
    report(f"restoring_{kind}", trainer.global_rank, seen | {"end": weights(trainer)})


if __name__ == "__main__":
    warnings.filterwarnings("error", "lightning_lr")
    sharded = ["fsdp2"] * SHARDS_ON_CPU
    for kind in ("ddp", "scaler", *sharded):
        recovering(kind)
    giving_up()
    for kind in ("ddp", "zero", *sharded):
        restoring(kind)
