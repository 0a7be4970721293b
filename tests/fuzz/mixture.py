"""Draws a random mixture of features, and runs it with a resume from any hook."""

import math
import os
import random
import shutil
import warnings
from pathlib import Path

import lightning.pytorch
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint
from torch.utils.data import DataLoader

import lightning_lr as lr
from tests.fuzz import feature_oracle
from tests.harness import LIGHTNING, Toy, close, fit, told

AVERAGING = getattr(lightning.pytorch.callbacks, "WeightAveraging", None)
HOOKS = [name for name in dir(Callback) if name.startswith(("on_train", "on_validation", "on_before", "on_after"))]
SAVING_HOOKS = [name for name in HOOKS if name not in ("on_train_start", "on_train_end")]
if LIGHTNING.release < (2, 5):  # It may drop the batch within which it saved.
    SAVING_HOOKS = [name for name in SAVING_HOOKS if name.startswith("on_validation") or name.endswith("_end")]
# None of these excuses a rate.
EXPECTED = ("The cooldown is cut to", "never got a reading")
WITH_DROPOUT = ("The run ends worse than it began",)  # Its noise is larger than what so few steps gain.


def draw(seed):
    generator = random.Random(seed)
    choose, maybe = generator.choice, lambda: generator.random() < 0.5
    accumulation, in_epoch, epochs = choose([1, 1, 2]), choose([3, 4]), choose([4, 5])
    steps, budget = in_epoch * epochs, choose([False, False, True])
    sizes = [choose([1, 2, 3]) for _ in range(in_epoch * accumulation)]
    rules = [
        {
            "curve": choose(["Constant", "Linear", "Cosine"]),
            "warmup": choose([0, 0, 2, 3]),
            "patience": choose([None, 0, 1]),
            "restore_best": maybe(),
        }
        for _ in range(choose([1, 2]))
    ]

    def moments(*counts):
        """The hook, the step and the rule for each of a few calls."""
        return [(choose(HOOKS), choose(range(steps)), choose(range(len(rules)))) for _ in range(choose(counts))]

    return {
        "rules": rules,
        "sizes": sizes,
        "budget": budget,
        "total": sum(sizes) * epochs - choose(range(4)) if budget else steps,
        "cooldown": 4 * accumulation * 2 if budget else 4,
        "options": {
            "max_epochs": epochs + 20 * budget,
            "accumulate_grad_batches": accumulation,
            "val_check_interval": choose([1.0, 1, 2]),
        },
        "metrics": [choose([1.0, 1.0, 0.5, 0.25, 2.0]) for _ in range(200)],
        "scales": [(*moment, choose([0.5, 1, 2])) for moment in moments(0, 1, 3)],
        "files": {step: (rule, choose([0.5, 1, 2])) for _, step, rule in moments(0, 1, 3)},
        "cooldowns": moments(0, 1),
        "spoiled": {step for _, step, _ in moments(0, 1, 2)},
        "lengthen_at": choose(range(in_epoch * (epochs - 1) - 1)) if maybe() else None,
        "asks_first": maybe(),
        "save": (choose(SAVING_HOOKS), choose(range(steps)), choose(["first", "after", "last"])),
        "restart": maybe(),
        "bad_batches": {step for _, step, _ in moments(0, 1, 3)},
        "ranked": maybe(),
        "averaged": maybe() and AVERAGING is not None,
        "monitor": choose(["val_loss", "val_acc"]),
    }


class Model(Toy):
    def __init__(self, case, trace):
        super().__init__([1.0] * len(case["rules"]), lambda module: case["metrics"][module.global_step])
        self.case, self.note, self.rates = case, trace.append, {}

    def train_dataloader(self):
        return DataLoader([torch.zeros(size) for size in self.case["sizes"]], None, generator=torch.Generator())

    def val_dataloader(self):
        return DataLoader([0], generator=torch.Generator())

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (
            math.nan if self.global_step in self.case["bad_batches"] else 1
        )

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_acc", -self.metric(self), batch_size=1)

    def on_before_optimizer_step(self, optimizer):
        spoiled = self.global_step in self.case["spoiled"]
        self.note(("update", spoiled, self.global_step in self.case["bad_batches"]))
        if spoiled:
            self.weights[0].data.fill_(math.nan)

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        step = self.global_step
        super().optimizer_step(epoch, batch_idx, optimizer, closure)
        if step not in self.case["spoiled"] | self.case["bad_batches"]:
            self.rates[step] = [group["lr"] for group in optimizer.optimizer.used[-1]]


def callback_for(case, index, restart):
    rule = case["rules"][index]
    warmup = {"warmup": rule["warmup"], "start_factor": 0.25} if rule["warmup"] else {}
    plateau = {"factor": 0.5, "patience": rule["patience"], "restore_best": rule["restore_best"]}
    return lr.ScheduleCallback(
        lr.Linear(warmup=feature_oracle.RESTART_WARMUP) if restart else getattr(lr, rule["curve"])(**warmup),
        groups=[index],
        plateau=None if rule["patience"] is None else lr.Plateau(case["monitor"], **plateau),
        cooldown=lr.Cooldown(f"{case['cooldown']} {'samples' if case['budget'] else 'steps'}", shape="linear"),
        budget=lr.Budget(f"{case['total']} samples", count=case.get("count")) if case["budget"] else None,
        scale_file=f"files/{index}",
        on_change="restart" if restart else None,
    )


