"""The programs that wrote the frozen files in tests/data/version_*/, and that resume them.

`python -m tests.frozen.cases FOLDER` writes the cases that a folder lacks. It never replaces a file.
"""

import json
import math
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import yaml
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, StochasticWeightAveraging

from lightning_lr import (
    AutoLR,
    AutoPeak,
    CombinedOptimizer,
    Constant,
    Cooldown,
    Cosine,
    DivergenceRecovery,
    Exponential,
    Function,
    Linear,
    Plateau,
    ScheduleCallback,
    ScheduledLR,
    ScheduleMixin,
    with_schedule,
)
from lightning_lr.cli import ScheduleCLI
from lightning_lr.compat import detectron, fairseq, paddle, timm, transformers
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.fit.coordinator import Coordinator
from tests.harness import (
    QUIET,
    SGD,
    AdamW,
    Scripted,
    Stock,
    Toy,
    at_step,
    current,
    fit,
    loader,
    on,
    plain_optimizer,
    recording,
    used,
)
from tests.trainer.recovery.runs import Harmed, every_16

HALVING = Plateau(factor=0.5, patience=0)


@dataclass
class Case:
    """`program` gives the callbacks and the options of `fit`. `earlier` is the run that it was itself resumed from."""

    step: int
    program: Callable
    earlier: "Case | None" = None
    hook: str = "on_train_batch_end"


def rules(*settings, **options):
    def program():
        model = {"model": options["model"]()} if "model" in options else {}
        return [ScheduleCallback(**each) for each in settings], {"max_epochs": 4} | options | model

    return program


def requested_cooldown():
    rule = ScheduleCallback(Linear(), cooldown=Cooldown(6, end_factor=0.1))
    return [rule, at_step(4, lambda trainer: rule.start_cooldown())], {"max_epochs": 4}


class Minutes:
    """The Timer's clock: one minute passes in each update."""

    now = 0.0

    @classmethod
    def monotonic(cls):
        return cls.now

    @classmethod
    def advance(cls, trainer):
        cls.now += 60


def deadline():
    rule = ScheduleCallback(Constant(warmup=2), cooldown=Cooldown("5min", when="deadline", shape="linear"))
    return [rule, on("on_before_optimizer_step", Minutes.advance)], {"max_time": {"minutes": 10}}


class Growing(Toy):
    def configure_optimizers(self):
        return SGD([{"params": self.weights[:1], "name": "head"}], lr=1.0)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 3:
            self.trainer.optimizers[0].add_param_group({"params": self.weights[1:], "lr": 0.1, "name": "late"})


class Adaptive(Toy):
    def configure_optimizers(self):
        return AdamW(self.groups(), weight_decay=0.04)


class Helped(Toy):
    def configure_optimizers(self):
        return with_schedule(self, super().configure_optimizers(), Linear(warmup=2), plateau=HALVING)


