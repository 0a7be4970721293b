"""Two features at once. Each is tested alone elsewhere."""

import copy
import functools
import math
import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from lightning_lr import Constant, Cooldown, DivergenceRecovery, Linear, ScheduleCallback
from tests.harness import SGD, Stock, Toy, at_step, checkpoint_at, close, fit, on, rates, save_at, used
from tests.trainer.budget.test_budgets import batches_of, run_of


def spoil(step):
    """Makes the weights NaN within the update of that step, which brings a rewind."""
    return at_step(step, lambda t: t.lightning_module.weights[0].data.fill_(math.nan), "on_before_optimizer_step")


def event_of(rule, kind):
    return next(event for event in rule.events if event["kind"] == kind)


def test_a_rewind_counts_once_across_a_replan():
    lengthen = at_step(5, lambda trainer: setattr(trainer.fit_loop, "max_epochs", 4))
    seen = rates(ScheduleCallback(Linear()), DivergenceRecovery(), spoil(1), lengthen, max_epochs=3)
    assert seen[-8:] == close([(1 - t / 8) / 6 for t in range(8)])


def test_a_restart_after_a_rewind_rises_to_the_peak():
    path = checkpoint_at(4, ScheduleCallback(Constant()), DivergenceRecovery(), spoil(1), max_steps=4)
    seen = rates(ScheduleCallback(Linear(warmup=4), on_change="restart"), ckpt=path, max_steps=20)
    assert seen[:5] == [0.5, 0.625, 0.75, 0.875, 1]


def test_a_rewind_under_swa_gives_the_rates_really_used():
    rule, swa = ScheduleCallback(Constant()), StochasticWeightAveraging(0.1, swa_epoch_start=2, annealing_epochs=1)
    seen = rates(rule, swa, DivergenceRecovery(), spoil(13), max_epochs=5)
    rewind = event_of(rule, "rewind")
    assert [rewind["before"], rewind["after"], seen[-1]] == close([0.1] * 3)


def test_a_call_wins_over_an_older_file_also_after_a_resume():
    rule, write = ScheduleCallback(Constant(), scale_file="scale"), lambda _: Path("scale").write_text("0.5\n")
    assert rates(rule, at_step(1, write), at_step(2, lambda _: rule.set_scale(0.1)), save_at(3), max_steps=4) == [
        1,
        1,
        0.1,
        0.1,
    ]
    assert rates(ScheduleCallback(Constant(), scale_file="scale"), ckpt="saved.ckpt", max_steps=15) == [0.1] * 12


def test_a_file_that_is_written_again_wins_over_an_older_call():
    Path("scale").write_text("0.5\n")
    os.utime("scale", (1, 1))
    rule, write = ScheduleCallback(Constant(), scale_file="scale"), lambda _: Path("scale").write_text("0.5\n")
    seen = rates(rule, at_step(2, lambda _: rule.set_scale(2)), at_step(12, write), max_steps=22)
    assert seen == [1] * 2 + [2] * 18 + [0.5] * 2


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step"])
def test_a_scale_from_a_hook_of_the_module_reaches_that_update(hook):
    rule, model = ScheduleCallback(Constant()), Toy()
    setattr(model, hook, lambda *_: rule.set_scale(0.5) if model.global_step == 2 else None)
    assert rates(rule, model=model, max_steps=4) == [1, 1, 0.5, 0.5]


def test_requests_from_an_earlier_callbacks_on_train_start():
    rule = ScheduleCallback(Constant(), cooldown=Cooldown(2, shape="linear"))
    asker = on("on_train_start", lambda _: (rule.set_scale(0.5), rule.start_cooldown()))
    assert rates(asker, rule, max_steps=4) == [0.5, 0.25]


@pytest.mark.parametrize("minimum", [{"min_steps": 15}, {"min_epochs": 2}])
def test_a_budget_that_ends_before_the_trainers_minimum_is_refused_at_once(minimum):
    with pytest.raises(ValueError, match="budget is spent at about step 3"):
        fit(ScheduleCallback(Linear(end_factor=0.1), budget="6 samples"), **run_of(*[2] * 8), **minimum)


@pytest.mark.parametrize("limit", [{"max_steps": 100}, {}])
def test_a_curve_that_spans_the_run_follows_another_rules_budget(limit):
    def run(*callbacks, **options):
        rules = ScheduleCallback(Linear(), groups="a", budget="8 samples"), ScheduleCallback(Linear(), groups="b")
        options |= {"model": Toy({"a": 1.0, "b": 0.2}), "batches": batches_of(*[2] * 20), **limit}
        return used(fit(*rules, *callbacks, **options).optimizers[0], 1)

    assert run(save_at(2)) == close([0.2, 0.15, 0.1, 0.05])
    assert run(ckpt="saved.ckpt") == close([0.1, 0.05])


def test_a_curve_that_another_rules_budget_cuts_short_is_told():
    own_length = ScheduleCallback(Linear(), groups="b", total_steps=100)
    rules = ScheduleCallback(Linear(), groups="a", budget="8 samples"), own_length
    with pytest.warns(UserWarning, match="budget of another rule will end the run at about step 8"):
        fit(*rules, model=Toy({"a": 1.0, "b": 0.2}), batches=batches_of(*[1] * 20), max_steps=100)


def test_a_late_group_under_absolute_rates_has_its_own_peak():
    class Late(Toy):
        def configure_optimizers(self):
            return SGD(list(self.weights)[:2], lr=1.0, momentum=0.9)

    def add(trainer):
        trainer.optimizers[0].add_param_group({"params": [trainer.lightning_module.weights[2]], "lr": 0.01})

    def run(*callbacks, **options):
        rule = ScheduleCallback(functools.partial(OneCycleLR, max_lr=0.5, total_steps=10))
        optimizer = fit(rule, at_step(2, add), *callbacks, model=Late(), max_steps=10, **options).optimizers[0]
        return used(optimizer), used(optimizer, 1)

    first, late = run(save_at(5))
    assert max(first) == 0.5
    assert late == close([rate / 50 for rate in first[2:]])
    assert run(ckpt="saved.ckpt") == (first[5:], late[3:])


class OwnsItsOptimizer(Toy):
    def __init__(self):
        super().__init__()
        self.held = SGD(self.parameters(), lr=1.0)

    def configure_optimizers(self):
        return self.held


def test_a_copy_of_a_module_that_holds_its_optimizer_starts_from_the_peak():
    model = OwnsItsOptimizer()
    fit(ScheduleCallback(Linear(end_factor=0.2)), model=model, max_steps=4)
    model.trainer = None
    assert rates(ScheduleCallback(Linear()), model=copy.deepcopy(model), max_steps=4) == [1, 0.75, 0.5, 0.25]


def test_a_dropped_scheduler_leaves_a_tensor_rate_at_its_peak():
    model = Stock(lambda optimizer: LambdaLR(optimizer, lambda t: 0.5**t), [torch.tensor(1.0)])
    assert rates(ScheduleCallback(Constant(), replace_scheduler=True), model=model, max_steps=2) == [1, 1]
