"""Runs scenarios on real processes. Each rank writes the rates that it used, for test_devices.py to judge."""

import contextlib
import functools
import json
import sys
import time
import types
import warnings
from pathlib import Path

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

from lightning_lr import (
    Budget,
    Cooldown,
    Cosine,
    DivergenceRecovery,
    Function,
    Linear,
    Plateau,
    ScheduleCallback,
    param_groups,
    with_schedule,
)
from tests.harness import SGD, SHARDS_ON_CPU, Stock, Toy, at_step, every_step, fit, told, used, within

COLLECTIVES = ("all_reduce", "broadcast", "broadcast_object_list", "all_gather", "all_gather_object", "barrier")


def report(name, rank, result):
    Path(f"{name}.rank{rank}.json").write_text(json.dumps(result))


class Reporter(Callback):
    def __init__(self, name):
        self.name = name

    def on_train_start(self, trainer, module):
        trainer.optimizers[0].used = []  # Loading a sharded optimizer makes a dummy step.

    def on_train_end(self, trainer, module):
        report(self.name, trainer.global_rank, used(trainer.optimizers[0]))


def diverging(module):
    """Alone, rank 0 would never cut."""
    return 1 + (0.2 if module.global_rank else -0.1) * module.current_epoch


def one(step, total):
    return 1.0


PLAN = {"schedule": Cosine(warmup=2) * Function(one), "plateau": Plateau(factor=0.5, patience=0)}


def plan():
    return ScheduleCallback(**PLAN)


def halving(monitor="val_loss"):
    return ScheduleCallback(plateau=Plateau(monitor, factor=0.5, patience=0))


class RankZeroOnly(Toy):
    def validation_step(self, batch, batch_idx):
        if self.global_rank == 0:
            self.log("val_loss", 1.0, rank_zero_only=True, batch_size=1)


class LateMetric(Toy):
    def on_train_epoch_end(self):
        self.log("late_loss", diverging(self))


class Sharded(Toy):
    def __init__(self, helper=False):
        super().__init__()
        del self.weights
        self.layer, self.helper = torch.nn.Linear(4, 4), helper

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return self.layer(torch.ones(4)).sum()

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), lr=1.0, momentum=0.5)
        return with_schedule(self, optimizer, **PLAN) if self.helper else optimizer


def run(name, *callbacks, strategy="ddp", **options):
    return fit(*callbacks, Reporter(name), strategy=strategy, devices=2, **{"batches": 8, "val": 4, **options})


def fresh_and_resumed(name, callbacks, model, strategy):
    run(f"{name}_fresh", *callbacks(), every_step(name), model=model(), strategy=strategy(), max_steps=16)
    run(f"{name}_resumed", *callbacks(), model=model(), strategy=strategy(), max_steps=16, ckpt=f"{name}/step=8.ckpt")


def on_one_rank():
    """The checkpoints that two ranks left here, resumed with the same number of steps in an epoch."""
    for name, sharded in (("sharded", True), ("full", False)):
        strategy = ModelParallelStrategy(1, 1, save_distributed_checkpoint=sharded)
        options = {"devices": 1, "max_steps": 16, "ckpt": f"{name}/step=8.ckpt"}
        fit(plan(), Reporter(f"{name}_alone"), model=Sharded(), strategy=strategy, **options)


class Thawing(Toy):
    """Its last weight is unfrozen at step 2, and has a gradient of 1 on one rank and of 3 on the other."""

    def __init__(self):
        super().__init__()
        self.weights[2].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        if self.global_step == 2:
            self.weights[2].requires_grad_(True)
        return sum(weight.sum() for weight in self.weights) * (1 + 2 * self.global_rank)

    def configure_optimizers(self):
        return SGD(param_groups(self, 1.0))


def late_gradients():
    options = {"strategy": "ddp", "devices": 2, "batches": 16, "max_steps": 4, "accumulate_grad_batches": 2}
    for name, resume in (("thawed", None), ("thawed_resumed", "thawing/step=3.ckpt")):
        model = Thawing()
        fit(ScheduleCallback(), every_step("thawing"), model=model, ckpt=resume, **options)
        report(name, model.global_rank, model.weights[2].tolist())


