"""Chosen groups, late groups, several optimizers and other hyperparameters."""

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BackboneFinetuning, BaseFinetuning, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger

from lightning_lr import Constant, Cosine, Linear, Plateau, ScheduleCallback
from tests.harness import (
    LIGHTNING,
    SGD,
    AdamW,
    Toy,
    at_step,
    checkpoint_at,
    close,
    every_step,
    fit,
    needs_lightning,
    used,
)

NAMED = {"head": 1.0, "body": 0.5, "stem": 0.25}
JOINED = [0.05, 0.0375, 0.025, 0.0125]


def test_rules_side_by_side_each_resume_their_own_state():
    def rules():
        plateau = Plateau(factor=0.5, patience=0)
        return ScheduleCallback(Linear(), groups="head"), ScheduleCallback(plateau=plateau, groups=[1])

    path = checkpoint_at(5, *rules(), model=Toy(NAMED), batches=2, max_steps=8)
    optimizer = fit(*rules(), model=Toy(NAMED), batches=2, max_steps=8, ckpt=path).optimizers[0]
    assert [used(optimizer, i) for i in range(3)] == [[0.375, 0.25, 0.125], [0.25, 0.125, 0.125], [0.25] * 3]


def test_narrowing_a_rule_keeps_its_cuts():
    plateau = Plateau(factor=0.5, patience=0)
    path = checkpoint_at(9, ScheduleCallback(plateau=plateau), model=Toy(NAMED), max_steps=10)
    with pytest.warns(UserWarning, match="lr/body is no longer scheduled, and returns from 0.25 to its launched 0.5"):
        trainer = fit(ScheduleCallback(plateau=plateau, groups="head"), model=Toy(NAMED), max_steps=10, ckpt=path)
    assert [used(trainer.optimizers[0], group) for group in range(3)] == [[0.5], [0.5], [0.25]]


@pytest.mark.parametrize(("first", "second"), [("body", "body"), ("body", 1), (None, "body")])
def test_two_rules_on_one_value_name_the_group(first, second):
    with pytest.raises(ValueError, match="Two rules set the lr of group 'body'"):
        fit(ScheduleCallback(groups=first), ScheduleCallback(Linear(), groups=second), model=Toy(NAMED), max_steps=1)


def test_unknown_names_and_indices():
    with pytest.raises(ValueError, match="'haed', but the groups are head, body, stem. Did you mean 'head'"):
        fit(ScheduleCallback(groups="haed"), model=Toy(NAMED), max_steps=1)
    with pytest.raises(ValueError, match="optimizer=1 does not exist"):
        fit(ScheduleCallback(optimizer=1), max_steps=1)


class TwoParts(LightningModule):
    def __init__(self, frozen=True):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(1, 1).requires_grad_(not frozen), torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.head.bias.sum() + self.backbone.bias.sum()

    def configure_optimizers(self):
        return SGD([{"params": self.head.parameters(), "name": "head"}], lr=1.0)


def unfreeze(trainer):
    parameters = trainer.lightning_module.backbone.requires_grad_(True).parameters()
    if len(trainer.optimizers[0].param_groups) == 1:
        trainer.optimizers[0].add_param_group({"params": parameters, "lr": 0.1, "name": "late"})


class Unfreezing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, lr=0.1)