class Manual(Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [SGD([weight], lr=1.0) for weight in self.weights[:2]]


class ManualHelped(Manual):
    def configure_optimizers(self):
        pairs = zip(super().configure_optimizers(), (Linear(), Cosine(warmup=2)), strict=True)
        return [with_schedule(self, optimizer, schedule) for optimizer, schedule in pairs]


class Configured(ScheduleMixin, Toy):
    def __init__(self, schedule, plateau):
        super().__init__()
        self.save_hyperparameters("schedule", "plateau")


def scaled():
    rule = ScheduleCallback(Linear())
    return [rule, at_step(3, lambda trainer: rule.set_scale(0.5, over=6))], {"max_epochs": 4}


def cooldown_on_a_budget():
    rule = ScheduleCallback(Linear(), budget="16 samples", cooldown=Cooldown("6 samples"))
    return [rule, at_step(4, lambda trainer: rule.start_cooldown())], {"max_epochs": -1}


def recovered():
    """It is saved after one rewind, and within the skips that bring the next."""
    model = Scripted(gradient=dict.fromkeys(range(2, 26), math.nan))
    return [ScheduleCallback(Linear()), DivergenceRecovery()], {"model": model, "max_epochs": 8, "val": None}


def searched():
    """Only the run that saved it had a search's result."""

    def as_if_searched(trainer):
        Coordinator.of(trainer).choice = PeakChoice() if trainer.ckpt_path else PeakChoice("search", 0.25)

    return [ScheduleCallback(Linear()), on("on_fit_start", as_if_searched)], {"max_epochs": 4}


def searched_by_itself():
    model = Toy(metric=lambda module: 1 + math.log(-module.weights[0][0].item() / 0.3) ** 2)
    return [ScheduleCallback(Linear(), peak=AutoPeak(cost=120))], {"model": model, "max_epochs": 4}


def recovered_on_evidence():
    """It is saved after a skip, a rise that was cleared and a rewind, and before the next rewind."""
    model = Harmed({40: 50, 70: 500}, gradient={3: math.nan}, loss=dict.fromkeys(range(12, 20), 5.0))
    return [ScheduleCallback(Linear()), every_16()], {"model": model, "max_epochs": 20, "val": None}


def best_weights_due():
    """It is saved when the best weights are due to come back, and has a frozen weight."""
    model = Toy(metric=lambda module: abs(module.weights[0][0].item() + 4))
    model.weights[2].requires_grad_(False)
    rule = ScheduleCallback(plateau=Plateau(factor=0.25, patience=0, restore_best=True))
    return [rule, Checkpoint()], {"model": model, "max_epochs": 5, "enable_checkpointing": True}


def scaled_by_a_file():
    """The file holds a factor that a later call has replaced."""
    Path("scale.txt").write_text("0.5\n")
    os.utime("scale.txt", (0, 0))
    rule = ScheduleCallback(Linear(), scale_file="scale.txt")
    return [rule, at_step(2, lambda trainer: rule.set_scale(0.1))], {"max_epochs": 4}


def chosen_for_early_stopping():
    """It is saved within the cooldown at the stop."""
    return [AutoLR(peak=0.5), EarlyStopping("val_loss", patience=3)], {"max_epochs": 10}


def chosen_for_its_scheduler():
    model = Stock(partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5))
    return [AutoLR(peak=0.25)], {"model": model, "max_epochs": 4}


class Combined(Toy):
    def configure_optimizers(self):
        self.parts = [torch.optim.SGD([weight], lr=1.0) for weight in self.weights[:2]]
        return recording(CombinedOptimizer)(*self.parts)


def searched_by_parts():
    def miss(module):
        pairs = zip(module.weights, (-4, -0.25), strict=False)
        return 1 + sum(math.log(weight[0].item() / best) ** 2 for weight, best in pairs)

    return [ScheduleCallback(Linear(), peak=AutoPeak(cost=700))], {"model": Combined(metric=miss), "max_epochs": 4}


def in_doubt():
    """It is saved when the weights have been wrecked, and before the rewind."""
    return [ScheduleCallback(Linear()), every_16()], {"model": Harmed({40: 50}), "max_epochs": 15, "val": None}


def averaged():
    swa = StochasticWeightAveraging(0.1, swa_epoch_start=2, annealing_epochs=2, annealing_strategy="linear")
    return [ScheduleCallback(Linear()), swa], {"max_epochs": 4}


def harmonic(step, total):
    return 1 / (1 + step)


def from_table(table):
    return Function(lambda step, total: table[step % len(table)])


class PaddleSteps(paddle.LearningRateDecay):
    def step(self):
        return 0.6 / self.step_num


class PaddleEpochs(paddle.LearningRateEpochDecay):
    def get_lr(self):
        return self.base_lr / 2**self.epoch_num


FAIRSEQ = fairseq.ReduceLROnPlateauLRScheduleConfig([0.5], lr_shrink=0.5, warmup_updates=2)
DROP_INS = {
    "detectron_multistep": partial(detectron.WarmupMultiStepLR, milestones=[5, 12]),
    "detectron_exponential": partial(detectron.WarmupExponentialLR, gamma=0.9),
    "detectron_cosine": partial(detectron.WarmupCosineAnnealingLR, max_iters=16, delay_iters=4, eta_min_lr=0.01),
    "transformers_constant": transformers.ConstantLRSchedule,
    "transformers_warmup": partial(transformers.WarmupConstantSchedule, warmup_steps=12),
    "transformers_linear": partial(transformers.WarmupLinearSchedule, warmup_steps=2, t_total=16),
    "transformers_cosine": partial(transformers.WarmupCosineSchedule, warmup_steps=2, t_total=16),
    "transformers_restarts": partial(
        transformers.WarmupCosineWithHardRestartsSchedule, warmup_steps=2, t_total=16, cycles=2
    ),
    "timm": partial(
        timm.CosineLRScheduler, t_initial=4, t_mul=2, warmup_t=2, lr_min=0.01, noise_range_t=11, t_in_epochs=False
    ),
    "fairseq": partial(fairseq.ReduceLROnPlateauLRSchedule, FAIRSEQ),
}
TWO_GROUPS = partial(Toy, {"a": 1.0, "b": 0.1})
TEN_STEPS = Case(5, rules({"schedule": Linear(warmup="20%")}, max_steps=10))

