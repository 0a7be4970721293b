"""Recovery and restore_best on real processes. Each rank writes what happened, for test_devices.py to judge."""

import math
import warnings
from unittest import mock

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_lr import CombinedOptimizer, Cooldown, DivergenceRecovery, Linear, Plateau, ScheduleCallback
from tests.harness import SHARDS_ON_CPU, Toy, every_step, fit, on, used
from tests.programs.two_ranks import report, steered


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses its own class without a GPU, and gives FSDP no device but one of those."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def whole_state_in_place(module, **_):
    """FSDP crashes when it is asked to move a state from the CPU to the CPU."""
    return FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT)


for package in ("pytorch", "fabric"):
    mock.patch(f"lightning.{package}.strategies.fsdp._get_full_state_dict_context", whole_state_in_place).start()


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
        if self.kind == "fsdp":
            self.trainer.model.clip_grad_norm_(1.0)
        else:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def configure_optimizers(self):
        if self.kind == "zero":
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.01)
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def weights(trainer):
    assert all(buffer.isfinite().all() for buffer in trainer.lightning_module.buffers())
    if isinstance(trainer.strategy, FSDPStrategy):
        shards = [None] * 2
        torch.distributed.all_gather_object(shards, [each.tolist() for each in trainer.lightning_module.parameters()])
        return [first + second for first, second in zip(*shards, strict=True)]
    whole = (getattr(each, "full_tensor", each.clone)() for each in trainer.lightning_module.parameters())
    return [each.tolist() for each in whole]


def train(model, *callbacks, **options):
    strategy = {"fsdp2": lambda: ModelParallelStrategy(2, 1), "fsdp": FSDPOnCPU}.get(model.kind, lambda: "ddp")()
    if model.kind == "scaler":
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))]
    return fit(*callbacks, model=model, devices=2, strategy=strategy, **options)


def harm(trainer):
    """Blows the last layer up at step 74, on all ranks alike. At step 90 only rank 1 gets NaN, in its own part."""
    if trainer.fit_loop.epoch_loop.batch_idx % 2 == 0:
        for parameter in trainer.lightning_module.layers[2].parameters():
            own = getattr(parameter.data, "to_local", lambda each=parameter: each.data)()
            if trainer.global_step == 74:
                own.mul_(2.5).add_(1)
            elif trainer.global_step == 90 and trainer.global_rank == 1:
                own.fill_(math.nan)


def recovering(kind):
    faults, rule, seen = {10: math.nan, 12: 300} | dict.fromkeys(range(50, 57), math.inf), ScheduleCallback(), {}
    record = on("on_train_batch_end", lambda t: t.global_step in seen or seen.update({t.global_step: weights(t)}))
    options = {"batches": 1000, "val": None, "max_steps": 92, "accumulate_grad_batches": 2}
    reductions, reduce = [], torch.distributed.all_reduce
    count = on("on_train_batch_end", lambda trainer: reductions.append(counted.call_count))
    with mock.patch("torch.distributed.all_reduce", side_effect=reduce) as counted:
        recovery = DivergenceRecovery(snapshot_every=16)
        trainer = train(
            Network(kind, faults), rule, recovery, record, count, on("on_train_batch_start", harm), **options
        )
    rewinds = [event for event in rule.events if event["kind"] == "rewind"]
    result = {
        "unmoved": [step - 1 for step in range(2, 74) if seen[step] == seen[step - 1]],
        "went_back": [seen[event["step"]] == seen[event["to_step"]] for event in rewinds],
        "blamed": [[event[key] for key in ("batch_idx", "rank", "module")] for event in rule.events[:2]],
        "last_blamed": [rewinds[-1][key] for key in ("rank", "module")],
        "reductions": reductions[61] - reductions[41],
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "weights": seen[92],
    }
    report(f"recovering_{kind}", trainer.global_rank, result)


def giving_up():
    model = Network("ddp")
    spoil = on("on_train_batch_start", lambda trainer: model.global_rank and model.layers[0].bias.data.fill_(math.nan))
    try:
        train(model, ScheduleCallback(), DivergenceRecovery(max_rewinds=1), spoil, batches=1000, val=None, max_steps=9)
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


class Combining(Network):
    def __init__(self, kind, is_by_hand):
        super().__init__(kind)
        self.automatic_optimization = not is_by_hand

    def training_step(self, batch):
        loss = self.layers(torch.full((2, 4), float(batch)).cumsum(0).sin()).square().mean()
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.configure_gradient_clipping(None)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def configure_optimizers(self):
        first, *others = self.parameters()
        parts = [torch.optim.SGD([first], 0.1, 0.9), torch.optim.AdamW(others, 0.01)]
        return CombinedOptimizer(*parts) if self.automatic_optimization else parts


def combining(kind):
    def run(is_by_hand, *more, **options):
        model = Combining(kind, is_by_hand)
        return weights(train(model, ScheduleCallback(Linear()), *more, batches=4, val=None, max_epochs=3, **options))

    ends = [run(True), run(False, every_step(f"combined_{kind}")), run(False, ckpt=f"combined_{kind}/step=4.ckpt")]
    report(f"combining_{kind}", torch.distributed.get_rank(), ends)


def stopping_early():
    """Only rank 1 runs out of patience."""
    model = Toy(metric=lambda module: 1 if module.global_rank else -module.current_epoch)
    rule = ScheduleCallback(cooldown=Cooldown(4, when="early_stop", shape="linear"))
    stopper = EarlyStopping("val_loss", patience=2)
    trainer = fit(rule, stopper, model=model, batches=8, max_epochs=99, devices=2, strategy="ddp")
    report("stopping_early", trainer.global_rank, used(trainer.optimizers[0]))


if __name__ == "__main__":
    warnings.filterwarnings("error", "lightning_lr")
    sharded = ["fsdp2", "fsdp"] * SHARDS_ON_CPU
    for kind in ("ddp", "scaler", *sharded):
        recovering(kind)
    giving_up()
    stopping_early()
    for kind in ("ddp", *sharded[:1]):
        combining(kind)
    for kind in ("ddp", "zero", *sharded):
        restoring(kind)
    if SHARDS_ON_CPU:
        steered("fsdp_steered", model=Toy(), strategy=FSDPOnCPU())
        try:
            train(Network("fsdp"), ScheduleCallback(peak="auto"), max_steps=4)
        except ValueError as error:
            report("fsdp_search", torch.distributed.get_rank(), str(error))
