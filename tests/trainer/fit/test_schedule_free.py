"""Schedule-free optimizers need no hooks, and those that find their own rate get no search."""

import copy

import pytest
import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree, RAdamScheduleFree, SGDScheduleFree
from torch import nn

from lightning_lr import AutoPeak, CombinedOptimizer, Plateau, ScheduleCallback
from tests.harness import every_step, fit, says
from tests.trainer.recovery.runs import Network, every_16, guarded, spoil


class Free(Network):
    def __init__(self, optimizer=AdamWScheduleFree):
        super().__init__()
        self.layers, self.optimizer, self.validated = nn.Sequential(nn.Linear(3, 4)), optimizer, []

    def training_step(self, batch):
        return super().training_step(self.global_step)

    def validation_step(self, batch):
        self.validated.append(self.layers[0].weight.tolist())
        self.log("val_loss", super().training_step(99) + (self.current_epoch == 2), batch_size=1)

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=0.05)


def combined(parameters, lr):
    weight, bias = parameters
    return CombinedOptimizer(AdamWScheduleFree([weight], lr), torch.optim.SGD([bias], lr))


def averages(kind, steps):
    """After each step of a plain loop that never leaves the train mode."""
    model = Free(kind)
    optimizer, found = model.configure_optimizers(), {}
    switched = getattr(optimizer, "parts", {}).get("AdamWScheduleFree", optimizer)
    switched.train()
    for step in range(steps):
        optimizer.zero_grad()
        Network.training_step(model, step).backward()
        optimizer.step()
        twin, twins_optimizer = copy.deepcopy((model, switched))
        twins_optimizer.eval()
        found[step + 1] = twin.layers[0].weight.tolist()
    return found


@pytest.mark.parametrize("kind", [AdamWScheduleFree, SGDScheduleFree, RAdamScheduleFree, combined])
def test_validations_checkpoints_and_the_end_have_the_average_and_training_goes_on_exactly(kind):
    expected, model = averages(kind, 14), Free(kind)
    fit(ScheduleCallback(), every_step(), model=model, val=1, max_steps=14)
    assert model.validated == [expected[step] for step in (4, 8, 12)]
    assert torch.load("steps/step=6.ckpt")["state_dict"]["layers.0.weight"].tolist() == expected[6]
    assert model.layers[0].weight.tolist() == expected[14]
    fit(ScheduleCallback(), model=(resumed := Free(kind)), max_steps=14, ckpt="steps/step=6.ckpt")
    assert torch.allclose(resumed.layers[0].weight, model.layers[0].weight, atol=1e-6)


def test_a_module_with_its_own_hooks():
    class Careful(Free):
        def on_train_batch_start(self, *_):
            self.optimizers().train()

        def on_validation_model_eval(self):
            self.optimizers().eval()

    fit(ScheduleCallback(), model=(model := Careful()), max_steps=14)
    assert torch.allclose(model.layers[0].weight, torch.tensor(averages(AdamWScheduleFree, 14)[14]), atol=1e-6)


def test_restore_best():
    rule = ScheduleCallback(plateau=Plateau(patience=0, restore_best=True))
    fit(rule, model=(model := Free()), val=1, max_epochs=3)
    assert model.layers[0].weight.tolist() == model.validated[1]


def test_a_rewind():
    trainer = guarded(Free(), spoil(39), steps=40, batches=8, val=1, recovery=every_16())
    assert trainer.rewinds == [(40, 16)]
    assert trainer.lightning_module.layers[0].weight.tolist() == averages(AdamWScheduleFree, 16)[16]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lightning_lr")
def test_a_trial_is_scored_by_the_average():
    class Checked(Free):
        def on_validation_epoch_start(self):
            assert not self.trainer.optimizers[0].param_groups[0]["train_mode"]

    fit(rule := ScheduleCallback(peak=AutoPeak(cost=100)), model=Checked(), batches=30, max_epochs=1)
    assert rule.peak_search.trials[0].score is not None


def test_prodigy_keeps_its_rate_of_one():
    with says("no search is needed"):
        trainer = fit(ScheduleCallback(peak="auto"), model=Free(lambda each, lr: Prodigy(each)), max_steps=4)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 1