def in_every_hook(action, base=Callback):
    def hook(name):
        return lambda _, trainer, module, *args, **kwargs: action(name, trainer, module, args)

    return type(action.__name__, (base,), {name: hook(name) for name in HOOKS})()


class Run:
    """One fit, with all that a user did and saw in it."""

    def __init__(self, case, earlier=None, model_class=Model, **hardware):
        self.case, self.saved, self.is_lengthening = case, None, False
        self.trace = [] if earlier is None else [*earlier.saved["trace"], ("resume", earlier.saved["restart"])]
        restart = earlier is not None and earlier.saved["restart"]
        self.rules = [callback_for(case, index, restart) for index in range(len(case["rules"]))]
        place = "last" if case["restart"] else case["save"][2]
        asker = in_every_hook(self.ask)
        callbacks = [asker, *self.rules] if case["asks_first"] else [*self.rules, asker]
        if earlier is None:
            saver = in_every_hook(self.save, Checkpoint if place == "last" else Callback)
            callbacks.insert(0 if place == "first" else len(callbacks), saver)
        callbacks += [lr.DivergenceRecovery(rewind_on_loss=False)] if case["spoiled"] | case["bad_batches"] else []
        callbacks += [Checkpoint()] * case["ranked"]  # It might rank by a score, so a restore waits for it.
        callbacks[:0] = [AVERAGING()] if case["averaged"] else []
        options = case["options"] | {"enable_checkpointing": case["ranked"] or (earlier is None and place == "last")}
        if earlier is not None:
            options |= {"ckpt": "saved.ckpt", "max_epochs": earlier.saved["max_epochs"]}
        self.model = model = model_class(case, self.trace)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(in_every_hook(self.observe), *callbacks, model=model, batches=None, val=None, **options, **hardware)
        self.rates = model.rates
        expected = EXPECTED + WITH_DROPOUT * case.get("dropout", False)
        unexpected = [warning for warning in told(caught) if not any(words in warning for words in expected)]
        assert not unexpected, unexpected

    def observe(self, hook, trainer, module, args):
        weights = [weight.tolist() for weight in module.weights]
        if hook == "on_train_batch_start":
            self.trace.append(("batch_start", args[1] == 0))
        elif hook == "on_before_backward":
            self.trace.append(("forward", weights))
        elif hook == "on_train_batch_end":
            self.trace.append(("batch_end", len(args[1])))
        elif hook == "on_validation_end":
            self.trace.append(("reading", float(trainer.callback_metrics["val_loss"]), weights))

    def ask(self, hook, trainer, module, args):
        case, now = self.case, (hook, trainer.global_step)
        for *moment, index, factor in case["scales"] if hook != "on_train_end" else ():
            if tuple(moment) == now:
                self.rules[index].set_scale(factor)
                self.trace.append(("set_scale", index, factor))
        for *moment, index in case["cooldowns"] if hook != "on_train_end" else ():
            if tuple(moment) == now:
                self.rules[index].start_cooldown()
                self.trace.append(("start_cooldown", index))
        if hook == "on_train_batch_end" and trainer.global_step in case["files"]:
            index, factor = case["files"][trainer.global_step]
            if trainer.is_global_zero:
                Path(f"files/{index}").write_text(f"{factor}\n")
                os.utime(f"files/{index}", (len(self.trace),) * 2)
            self.trace.append(("write_file", index, factor))
        if hook == "on_before_backward" and args and self.is_lengthening:
            self.is_lengthening = trainer.current_epoch == self.lengthened_in
        if now == ("on_before_optimizer_step", case["lengthen_at"]) and "lengthen" not in [e[0] for e in self.trace]:
            trainer.fit_loop.max_epochs += 1
            self.is_lengthening, self.lengthened_in = True, trainer.current_epoch
            self.trace.append(("lengthen", case["total"] // case["options"]["max_epochs"] * trainer.max_epochs))

    def save(self, hook, trainer, module, args):
        # Until the run has taken up its new length, a resume with that length would be a change of plan.
        wanted, step, _ = self.case["save"]
        if hook == wanted and trainer.global_step >= step and self.saved is None and not self.is_lengthening:
            trainer.save_checkpoint("saved.ckpt")
            if trainer.is_global_zero:
                shutil.copytree("files", "saved files")
            so_far = feature_oracle.Run(self.case, self.trace)
            has_room = so_far.total - so_far.clock > (18 if self.case["budget"] else 2) and not trainer.should_stop
            restart = self.case["restart"] and has_room and not any(rule.cooldown for rule in so_far.rules)
            self.saved = {"trace": list(self.trace), "max_epochs": trainer.max_epochs, "restart": restart}

    def check(self):
        expected = feature_oracle.Run(self.case, self.trace)
        assert self.rates == {step: close(expected.rates[step]) for step in self.rates}
        assert [found for found, _ in expected.weights] == [wanted for _, wanted in expected.weights]
        cooled = any(rule.cooldown and expected.clock >= sum(rule.cooldown[1:]) for rule in expected.rules)
        assert cooled or expected.clock >= expected.total
        return expected.met


def go_back_to_saved_files():
    shutil.rmtree("files")
    shutil.copytree("saved files", "files")
