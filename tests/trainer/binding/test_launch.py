"""What the peak is, and who owns a group."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from lightning_lr import Constant, Cooldown, Linear, Plateau, ScheduleCallback, ScheduledLR
from tests.harness import FALL, SGD, Toy, at_step, checkpoint_at, close, current, fit, on, plain_optimizer, rates, used

TWO = {"a": 1.0, "b": 0.1}


def setting_the_rate(rate, hook="on_fit_start"):
    return on(hook, lambda trainer: trainer.optimizers[0].param_groups[0].update(lr=rate))


def test_a_rate_set_in_on_fit_start_is_the_peak_also_at_a_resume():
    foreign = checkpoint_at(2, setting_the_rate(0.1), folder="foreign", max_steps=4)
    assert rates(ScheduleCallback(), setting_the_rate(0.1), max_steps=4, ckpt=foreign) == [0.1, 0.1]
    own = checkpoint_at(2, ScheduleCallback(), setting_the_rate(0.1), max_steps=4)
    assert rates(ScheduleCallback(), setting_the_rate(0.1), max_steps=4, ckpt=own) == [0.1, 0.1]
    with pytest.warns(UserWarning, match="peak of lr was 0.1 and is 0.05"):
        assert rates(ScheduleCallback(), setting_the_rate(0.05), max_steps=4, ckpt=own) == [0.05, 0.05]


LEFTOVERS = {
    "a warmup": lambda optimizer: LambdaLR(optimizer, lambda step: 0.01),
    "one-cycle": lambda optimizer: OneCycleLR(optimizer, 0.1, 10, cycle_momentum=False),
    "our own": lambda optimizer: ScheduledLR(optimizer, Constant(warmup=5)),
}


class Reusing(Toy):
    def __init__(self):
        super().__init__()
        self.only = SGD(self.parameters(), lr=0.1)

    def configure_optimizers(self):
        return self.only


@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_the_peak_survives_a_dropped_scheduler(leftover, said):
    model, optimizer = Reusing(), plain_optimizer(0.1)
    for each in (model.only, optimizer):
        LEFTOVERS[leftover](each)
    assert rates(ScheduleCallback(Linear()), model=model, max_epochs=1) == close([0.1 * share for share in FALL])
    assert "The peak is that scheduler's own, 0.1" in said[0]
    assert current(ScheduledLR(optimizer, Constant()).optimizer) == close([0.1])


@pytest.mark.parametrize("leftover", [lambda optimizer: None, LEFTOVERS["a warmup"]])
def test_the_peak_survives_an_earlier_run_and_yields_to_a_rate_set_since(leftover):
    model = Reusing()
    leftover(model.only)
    for _ in range(2):
        assert rates(ScheduleCallback(Linear()), model=model, max_steps=2)[-2:] == [0.1, 0.05]
    model.only.param_groups[0]["lr"] = 0.5
    assert rates(ScheduleCallback(Linear()), model=model, max_steps=2)[-2:] == [0.5, 0.25]
    assert current(ScheduledLR(model.only, Constant()).optimizer) == [0.5]


def test_a_tensor_rate_after_the_fit_is_saved_in_plain_values():
    fit(ScheduleCallback(Linear()), model=Toy([torch.tensor(1.0)]), max_steps=2).save_checkpoint("after.ckpt")
    assert torch.load("after.ckpt", weights_only=True)["optimizer_states"][0]["param_groups"][0]["lr"] == 0


def test_a_branch_for_more_groups_than_its_trunk_had():
    path = checkpoint_at(4, ScheduleCallback(groups="a"), model=Toy(TWO), max_steps=4)
    rule = ScheduleCallback(cooldown=Cooldown(4, when="resume", shape="linear"))
    trainer = fit(rule, model=Toy(TWO), max_steps=9, ckpt=path)
    assert used(trainer.optimizers[0], 1) == close([0.1, 0.075, 0.05, 0.025])


def test_narrowed_in_a_warmup():
    path = checkpoint_at(1, ScheduleCallback(Constant(warmup=10)), model=Toy(TWO), max_steps=12)
    rule = ScheduleCallback(Constant(warmup=10), groups="a")
    with pytest.warns(UserWarning, match="plan differs.*lr/b is no longer scheduled, and returns from 0.01 to its la"):
        trainer = fit(rule, model=Toy(TWO), max_steps=12, ckpt=path)
    assert (used(trainer.optimizers[0], 0)[:2], used(trainer.optimizers[0], 1)) == ([0.1, 0.2], [0.1] * 11)
    assert rule.events[0]["kind"] == "plan_change"


def test_one_of_two_rules_is_left_out():
    rules = [ScheduleCallback(Linear(), groups=name) for name in TWO]
    path = checkpoint_at(2, *rules, model=Toy(TWO), max_steps=4)
    with pytest.warns(UserWarning, match="further rule: lr/b is no longer scheduled"):
        assert used(fit(rules[0], model=Toy(TWO), max_steps=4, ckpt=path).optimizers[0], 1) == [0.1, 0.1]


def test_a_rule_split_in_two_is_no_change():
    path = checkpoint_at(2, ScheduleCallback(Linear()), model=Toy(TWO), max_steps=4)
    trainer = fit(*(ScheduleCallback(Linear(), groups=name) for name in TWO), model=Toy(TWO), max_steps=4, ckpt=path)
    assert used(trainer.optimizers[0], 1) == [0.05, 0.025]


def test_widened_after_cuts():
    plateau = Plateau(factor=0.5, patience=0)
    path = checkpoint_at(9, ScheduleCallback(plateau=plateau, groups="b"), model=Toy(TWO), max_steps=10)
    with pytest.warns(UserWarning, match="also sets lr/a, which takes on its plateau cuts.*lr/a was 1 and is now 0.5"):
        assert rates(ScheduleCallback(plateau=plateau), model=Toy(TWO), max_steps=10, ckpt=path) == [0.5]


@pytest.mark.parametrize("position", [0, 1])
def test_an_empty_group_is_deleted_in_on_fit_start(position):
    class Tidy(Toy):
        def groups(self):
            groups = super().groups()
            groups.insert(position, {"params": [], "lr": 9.0})
            return groups

        def on_fit_start(self):
            del self.trainer.optimizers[0].param_groups[position]

    path = checkpoint_at(2, ScheduleCallback(Linear()), model=Tidy(), max_steps=4)
    assert rates(ScheduleCallback(Linear()), model=Tidy(), max_steps=4, ckpt=path) == FALL[2:]


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_end"])
@pytest.mark.parametrize("groups", [1, 2])
def test_an_optimizer_replaced_by_one_that_carries_the_rate(groups, hook):
    def replace(trainer):
        rate, weights = trainer.optimizers[0].param_groups[0]["lr"], trainer.lightning_module.weights
        trainer.strategy.optimizers = [SGD([{"params": [weight]} for weight in weights[:groups]], lr=rate)]

    trainer = fit(at_step(4, replace, hook), ScheduleCallback(Linear()), max_epochs=2)
    assert [used(trainer.optimizers[0], group) for group in range(groups)] == [[0.5, 0.375, 0.25, 0.125]] * groups
    assert {key for key in trainer.callback_metrics if "lr" in key} == ({"lr"} if groups == 1 else {"lr/0", "lr/1"})


def test_a_tensor_that_cannot_hold_the_rate():
    with pytest.raises(ValueError, match=r"torch.int64.*torch.tensor\(1.0\)"):
        fit(ScheduleCallback(Linear()), model=Toy([torch.tensor(1)]), max_steps=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_tensor_does_not_round_the_rate(dtype):
    values = rates(ScheduleCallback(Linear(), peak=1e-8), model=Toy([torch.tensor(1.0, dtype=dtype)]), max_steps=3)
    assert values == pytest.approx([1e-8, 2e-8 / 3, 1e-8 / 3], rel=1e-6, abs=0)