def count_collectives():
    calls, steps = [], []

    @contextlib.contextmanager
    def counting(trainer):
        before = len(calls)
        yield
        steps.extend([trainer.global_step] * (len(calls) - before))

    for name in COLLECTIVES:
        real = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *args, real=real, **kwargs: calls.append(1) or real(*args, **kwargs))
    for name, cooldown in (("collectives", None), ("collectives_polling", Cooldown(2, trigger_file="never"))):
        steps.clear()
        trainer = run(
            name, within(counting, ScheduleCallback(Linear(), plateau=Plateau(), cooldown=cooldown)), max_steps=24
        )
        report(name, trainer.global_rank, steps)
    steps.clear()
    rule = within(counting, ScheduleCallback(budget="60 samples"))
    report("collectives_budget", run("collectives_budget", rule, batches=100, max_epochs=-1).global_rank, steps)


def cooldowns():
    def cooling(length=4, **settings):
        return ScheduleCallback(cooldown=Cooldown(length, shape="linear", **settings))

    for name, ranks in (("asked_by_all", (0, 1)), ("asked_by_one", (1,))):
        rule = cooling()
        run(
            name,
            rule,
            at_step(3, lambda t, r=rule, ranks=ranks: t.global_rank in ranks and r.start_cooldown()),
            max_steps=50,
        )
    run(
        "file",
        cooling(trigger_file="now"),
        at_step(3, lambda t: t.is_global_zero and Path("now").touch()),
        max_steps=50,
    )
    run("deadline", cooling("50%", when="deadline"), max_time={"seconds": 2}, val=None)


def unequal_ranks():
    def cooling():
        return ScheduleCallback(cooldown=Cooldown(4, shape="linear"))

    rule = cooling()
    ask = at_step(3, lambda trainer: trainer.global_rank == 1 and (time.sleep(0.3) or rule.start_cooldown()))
    saver = ModelCheckpoint("asked", "{step}", every_n_train_steps=3, save_top_k=-1)
    run("asked_and_saved", rule, ask, saver, max_steps=50)
    run("asked_and_resumed", cooling(), max_steps=50, ckpt="asked/step=3.ckpt")

    rank = torch.distributed.get_rank()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run("peaks", ScheduleCallback(Linear()), model=Toy([1.0 + rank]), max_steps=4)
    report("peaks_told", rank, told(caught))


def budgets():
    def on_budget(amount, count):
        return ScheduleCallback(Linear(), budget=Budget(f"{amount} samples", count=count))

    run("even", on_budget(80, five), every_step("even"), max_epochs=-1)
    options = {"batches": DataLoader(range(200)), "use_distributed_sampler": False, "max_epochs": -1}
    run("uneven", on_budget(500, uneven), every_step("uneven"), **options)
    options["batches"] = DataLoader(range(15, 200))
    run("uneven_resumed", on_budget(500, uneven), ckpt="uneven/step=15.ckpt", **options)


def five(batch):
    return 5


def uneven(batch):
    return 1 + (int(batch) * 3 + torch.distributed.get_rank() * 5) % 13


def steering():
    for name, ranks in (("scaled_by_all", (0, 1)), ("scaled_by_one", (1,))):
        rule = ScheduleCallback()
        run(
            name,
            rule,
            at_step(3, lambda t, r=rule, ranks=ranks: t.global_rank in ranks and r.set_scale(0.5)),
            max_steps=14,
        )
    rule = ScheduleCallback()
    wishes = [at_step(s, lambda t, f=f: t.is_global_zero and rule.set_scale(f)) for s, f in ((2, 0.5), (5, 0.1))]
    run("scaled_twice", rule, *wishes, max_steps=24)
    write = at_step(3, lambda trainer: trainer.is_global_zero and Path("scale0").write_text("0.5\n"))
    run("scale_file", ScheduleCallback(scale_file=f"scale{torch.distributed.get_rank()}"), write, max_steps=14)


class Steerer(Callback):
    def __init__(self, rule):
        self.rule = rule

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            self.rule.set_scale(0.5)
        elif trainer.global_step == 10:
            self.rule.start_cooldown()


