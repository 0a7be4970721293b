"""Random modules, callbacks and data hold the three properties of a search: it runs, is faithful, leaves no trace."""

import os
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, callbacks, seed_everything
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from lightning_lr import AutoPeak, DivergenceRecovery, Linear, Plateau, ScheduleCallback, in_trial
from tests.harness import trainer_with

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:lightning_lr")]

CASES = int(os.environ.get("FUZZ_CASES", "200")) // 10
ROWS = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")


def sample(row):
    return torch.tensor(row), torch.tensor(row.sum(keepdims=True))


class Rows(Dataset):
    """It closes what it holds when it is dropped, and may add noise from a generator deep within it."""

    def __init__(self, is_noisy=False):
        self.file = open(os.devnull)  # noqa: SIM115
        self.transform = {"steps": [[np.random.default_rng(1)]]} if is_noisy else None

    def __del__(self):
        self.file.close()

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        assert not self.file.closed
        noise = 0 if self.transform is None else np.float32(self.transform["steps"][0][0].normal() / 10)
        return sample(ROWS[index] + noise)


class Stream(IterableDataset):
    def __init__(self):
        self.order, self.generator = list(range(len(ROWS))), random.Random(0)

    def __iter__(self):
        self.generator.shuffle(self.order)
        return (sample(ROWS[index]) for index in self.order)


class InPlace(Sampler):
    def __init__(self):
        self.order, self.generator = np.arange(len(ROWS)), np.random.default_rng(0)

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        self.generator.shuffle(self.order)
        return iter(self.order)