GOING_BACK = Plateau(factor=0.5, patience=0, window=2, max_cuts=2, restore_best=True)

CHECKPOINTS = {
    "chosen_for_early_stopping": Case(17, chosen_for_early_stopping),
    "chosen_for_its_scheduler": Case(6, chosen_for_its_scheduler),
    "searched_by_parts": Case(5, searched_by_parts),
    "in_doubt": Case(45, in_doubt),
    "recovered": Case(20, recovered),
    "searched": Case(5, searched),
    "searched_by_itself": Case(5, searched_by_itself),
    "recovered_on_evidence": Case(50, recovered_on_evidence),
    "best_weights_due": Case(8, best_weights_due, hook="on_validation_end"),
    "scaled_by_a_file": Case(5, scaled_by_a_file),
    "best_weights": Case(9, rules({"plateau": GOING_BACK}, max_epochs=9)),
    "cooldown_by_steps": Case(6, requested_cooldown),
    "cooldown_by_deadline": Case(7, deadline),
    "smoothed_change": Case(7, rules({"schedule": Cosine(warmup="20%"), "on_change": "smooth"}), TEN_STEPS),
    "kept_warmup": Case(7, rules({"schedule": Linear(warmup="20%")}), TEN_STEPS),
    "late_groups": Case(5, rules({"schedule": Linear(), "new_group_warmup": 4}, model=Growing)),
    "several_rules": Case(
        9, rules({"schedule": Linear(), "groups": "a"}, {"plateau": HALVING, "groups": [1]}, model=TWO_GROUPS)
    ),
    "other_hyperparameters": Case(
        5,
        rules(
            {"schedule": Cosine(end_value=0.4), "hyperparameter": "weight_decay"},
            {"schedule": Linear(end_value=0.8), "hyperparameter": "momentum"},
            model=Adaptive,
        ),
    ),
    "helper": Case(9, rules(model=Helped)),
    "helper_for_two_optimizers": Case(10, rules(model=ManualHelped)),
    "epoch_interval": Case(
        7, rules({"schedule": Exponential(0.9), "interval": "epoch", "plateau": HALVING}, val_check_interval=2)
    ),
    "manual_by_batches": Case(10, rules({"schedule": Linear()}, model=Manual)),
    "manual_by_global_step": Case(10, rules({"schedule": Linear()}, model=Manual, max_epochs=None, max_steps=24)),
    "swa": Case(8, averaged, hook="on_train_epoch_end"),
    "due_validation": Case(8, rules({"plateau": HALVING})),
    "function": Case(5, rules({"schedule": Function(harmonic, warmup=2)})),
    "closure": Case(5, rules({"schedule": from_table([1.0, 0.5, 0.25])})),
    "hparams": Case(9, rules(model=partial(Configured, Cosine(warmup="1ep") * Function(harmonic), HALVING))),
    "budget": Case(5, rules({"schedule": Cosine(warmup=2), "budget": "16 samples"}, max_epochs=-1)),
    "cooldown_on_a_budget": Case(6, cooldown_on_a_budget),
    "scaled": Case(5, scaled),
    "restarted": Case(7, rules({"schedule": Linear(warmup=4), "on_change": "restart"}), TEN_STEPS),
    "stock_scheduler": Case(5, rules({"schedule": partial(torch.optim.lr_scheduler.StepLR, step_size=3)})),
    "paddle_steps": Case(5, rules({"schedule": PaddleSteps(begin=1)}, model=TWO_GROUPS)),
    "paddle_epochs": Case(5, rules({"schedule": PaddleEpochs(0.5)})),
} | {
    name: Case(9, rules({"schedule": factory, "plateau": Plateau() if name == "fairseq" else None}, model=TWO_GROUPS))
    for name, factory in DROP_INS.items()
}
SCHEDULERS = DROP_INS | {
    "scheduled_lr": partial(ScheduledLR, schedule=Cosine(warmup=2), total_steps=16, plateau=HALVING),
}
CONFIGS = {
    "chain": [
        "--schedule=Chain",
        "--schedule.schedules=[{class_path: Constant, init_args: {warmup: 2, length: 4}}, {class_path: Cosine}]",
        "--plateau.patience=0",
    ],
    "one_cycle": ["--schedule=OneCycle", "--cooldown.length=2", "--schedule_options.on_change=smooth"],
    "wsd_by_epoch": ["--schedule=WSD", "--schedule.decay=50%", "--schedule_options.interval=epoch"],
    "budget": ["--schedule=Linear", "--schedule_options.budget=12 samples"],
    "drop_in": ["--schedule=WarmupMultiStepLR", "--schedule.milestones=[3,6]"],
}


