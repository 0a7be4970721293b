"""Random Trainers, loaders, rules and interruptions. Any difference from the oracle that is not told fails.

`FUZZ_CASES` sets how many there are. Each is fixed by its number.
"""

import math
import os
import random
import warnings

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, GradientAccumulationScheduler
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_lr as lr
from tests.fuzz import oracle
from tests.harness import LIGHTNING, Stream, Toy, close, fit, loader, printed, told, used

pytestmark = pytest.mark.slow

HOOKS = [name for name in dir(Callback) if name.startswith(("on_train", "on_validation", "on_before", "on_after"))]
SAVING_HOOKS = [name for name in HOOKS if name not in ("on_train_start", "on_train_end")]
WITHIN_A_BATCH = ["on_train_batch_start", *(name for name in HOOKS if name.startswith(("on_before", "on_after")))]
FORESEEABLE = ["sized", "limited", *(["stateful"] if LIGHTNING.release >= (2, 5) else [])]
UNFORESEEABLE = ["stream", "short stream", "changing"]


def draw(seed):
    choose = random.Random(seed).choice
    data = choose(FORESEEABLE * 2 + UNFORESEEABLE)
    size, epochs = choose([3, 4, 6] if data == "short stream" else [2, 3, 4, 6]), choose([2, 3, 4, 5])
    steps = {"max_steps": choose([5, 8, 12, 13])}
    limits = choose(
        [{"max_epochs": epochs}, steps, {"max_epochs": epochs, **steps}, {"max_epochs": epochs, "max_steps": 99}]
    )
    warmups = [(0, ""), (0, ""), (1, ""), (2, ""), (25, "%"), (1, "ep")]
    rule = {
        "curve": choose(["Constant", "Linear", "Linear", "Cosine", "Exponential", "Step"]),
        "warmup": choose(warmups),
        "interval": choose(["step", "step", "epoch"]),
        "patience": choose([None, 0, 1]),
    }
    validation = choose([{}, {}, None, {"val_check_interval": choose([1, 2])}, {"check_val_every_n_epoch": 2}])
    if validation is None:
        rule["patience"] = None
    case = {
        "data": data,
        "sizes": [choose([2, 3, 5, 8]) if data == "changing" else size for _ in range(20)],
        "accumulation": choose([{0: 1}, {0: 1}, {0: 2}, {0: 3}, {0: 1, 1: 2}, {0: 2, 2: 1}]),
        "options": limits | (validation or {}),
        "validates": validation is not None,
        "rule": rule,
        "metrics": [choose([1.0, 1.0, 0.5, 0.25, 2.0]) for _ in range(200)],
        "save": (choose(SAVING_HOOKS), choose(range(100)), choose(["first", "after", "last"])),
    }
    rule["start"] = choose([0.25, 0]) if data in FORESEEABLE else 0.25
    return case


class Model(Toy):
    def __init__(self, case):
        super().__init__(metric=lambda module: case["metrics"][module.global_step])
        self.case = case

    def train_dataloader(self):
        data, size = self.case["data"], self.case["sizes"][self.current_epoch]
        if "stream" in data:
            return DataLoader(Stream(size))
        return (StatefulDataLoader if data == "stateful" else DataLoader)(
            range(size + 2 * (data == "limited")), shuffle=True
        )

    def val_dataloader(self):
        return loader(2)


def callback_for(rule):
    number, unit = rule["warmup"]
    warmup = {"warmup": f"{number}{unit}", "start_factor": rule["start"]} if number else {}
    own = {"Exponential": {"gamma": 0.9}, "Step": {"gamma": 0.5, "every": "1ep"}}.get(rule["curve"], {})
    plateau = None if rule["patience"] is None else lr.Plateau(factor=0.5, patience=rule["patience"])
    return lr.ScheduleCallback(getattr(lr, rule["curve"])(**own, **warmup), interval=rule["interval"], plateau=plateau)


class Run:
    """One fit, with all that an observer saw of it. `save_at` counts the calls of the case's saving hook."""

    def __init__(self, case, *, with_rule=True, save_at=None, ckpt=None):
        self.hooks, self.trace, self.saved_step = [], [], None
        hook, _, place = case["save"]
        calls = iter(range(10**6))

        def save(_, trainer, *args, **kwargs):
            if next(calls) == save_at:
                trainer.save_checkpoint("saved.ckpt")
                self.saved_step = trainer.global_step

        saver = type("Saver", (Checkpoint if place == "last" else Callback,), {hook: save})()
        observer = type("Observer", (Callback,), {name: self.observer(name) for name in HOOKS})()
        callbacks = [callback_for(case["rule"])] if with_rule else []
        callbacks.insert(0 if place == "first" else 1, saver)
        options = case["options"] | {
            "limit_val_batches": 2 * case["validates"],
            "enable_checkpointing": place == "last",
        }
        if len(case["accumulation"]) > 1:
            callbacks.append(GradientAccumulationScheduler(dict(case["accumulation"])))
        else:
            options["accumulate_grad_batches"] = case["accumulation"][0]
        options["limit_train_batches"] = {"limited": case["sizes"][0], "short stream": 8}.get(case["data"])
        options["reload_dataloaders_every_n_epochs"] = int(case["data"] == "changing")
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught, printed() as self.lines:
            warnings.simplefilter("always")
            trainer = fit(*callbacks, observer, model=Model(case), batches=None, val=None, ckpt=ckpt, **options)
        self.warnings, self.rates = told(caught), used(trainer.optimizers[0])
        self.random_state = torch.get_rng_state().tolist()

    def observer(self, name):
        def hook(_, trainer, module, *args, **kwargs):
            batch = args[0].tolist() if name == "on_train_batch_start" else None
            self.hooks.append((name, trainer.current_epoch, trainer.global_step, batch))
            if name == "on_before_optimizer_step":
                self.trace.append(("update", trainer.current_epoch))
            if name == "on_validation_end":
                self.trace.append(("reading", float(trainer.callback_metrics["val_loss"])))

        return hook

    def told(self, *words):
        return any(word in warning for warning in self.warnings + self.lines for word in words)