JOINERS = {
    "epoch start": lambda: at_step(4, unfreeze, "on_train_epoch_start"),
    "batch start": lambda: at_step(4, unfreeze, "on_train_batch_start"),
    "batch end": lambda: at_step(4, unfreeze, "on_train_batch_end"),
    "BaseFinetuning": Unfreezing,
}


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize("joiner", JOINERS)
def test_a_late_group_joins_the_curve_and_resumes_on_either_side(joiner, warmup):
    def run(*callbacks, ckpt=None):
        model, rule = TwoParts(), ScheduleCallback(Linear(), new_group_warmup=warmup)
        trainer = fit(JOINERS[joiner](), rule, *callbacks, model=model, batches=2, val=None, max_steps=8, ckpt=ckpt)
        assert model.backbone.bias.requires_grad
        assert [event["step"] for event in rule.events] == [4]
        return used(trainer.optimizers[0], 0), used(trainer.optimizers[0], 1)

    head, late = run(every_step())
    assert head == [1 - t / 8 for t in range(8)]
    assert late == close([0, 0.01875, *JOINED[2:]] if warmup else JOINED)
    assert run(ckpt="steps/step=3.ckpt") == (head[3:], late)
    assert run(ckpt="steps/step=5.ckpt") == (head[5:], late[1:])
    if joiner != "epoch start":  # Lightning skips that hook when resuming from the batch before it.
        assert run(ckpt="steps/step=4.ckpt") == (head[4:], late)


@needs_lightning("2.5")
def test_the_hook_that_adds_a_group_runs_after_a_resume_at_an_epochs_last_batch():
    class Late(TwoParts):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                unfreeze(self.trainer)

    path = checkpoint_at(4, ScheduleCallback(), model=Late(), val=None, max_epochs=2)
    trainer = fit(ScheduleCallback(), model=Late(), val=None, max_epochs=2, ckpt=path)
    assert len(used(trainer.optimizers[0], 1)) == 4


def test_a_group_added_by_the_module_just_before_its_update_is_logged_too():
    class Late(TwoParts):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 4:
                unfreeze(self.trainer)

    trainer = fit(ScheduleCallback(Linear()), model=Late(), val=None, max_steps=8)
    assert used(trainer.optimizers[0], 1) == close(JOINED)
    assert {key: float(value) for key, value in trainer.callback_metrics.items()} == {
        "lr/head": 0.125,
        "lr/late": 0.0125,
    }


def test_the_monitor_sees_a_late_group_scheduled_from_its_first_step():
    monitor = LearningRateMonitor("step")
    callbacks = monitor, JOINERS["epoch start"](), ScheduleCallback(Linear())
    fit(*callbacks, model=TwoParts(), val=None, max_steps=8, logger=CSVLogger("csv"), log_every_n_steps=1)
    assert monitor.lrs["lr-Recording/late"] == close(JOINED)


def test_a_rule_waits_for_its_group_and_reports_one_that_never_comes():
    def run(*callbacks, **options):
        rule = ScheduleCallback(Linear(), groups="late")
        return fit(rule, *callbacks, model=TwoParts(), val=None, max_steps=8, **options).optimizers[0]

    optimizer = run(JOINERS["epoch start"](), every_step())
    assert (used(optimizer, 0), used(optimizer, 1)) == ([1] * 8, close(JOINED))
    assert used(run(ckpt="steps/step=6.ckpt"), 1) == close(JOINED[2:])
    with pytest.warns(UserWarning, match="never appeared.*'late', but the groups are head"):
        run()


def test_backbone_finetuning_keeps_its_ramp():
    def run(*callbacks, **options):
        ramp = BackboneFinetuning(1, lambda epoch: 2.0, backbone_initial_lr=0.01)
        trainer = fit(
            ramp,
            ScheduleCallback(Linear()),
            *callbacks,
            model=TwoParts(False),
            batches=2,
            val=None,
            max_epochs=4,
            **options,
        )
        return used(trainer.optimizers[0], 0), used(trainer.optimizers[0], 1)

    head, backbone = run(every_step())
    assert (head, backbone) == ([1 - t / 8 for t in range(8)], [0.01, 0.01, 0.02, 0.02, 0.04, 0.04])
    step = 5 if LIGHTNING.release >= (2, 5) else 6  # Before that, a resume within an epoch ramps twice.
    assert run(ckpt=f"steps/step={step}.ckpt") == (head[step:], backbone[step - 2 :])