def train(case, *callbacks, ckpt=None):
    """The Trainer, and for each optimizer and update the scheduled values of every group."""
    own, options = case.program()
    with mock.patch("lightning.pytorch.callbacks.timer.time", Minutes):
        trainer = fit(*own, *callbacks, ckpt=ckpt, **{"enable_checkpointing": bool(callbacks)} | options)
    return trainer, [
        [[[g["lr"], g["weight_decay"], *g.get("betas", ())] for g in groups] for groups in optimizer.used]
        for optimizer in trainer.optimizers
    ]


def events_of(trainer):
    rules = [callback for callback in trainer.callbacks if isinstance(callback, ScheduleCallback)]
    return [[[event["kind"], event["step"]] for event in rule.events] for rule in rules]


def drive(scheduler, steps):
    """The rates in a plain loop, with a flat metric every fourth step."""
    rates = []
    for step in steps:
        rates.append(current(scheduler.optimizer))
        if hasattr(scheduler, "step_update"):
            scheduler.step_update(step + 1)
        else:
            scheduler.step()
        if step % 4 == 3 and type(scheduler) is ScheduledLR:
            scheduler.observe(1.0)
        elif step % 4 == 3 and isinstance(scheduler, fairseq.ReduceLROnPlateauLRSchedule):
            scheduler.step(step // 4, 1.0)
    return rates


def write_checkpoint(case, path):
    """What the run that saved it went on to do."""
    done = []

    def save(self, trainer, *args):
        if trainer.global_step == case.step:
            trainer.save_checkpoint(path)
            done.extend(len(optimizer.used) for optimizer in trainer.optimizers)

    earlier = None if case.earlier is None else path.with_suffix(".earlier")
    if earlier:
        write_checkpoint(case.earlier, earlier)
    trainer, updates = train(case, type("Saver", (Checkpoint,), {case.hook: save})(), ckpt=earlier)
    if earlier:
        earlier.unlink()
    return {"updates": [own[count:] for own, count in zip(updates, done, strict=True)], "events": events_of(trainer)}


def write_state(factory, path):
    scheduler = factory(plain_optimizer(1.0, 0.1))
    drive(scheduler, range(9))
    torch.save(scheduler.state_dict(), path)
    return drive(scheduler, range(9, 16))


class WithData(Toy):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader(4)

    def val_dataloader(self):
        return loader(1)


def run_cli(*flags):
    trainer = QUIET | {"enable_checkpointing": False, "max_epochs": 4}
    return ScheduleCLI(WithData, args=["fit", *flags], trainer_defaults=trainer, save_config_callback=None)


def write_config(flags, path):
    """Only this library's sections, since the Trainer's depend on Lightning's version."""
    cli = run_cli(*flags)
    saved = yaml.safe_load(cli.parser.dump(cli.config, skip_none=False))["fit"]
    path.write_text(yaml.dump({key: saved[key] for key in ("schedule", "plateau", "cooldown", "schedule_options")}))
    return used(cli.trainer.optimizers[0])


def freeze(folder, names):
    record = folder / "expected.json"
    expected = json.loads(record.read_text()) if record.exists() else {}
    kinds = (".ckpt", CHECKPOINTS, write_checkpoint), (".pt", SCHEDULERS, write_state), (".yaml", CONFIGS, write_config)
    for suffix, named, write in kinds:
        for name, case in named.items():
            if name + suffix not in expected and name in names:
                expected[name + suffix] = write(case, folder / (name + suffix))
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in expected.items())
    record.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from tests.frozen import cases  # Functions are saved under their module's name, which must not be __main__.

    warnings.simplefilter("ignore")
    cases.freeze(Path(sys.argv[1]), sys.argv[2:])