def updates_per_epoch(case, trace):
    each = [case["accumulation"][max(e for e in case["accumulation"] if e <= epoch)] for epoch in range(20)]
    if case["data"] == "short stream" and not any(kind == "update" and epoch for kind, epoch in trace):
        return [math.ceil(8 / batches) for batches in each]  # The run ended before the stream showed its length.
    rounded = math.floor if case["data"] == "short stream" else math.ceil  # Its last batch comes as a surprise.
    return [rounded(size / batches) for size, batches in zip(case["sizes"], each, strict=True)]


@pytest.mark.timeout(30)
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_CASES", "50"))))
def test_a_random_run(seed):
    case = draw(seed)
    rule, foreseeable = case["rule"], case["data"] in FORESEEABLE
    bare = Run(case, with_rule=False)
    hook, position, _ = case["save"]
    occasions = sum(name == hook for name, *_ in bare.hooks)
    try:
        whole = Run(case, save_at=position % occasions if occasions else None)
    except ValueError as error:
        assert case["data"] == "stream", error  # noqa: PT017 (only a run of unknown length may be refused)
        assert "cannot be converted to steps" in str(error)  # noqa: PT017
        return
    assert (whole.hooks, whole.random_state) == (bare.hooks, bare.random_state)

    if not whole.told("differed from its plan"):
        # A stream that max_steps ends in its first epoch never shows that the run has fewer epochs than max_epochs.
        ends_unseen = case["data"] == "stream" and whole.told("The run ends at epoch 0")
        planned_epochs = case["options"]["max_epochs"] if ends_unseen else None
        sizes = updates_per_epoch(case, bare.trace)
        assert whole.rates == close(oracle.expected_rates(rule, bare.trace, sizes, planned_epochs))
    else:
        assert not foreseeable
        if rule["warmup"][0] == 0:
            assert whole.rates == sorted(whole.rates, reverse=True)

    if whole.saved_step is not None:
        resumed = Run(case, ckpt="saved.ckpt")
        if resumed.rates != whole.rates[whole.saved_step :]:
            # Lightning starts a stream again. A stateful loader loses the batch in which it was saved, as may 2.4.
            may_lose_a_batch = case["data"] == "stateful" or LIGHTNING.release < (2, 5)
            assert "stream" in case["data"] or (may_lose_a_batch and hook in WITHIN_A_BATCH)
            assert resumed.told("differed from its plan") or same_curve(case, whole, resumed)
        elif foreseeable and not (case["data"] == "stateful" and hook in WITHIN_A_BATCH):
            assert set(resumed.warnings) <= set(whole.warnings)


def same_curve(case, whole, resumed):
    """Whether the resumed run follows the oracle on the course that it really took."""
    if case["rule"]["interval"] == "epoch" and whole.saved_step == len(whole.rates) and resumed.rates:
        return set(resumed.rates) == {whole.rates[-1]}  # A stream's last epoch once more, at that epoch's rate.
    updates = [index for index, entry in enumerate(whole.trace) if entry[0] == "update"]
    before = whole.trace[: updates[whole.saved_step]] if whole.saved_step < len(updates) else whole.trace
    if case["rule"]["patience"] is not None:  # Which readings were counted cannot be seen from outside.
        scales = {
            round(math.log2(rate / plain), 9) % 1
            for rate, plain in zip(resumed.rates, plain_rates(case, before, resumed), strict=True)
            if plain
        }
        return scales <= {0}
    return resumed.rates == close(plain_rates(case, before, resumed))


def plain_rates(case, before, resumed):
    trace = before + resumed.trace
    epochs = [entry[1] for entry in trace if entry[0] == "update"]
    sizes = [max(epochs.count(epoch), 1) for epoch in range(epochs[-1])] + updates_per_epoch(case, trace)[epochs[-1] :]
    rates = oracle.expected_rates(case["rule"] | {"patience": None}, trace, sizes)
    return rates[len(rates) - len(resumed.rates) :]
