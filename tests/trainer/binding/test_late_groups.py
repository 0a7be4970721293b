"""Groups that join because a layer is unfrozen."""

from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.plugins.precision import MixedPrecision
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from lightning_lr import Constant, Linear, Plateau, ScheduleCallback, param_groups
from tests.harness import SGD, at_step, close, every_step, fit, used


class Parts(LightningModule):
    """Each gradient is 1."""

    def __init__(self, rate=1.0):
        super().__init__()
        self.body, self.head, self.rate = nn.Linear(1, 1), nn.Linear(1, 1), rate
        self.body.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return sum(parameter.sum() for parameter in self.parameters())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        return SGD([{"name": "head", "params": self.head.parameters()}], lr=self.rate)


class Unfreezing(BaseFinetuning):
    def __init__(self, epoch, **options):
        super().__init__()
        self.epoch, self.options = epoch, options

    def freeze_before_training(self, module):
        pass

    def finetune_function(self, module, epoch, optimizer):
        if epoch == self.epoch:
            self.unfreeze_and_add_param_group(module.body, optimizer, **self.options)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 0.025), ({"initial_denom_lr": 2}, 0.125), ({"lr": 0.025}, 0.00625)]
)
@pytest.mark.parametrize(("own", "peak"), [(1.0, None), (0.1, 1.0), (torch.tensor(1.0, dtype=torch.float64), None)])
def test_a_group_with_no_rate_keeps_its_ratio_to_the_first(options, expected, own, peak):
    def run(*callbacks, **resume):
        rule = ScheduleCallback(plateau=Plateau(factor=0.5, patience=0), peak=peak)
        model = Parts(own.clone() if torch.is_tensor(own) else own)
        (optimizer,) = fit(rule, Unfreezing(3, **options), *callbacks, model=model, max_epochs=4, **resume).optimizers
        return [used(optimizer, group)[-1] for group in (0, 1)]

    expected = [0.25, expected / own if "lr" in options and peak else expected]
    assert run(every_step()) == close(expected)
    assert (
        run(ckpt="steps/step=6.ckpt")
        == run(ckpt="steps/step=12.ckpt")
        == run(ckpt="steps/step=14.ckpt")
        == close(expected)
    )


def test_also_at_the_start_of_a_warmup():
    finetuning = Unfreezing(0)
    trainer = fit(ScheduleCallback(Constant(warmup=2)), finetuning, every_step(), model=Parts(), max_steps=4)
    assert used(trainer.optimizers[0], 1) == close([0, 0.05, 0.1, 0.1])
    assert "finetune_function" not in vars(finetuning)
    rule = ScheduleCallback(Constant(warmup=2))
    (optimizer,) = fit(rule, Unfreezing(0), model=Parts(), max_steps=4, ckpt="steps/step=3.ckpt").optimizers
    assert used(optimizer, 0) + used(optimizer, 1) == close([1, 0.1])


class Grouped(Parts):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def on_train_epoch_start(self):
        if self.hook == "epoch" and self.current_epoch == 1:
            self.body.requires_grad_(True)

    def training_step(self, batch, batch_idx):
        if self.hook == "step" and self.global_step == 4:
            self.body.requires_grad_(True)
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return SGD(param_groups(self, 1.0, weight_decay=0.1, layer_decay=0.5, blocks=["body"]))


@pytest.mark.parametrize("hook", ["epoch", "step"])
def test_a_layer_that_is_unfrozen_after_param_groups_joins(hook):
    def run(*callbacks, **options):
        torch.manual_seed(0)
        model = Grouped(hook)
        (optimizer,) = fit(ScheduleCallback(Linear()), *callbacks, model=model, max_epochs=2, **options).optimizers
        late = [(group["name"], group["weight_decay"]) for group in optimizer.param_groups[2:]]
        return late, used(optimizer, 3)[-2:], model.body.bias.item()

    torch.manual_seed(0)
    bias = Parts().body.bias.item() - (0.25 + 0.1875 + 0.125 + 0.0625)
    expected = [("block_0", 0.1), ("block_0_no_decay", 0)], [0.125, 0.0625], pytest.approx(bias)
    assert run(every_step()) == expected
    assert [run(ckpt=f"steps/step={step}.ckpt") for step in (3, 4, 6)] == [expected] * 3


@pytest.mark.parametrize("accumulation", [1, 2])
def test_its_first_gradient_is_unscaled(accumulation):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    model = Grouped("step")
    before = model.body.bias.item()
    fit(ScheduleCallback(), model=model, max_steps=5, plugins=[plugin], accumulate_grad_batches=accumulation)
    assert model.body.bias.item() == pytest.approx(before - 0.5)


@pytest.mark.parametrize("typed", ["haed", "Head", "heads"])
def test_a_misspelt_group_beside_an_unowned_one_is_refused(typed):
    with pytest.raises(ValueError, match="no rule sets the group 'head'"):
        fit(ScheduleCallback(groups=typed), model=Parts(), max_steps=1)
    with pytest.warns(UserWarning, match="never appeared"):
        fit(ScheduleCallback(groups=typed), ScheduleCallback(groups="head"), model=Parts(), max_steps=1)


class Replaced(Grouped):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [LambdaLR(optimizer, lambda step: 0.01)]


@pytest.mark.parametrize(("model", "options"), [(Replaced, {"replace_scheduler": True}), (Grouped, {"peak": 0.01})])
def test_an_unfrozen_layer_keeps_its_ratio_whatever_set_the_peak(model, options):
    (optimizer,) = fit(ScheduleCallback(**options), model=model("epoch"), max_epochs=2).optimizers
    assert [used(optimizer, group)[-1] for group in (0, 2)] == close([0.01, 0.005])


def test_also_under_absolute_rates():
    rule = ScheduleCallback(partial(OneCycleLR, max_lr=0.01, total_steps=8))
    (optimizer,) = fit(rule, model=Grouped("epoch"), max_epochs=2).optimizers
    assert used(optimizer, 2) == close([rate / 2 for rate in used(optimizer)[4:]])


def test_the_default_rate_of_a_late_group_follows_the_dropped_scheduler():
    class Model(Parts):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [LambdaLR(optimizer, lambda step: 0.01)]

    model = Model()
    adding = at_step(1, lambda trainer: trainer.optimizers[0].add_param_group({"params": model.body.parameters()}))
    (optimizer,) = fit(ScheduleCallback(replace_scheduler=True), adding, model=model, max_steps=2).optimizers
    assert used(optimizer, 1) == close([0.01])


def test_a_layer_that_was_unfrozen_just_before_the_checkpoint_joins():
    def run(**options):
        model = Grouped(None)
        thawing = at_step(4, lambda _: model.body.requires_grad_(True), "on_train_epoch_end")
        saver = ModelCheckpoint("epochs", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        (optimizer,) = fit(ScheduleCallback(), thawing, saver, model=model, max_epochs=2, **options).optimizers
        return used(optimizer, 2)

    assert run() == run(ckpt="epochs/epoch=0.ckpt") == [0.5] * 4
