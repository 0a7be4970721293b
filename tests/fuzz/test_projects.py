"""Random projects under `AutoLR`: their own schedulers, optimizers, stoppers, guards, edits and faults.

The run must equal the explicit line's and its own resume, and only the planted faults may move it.
"""

import math
import os
import random
import warnings

import lightning.pytorch
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

import lightning_lr
from lightning_lr import AutoLR, CombinedOptimizer
from tests.harness import close, fit, printed

pytestmark = pytest.mark.slow

AVERAGING = getattr(lightning.pytorch.callbacks, "WeightAveraging", None)
OPTIMIZERS = {
    "AdamW": lambda layers: AdamW(layers.parameters(), 0.01),
    "combined": lambda layers: CombinedOptimizer(
        SGD(layers[0].parameters(), 0.05), AdamW(layers[2].parameters(), 0.01)
    ),
    "schedule-free": lambda layers: AdamWScheduleFree(layers.parameters(), 0.01),
}
SCHEDULERS = {
    "by step": lambda each: {"scheduler": lr_scheduler.ExponentialLR(each, 0.9), "interval": "step", "frequency": 2},
    "by epoch": lambda each: {"scheduler": lr_scheduler.CosineAnnealingLR(each, 9)},
    "plateau": lambda each: {"scheduler": lr_scheduler.ReduceLROnPlateau(each, patience=0), "monitor": "val_loss"},
}


def draw(seed):
    choose = random.Random(seed).choice
    optimizer, is_manual = choose(list(OPTIMIZERS)), choose([False, False, True])
    has_no_scheduler = is_manual or optimizer == "schedule-free"
    return {
        "optimizer": optimizer,
        "manual": is_manual,
        "scheduler": None if has_no_scheduler else choose([None, *SCHEDULERS]),
        "accumulation": 1 if is_manual else choose([1, 2]),
        "precision": choose(["32-true", "bf16-mixed"]),
        "stops": choose([True, False]),
        "averaged": choose([True, False]) and AVERAGING is not None and optimizer != "schedule-free",
        "bad step": choose([None, choose(range(2, 12))]),
        "guard": choose(["none", "raises"]),
        "pruned in": choose([None, 1, 2]),
        "saved in": choose(range(3)),
    }


class Project(LightningModule):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.case, self.rates, self.automatic_optimization = case, {}, not case["manual"]

    def on_train_epoch_start(self):
        if self.current_epoch == self.case["pruned in"]:
            self.layers[0].weight.data[:4] = 0

    def training_step(self, batch, batch_idx):
        step = 4 * self.current_epoch + batch_idx // self.case["accumulation"]
        self.rates[step] = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(100 * self.current_epoch + batch_idx))
        outputs = self.layers(inputs * (math.nan if step == self.case["bad step"] else 1)).float()
        loss = -torch.distributions.Normal(outputs, 1, self.case["guard"] == "raises").log_prob(inputs[:, :1]).mean()
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch):
        self.log("val_loss", [3, 2, 2, 2][min(self.current_epoch, 3)], batch_size=1)

    def configure_optimizers(self):
        optimizer = OPTIMIZERS[self.case["optimizer"]](self.layers)
        scheduler = SCHEDULERS.get(self.case["scheduler"])
        return {"optimizer": optimizer} | ({"lr_scheduler": scheduler(optimizer)} if scheduler else {})


def run(case, *callbacks, **options):
    model = Project(case)
    more = [EarlyStopping("val_loss", patience=2)] * case["stops"] + ([AVERAGING()] if case["averaged"] else [])
    batches, accumulation = 4 * case["accumulation"], case["accumulation"]
    options |= {"max_epochs": 7, "accumulate_grad_batches": accumulation, "precision": case["precision"]}
    fit(*callbacks, *more, model=model, batches=batches, val=1, **options)
    return model.rates, [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_CASES", "20"))))
def test_a_random_project(seed):
    warnings.filterwarnings("ignore", "lightning_lr.*EarlyStopping")
    case, auto = draw(seed), AutoLR(peak=None)
    with printed() as lines:
        rates, weights = run(case, auto, ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    faults = [event["kind"] for event in auto.events if event["kind"] in ("skip", "rewind")]
    is_unseen = case["manual"] and case["guard"] == "raises"  # The module never came to step.
    assert faults == ["skip"] * (case["bad step"] is not None) or (is_unseen and not faults), case
    assert "nan" not in str(weights), case

    (code,) = [line.partition("callbacks=")[2] for line in lines if "AutoLR uses" in line]
    assert run(case, *eval(code, vars(lightning_lr))) == (rates, weights), case

    later_rates, later_weights = run(case, AutoLR(peak=None), ckpt=f"saved/epoch={case['saved in']}.ckpt")
    assert later_rates == {step: each for step, each in rates.items() if step >= 4 * (case["saved in"] + 1)}, case
    if case["optimizer"] == "schedule-free":  # Its checkpoint holds the average, and the way back is rounded.
        assert torch.allclose(torch.tensor(later_weights[0]), torch.tensor(weights[0]), atol=2e-3), case
    else:
        assert later_weights == weights, case

    if case["scheduler"]:
        stock, _ = run(case | {"bad step": None})
        assert list(rates.values())[: len(stock)] == list(map(close, stock.values())), case
