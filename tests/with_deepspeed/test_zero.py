"""The real DeepSpeed, on the CPU and one rank. `make test-deepspeed` runs these."""

import importlib

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lightning_lr import (
    AutoLR,
    Cooldown,
    DivergenceRecovery,
    Linear,
    Plateau,
    ScheduleCallback,
    find_peak,
    param_groups,
    with_schedule,
)
from tests.harness import at_step, every_step, fit, loader, trainer_with

deepspeed = pytest.importorskip("deepspeed")

FALL = [1 - step / 8 for step in range(8)]
STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


@pytest.fixture(autouse=True)
def _without_gpus(monkeypatch):
    monkeypatch.setattr(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
    monkeypatch.setattr("lightning.pytorch.strategies.deepspeed._validate_device_index_selection", lambda devices: None)


class OnCPU(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment

    def __init__(self, stage, **config):
        config |= {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": 1}
        super().__init__(config=config | {"zero_allow_untested_optimizer": True}, process_group_backend="gloo")

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        engine, wrapper, *_ = deepspeed.initialize(
            config=self.config, model=model, optimizer=optimizer, lr_scheduler=lr_scheduler, dist_init_required=False
        )
        return engine, wrapper


class Model(LightningModule):
    """The gradient of its output is 1, so the output falls by the rate that each update really used."""

    def __init__(self, helper=None):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)
        self.helper = helper
        self.outputs = []

    def forward(self):
        return self.layer(torch.ones(1, 1)).sum()

    def training_step(self, batch):
        self.outputs.append((loss := self()).item())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", 1.0, batch_size=1)

    def on_train_end(self):
        with torch.no_grad():
            self.outputs.append(self().item())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        return with_schedule(self, optimizer, self.helper) if self.helper else optimizer


def rates(stage, *callbacks, helper=None, **options):
    model = Model(helper)
    fit(*callbacks, model=model, batches=2, val=1, strategy=OnCPU(stage), devices=1, **options)
    return pytest.approx((-torch.tensor(model.outputs).diff()).tolist(), abs=1e-5)


def steered():
    rule = ScheduleCallback(budget="20 samples", cooldown=Cooldown("2 samples", shape="linear"))
    return [rule, at_step(2, lambda _: rule.set_scale(0.5)), at_step(5, lambda _: rule.start_cooldown())]


CASES = {
    "a schedule": (lambda: [ScheduleCallback(Linear())], {"max_steps": 8}, FALL),
    "the helper": (list, {"max_steps": 8, "helper": Linear()}, FALL),
    "a plateau": (
        lambda: [ScheduleCallback(plateau=Plateau(factor=0.5, patience=0))],
        {"max_steps": 8},
        [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25],
    ),
    "a budget, a scale and a cooldown": (steered, {"max_epochs": 99}, [1, 1, 0.5, 0.5, 0.5, 0.5, 0.25]),
}


@STAGES
@pytest.mark.parametrize("case", CASES)
def test_fresh_and_resumed(case, stage):
    callbacks, options, expected = CASES[case]
    assert rates(stage, *callbacks(), every_step(), **options) == expected
    assert rates(stage, *callbacks(), ckpt="steps/step=3.ckpt", **options) == expected[3:]


REFUSED = {
    "restore_best": lambda: [ScheduleCallback(plateau=Plateau(restore_best=True))],
    "DivergenceRecovery": lambda: [ScheduleCallback(), DivergenceRecovery()],
    "auto": lambda: [ScheduleCallback(peak="auto")],
}


@pytest.mark.parametrize("feature", REFUSED)
def test_what_needs_the_optimizers_state_is_refused(feature):
    with pytest.raises(ValueError, match=f"{feature}.* does not work under"):
        rates(2, *REFUSED[feature](), max_steps=4)


@STAGES
def test_autolr_keeps_its_schedule_and_says_what_it_leaves_out(stage, said):
    expected = [0, 0.5, *(1 - step / 38 for step in range(38))]
    assert rates(stage, AutoLR(), every_step(), max_steps=40) == expected
    assert any("does not work under" in line for line in said)
    assert rates(stage, AutoLR(), ckpt="steps/step=3.ckpt", max_steps=40) == expected[3:]


def test_find_peak_is_refused():
    with pytest.raises(ValueError, match="find_peak does not work under"):
        find_peak(trainer_with(ScheduleCallback(), strategy=OnCPU(2), devices=1, max_steps=4), Model(), loader(2))


def test_a_scheduler_in_its_config_is_refused():
    strategy = OnCPU(1, scheduler={"type": "WarmupLR", "params": {}})
    with pytest.raises(ValueError, match="WarmupLR"):
        fit(ScheduleCallback(Linear()), model=Model(), strategy=strategy, devices=1, max_steps=4)


def test_param_groups_sees_through_the_empty_parameters_of_stage_3():
    class Grouped(Model):
        def configure_model(self):
            self.layer = torch.nn.Linear(1, 1)

        def configure_optimizers(self):
            groups = param_groups(self, 0.1, weight_decay=0.5)
            self.sizes = {group["name"]: len(group["params"]) for group in groups}
            return torch.optim.SGD(groups)

    fit(model=(model := Grouped()), strategy=OnCPU(3), devices=1, max_steps=1)
    assert model.sizes == {"decay": 1, "no_decay": 1}