class Adversaries(Toy):
    def __init__(self, generator_every=2):
        super().__init__()
        self.automatic_optimization, self.generator_every = False, generator_every

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers()[: 1 if batch_idx % self.generator_every else 2]:
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return [SGD([weight], lr=1.0) for weight in self.weights[:2]]


def test_manual_optimization_counts_batches():
    trainer = fit(ScheduleCallback(Linear()), every_step(), model=Adversaries(), max_epochs=2)
    critic, generator = map(used, trainer.optimizers)
    assert (critic, generator) == ([1 - t / 8 for t in range(8)], [1, 0.75, 0.5, 0.25])
    assert {"lr/0/0", "lr/1/0"} <= trainer.callback_metrics.keys()
    trainer = fit(ScheduleCallback(Linear()), model=Adversaries(), max_epochs=2, ckpt="steps/step=8.ckpt")
    assert list(map(used, trainer.optimizers)) == [critic[5:], generator[3:]]


def test_manual_optimization_under_max_steps_counts_global_steps():
    trainer = fit(ScheduleCallback(Linear()), model=Adversaries(1), max_steps=8)
    assert list(map(used, trainer.optimizers)) == [[1, 0.75, 0.5, 0.25]] * 2


def test_manual_optimization_under_fast_dev_run_counts_batches():
    trainer = fit(ScheduleCallback(Constant(warmup="1ep")), model=Adversaries(), fast_dev_run=4)
    assert used(trainer.optimizers[0])[:3] == [0, 0.25, 0.5]


def test_one_optimizer_of_two_with_a_plateau():
    rule = ScheduleCallback(plateau=Plateau(factor=0.5, patience=0), optimizer=1)
    trainer = fit(rule, model=Adversaries(), batches=2, max_epochs=4)
    assert list(map(used, trainer.optimizers)) == [[1] * 8, [1, 1, 0.5, 0.25]]


class Decaying(Toy):
    def configure_optimizers(self):
        return AdamW(
            [{"params": self.weights[:1], "weight_decay": 0.04}, {"params": self.weights[1:], "weight_decay": 0}],
            lr=0.1,
        )


def test_other_hyperparameters_beside_the_rate():
    def run(*callbacks, **options):
        rules = [
            ScheduleCallback(Linear()),
            ScheduleCallback(Cosine(end_value=0.4), hyperparameter="weight_decay"),
            ScheduleCallback(Linear(end_value=0.8), hyperparameter="momentum"),
            ScheduleCallback(Linear(end_value=0.899), hyperparameter="betas.1"),
        ]
        return fit(*rules, *callbacks, model=Decaying(), max_steps=10, **options)

    trainer = run(every_step())
    decayed, exempt = trainer.optimizers[0].used[5]
    assert [decayed["lr"], decayed["weight_decay"], *decayed["betas"]] == close([0.05, 0.22, 0.85, 0.949])
    assert exempt["weight_decay"] == 0
    assert {"lr/0", "weight_decay/1", "momentum/0", "betas.1/0"} <= trainer.callback_metrics.keys()
    assert run(ckpt="steps/step=3.ckpt").optimizers[0].used == trainer.optimizers[0].used[3:]


def test_momentum_on_sgd_and_a_peak_of_zero():
    with pytest.warns(UserWarning, match="momentum has a peak of 0"):
        trainer = fit(ScheduleCallback(Linear(end_value=0.9), hyperparameter="momentum"), max_steps=2)
    assert used(trainer.optimizers[0], key="momentum") == [0, 0]


def test_a_key_that_the_optimizer_lacks_or_that_two_rules_claim():
    with pytest.raises(ValueError, match="Did you mean 'weight_decay'.*eps.*betas.0, betas.1"):
        fit(ScheduleCallback(hyperparameter="weightdecay"), model=Decaying(), max_steps=1)
    with pytest.raises(ValueError, match="Two rules"):
        fit(*(ScheduleCallback(hyperparameter=key) for key in ("momentum", "betas.0")), model=Decaying(), max_steps=1)