def steered(name, *callbacks, plateau=None, **options):
    budget, cooldown = Budget("200 samples", count=five), Cooldown("40 samples", shape="linear")
    rule = ScheduleCallback(budget=budget, cooldown=cooldown, plateau=plateau)
    run(name, rule, Steerer(rule), *callbacks, max_epochs=-1, **options)


class OneBadBatch(Toy):
    def training_step(self, batch, batch_idx):
        is_bad = self.global_step == 5 and self.global_rank == 1
        return super().training_step(batch, batch_idx) * (float("nan") if is_bad else 1)

    def on_train_end(self):
        report("spawn_weight", self.global_rank, self.weights[0][0].item())


def spawned():
    fresh_and_resumed("spawn", lambda: [plan()], Toy, lambda: "ddp_spawn")
    plateau = Plateau(factor=0.5, patience=0, restore_best=True)
    steered("spawn_steered", DivergenceRecovery(), plateau=plateau, model=OneBadBatch(), strategy="ddp_spawn")


def groups_under_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel

    def block():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))

    wrap = functools.partial(FullyShardedDataParallel, use_orig_params=True, device_id=torch.device("cpu"))
    model = Toy().float()
    model.blocks = torch.nn.Sequential(wrap(block()), wrap(block()))
    model.token, model.out = torch.nn.Parameter(torch.zeros(1, 4)), torch.nn.Linear(4, 4)
    model.trainer = types.SimpleNamespace(model=wrap(model))
    groups = param_groups(model, 1.0, 0.1, 0.5, blocks="blocks", no_decay="blocks.1.0.weight")
    names = {parameter: name.replace("_fsdp_wrapped_module.", "") for name, parameter in model.named_parameters()}
    assert all(parameter.ndim == 1 for parameter in names)
    decayed = {names[parameter]: g["lr"] for g in groups if g["weight_decay"] for parameter in g["params"]}
    report("fsdp_groups", torch.distributed.get_rank(), decayed)


def ddp():
    fresh_and_resumed("ddp", lambda: [plan()], Toy, lambda: "ddp")
    run("length", ScheduleCallback(Linear()), batches=7, max_epochs=2)
    run("unsynced", halving(), model=Toy(metric=diverging), batches=2, max_epochs=4)
    run("stock", model=Stock(metric=diverging), batches=2, max_epochs=4)
    run("rank_zero_only", halving(), model=RankZeroOnly(), batches=2, max_epochs=4)
    run("late", halving("late_loss"), every_step("unused"), model=LateMetric(), batches=2, val=None, max_epochs=4)
    run("fewer_ranks", ScheduleCallback(Cosine(warmup="1ep")), every_step("two"), max_steps=16)
    model = Toy()
    try:
        run("error", halving("absent"), model=model, max_epochs=2)
    except ValueError as error:
        report("error", model.global_rank, str(error))
    cooldowns()
    late_gradients()
    unequal_ranks()
    budgets()
    steering()
    count_collectives()
    if not SHARDS_ON_CPU:
        return
    groups_under_fsdp()
    steered("fsdp2_steered", model=Sharded(), strategy=ModelParallelStrategy(2, 1))
    rule, model = ScheduleCallback(Linear(), budget=Budget("20 samples", count=five)), Toy()
    model.configure_model = lambda: None
    run("tensor_parallel", rule, model=model, strategy=ModelParallelStrategy(1, 2), max_epochs=-1)
    for name, sharded, helper in (("sharded", True, False), ("full", False, False), ("sharded_helper", True, True)):
        fresh_and_resumed(
            name,
            lambda helper=helper: [] if helper else [plan()],
            lambda helper=helper: Sharded(helper),
            lambda sharded=sharded: ModelParallelStrategy(2, 1, save_distributed_checkpoint=sharded),
        )


if __name__ == "__main__":
    warnings.filterwarnings("error", "lightning_lr")
    if sys.argv[1] == "ddp":
        ddp()
    elif sys.argv[1] == "alone":
        on_one_rank()
    else:
        spawned()