LOADERS = {
    "plain": lambda: DataLoader(Rows(), 4),
    "shuffled": lambda: DataLoader(Rows(is_noisy=True), 4, shuffle=True),
    "seeded": lambda: DataLoader(Rows(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "in place": lambda: DataLoader(Rows(), 4, sampler=InPlace()),
    "stream": lambda: DataLoader(Stream(), 4),
    "ready batches": lambda: DataLoader(list(DataLoader(Rows(), 4)), None),
}


class Data(LightningDataModule):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def setup(self, stage):
        self.loaders = LOADERS[self.case["train"]](), LOADERS[self.case["val"]]()

    def train_dataloader(self):
        return self.loaders[0]

    def val_dataloader(self):
        return self.loaders[1]


class Model(LightningModule):
    seen = None  # For each fit: its peak, its epoch at each step, and its last weights.

    def __init__(self, case):
        super().__init__()
        self.case, self.outputs = case, []
        self.backbone = nn.Sequential(nn.LazyLinear(4) if case["lazy"] else nn.Linear(3, 4), nn.Dropout(0.1))
        self.head = nn.Linear(4, 1)
        self.automatic_optimization = not case["manual"]
        self.special = {id(self.head.bias)}
        if case["hook"] == "init":
            self.add_hook()

    def add_hook(self):
        self.head.weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", weight.grad / 2))

    def on_train_start(self):
        self.seen.append({"is_trial": in_trial(self.trainer), "epochs": {}})
        self.number = len(self.seen) - 1

    def training_step(self, batch):
        self.seen[self.number]["epochs"][self.global_step] = self.current_epoch
        loss = (self.head(self.backbone(batch[0])) - batch[1]).square().mean()
        if self.case["manual"]:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def on_train_batch_end(self, *_):
        self.seen[self.number]["weights"] = [each.tolist() for each in self.parameters()]

    def validation_step(self, batch):
        self.outputs.append((self.head(self.backbone(batch[0])) - batch[1]).square())

    def on_validation_epoch_end(self):
        errors = torch.cat(self.outputs)
        self.outputs.clear()
        if self.case["gathers"] and not self.trainer.sanity_checking:
            errors = errors + torch.zeros(len(ROWS), 1)  # As a comparison with stored labels does.
        self.log("val_loss", errors.mean())

    def on_train_epoch_end(self):
        self.latest = float(self.trainer.callback_metrics["val_loss"])

    def configure_optimizers(self):
        if self.case["hook"] == "configure_optimizers":
            self.add_hook()
        if self.case["estimates"]:
            assert self.trainer.estimated_stepping_batches
        trained = [each for each in self.parameters() if each.requires_grad]
        special, others = ([each for each in trained if (id(each) in self.special) == it] for it in (True, False))
        return torch.optim.SGD([{"params": others}, {"params": special, "lr": 0.003}], lr=0.01, momentum=0.5)


class Scaling(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.head.bias.grad *= 0.25


class LateFreeze(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.head.bias.requires_grad_(False)


def halve(gradient):
    gradient.data /= 2


class Hidden(Callback):
    """Only the first step shows what it does."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        halve(module.head.weight.grad)


class Watcher(Callback):
    seen = None

    def on_train_batch_end(self, trainer, module, *_):
        self.seen.append(in_trial(trainer))


CALLBACKS = {
    "scaling": Scaling,
    "late": LateFreeze,
    "hidden": Hidden,
    "thaw": lambda: callbacks.BackboneFinetuning(1),
    "recovery": DivergenceRecovery,
    "average": getattr(callbacks, "WeightAveraging", Callback),
}


def draw(seed):
    generator = random.Random(seed)
    case = {name: generator.random() < 0.3 for name in ("lazy", "manual", "gathers", "estimates", "module", "plateau")}
    case |= {name: generator.choice(list(LOADERS)) for name in ("train", "val")}
    case["callbacks"] = [name for name in CALLBACKS if generator.random() < 0.3]
    case["hook"] = generator.choice([None, "init", "configure_optimizers"])
    case["lazy"] &= not {"thaw", "average"} & set(case["callbacks"])
    if {"late", "scaling"} <= set(case["callbacks"]):
        case["callbacks"].remove("scaling")
    case["options"] = {
        "max_epochs": 3,
        "max_steps": 12 if case["train"] == "stream" else -1,
        "num_sanity_val_steps": generator.choice([0, 1]) or int(case["lazy"]),
        "accumulate_grad_batches": 1 if case["manual"] or case["train"] == "stream" else generator.choice([1, 2]),
    }
    return case


def run(case, peak):
    seed_everything(0, verbose=False)
    Model.seen, Watcher.seen = [], []
    plateau = Plateau(patience=0, threshold=0.5) if case["plateau"] else None
    rule, model = ScheduleCallback(Linear(), peak=peak, plateau=plateau), Model(case)
    trainer = trainer_with(rule, Watcher(), *(CALLBACKS[name]() for name in case["callbacks"]), **case["options"])
    trainer.fit(model, *([Data(case)] if case["module"] else [LOADERS[case[name]]() for name in ("train", "val")]))
    assert set(Watcher.seen) == {False}
    trials = [each for each in Model.seen if each["is_trial"] and "weights" in each]
    (real,) = [each for each in Model.seen if not each["is_trial"]]
    return rule.peak_search, trials, real | {"next draw": torch.rand(1).item()}


@pytest.mark.parametrize("seed", range(CASES))
def test_the_three_properties(seed, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    case = draw(seed)
    is_long = seed % 2
    search, trials, real = run(case, AutoPeak(cost=1000 if is_long else 90))
    assert [warning for warning in search.warnings if "No result" in warning and "untrained" not in warning] == []
    assert not any("first step" in warning for warning in search.warnings)
    assert run(case, search.peak)[2] == real

    if is_long:
        steps = len(real["epochs"])
        finished = [each for each in search.trials if each.steps == steps and each.score is not None]
        whole = min(finished, key=lambda each: each.score)  # Recovery would rewind a run at the worst.
        assert run(case, whole.peak)[2]["weights"] in [each["weights"] for each in trials], case
    elif case["train"] != "stream":
        shortened = max((each["epochs"] for each in trials), key=len)
        assert shortened == {step: 3 * step // len(shortened) for step in range(len(shortened))}
