"""Other libraries' schedulers through the callback, against the same scheduler stepped by hand."""

import pickle
import random
import tracemalloc
from functools import partial

import pytest
import torch
import transformers
from torch.optim import lr_scheduler as schedulers

from lightning_lr import Cooldown, Function, Plateau, ScheduleCallback, ScheduleMixin, preview, with_schedule
from lightning_lr.__main__ import main
from tests.frozen.cases import Growing, Manual
from tests.harness import SGD, Toy, at_step, checkpoint_at, close, every_step, fit, loader, rates, trainer_with, used

PEAKS = [1.0, 0.1]


class WithMomentum(Toy):
    def __init__(self):
        super().__init__(PEAKS)

    def configure_optimizers(self):
        return SGD(self.groups(), momentum=0.5)


class Halving(schedulers.LRScheduler):
    """A user's own, which works from the rate before."""

    def get_lr(self):
        return [group["lr"] / (2 if self.last_epoch else 1) for group in self.optimizer.param_groups]


def sequential(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 9)]
    return schedulers.SequentialLR(optimizer, parts, [3])


FACTORIES = {
    "step": partial(schedulers.StepLR, step_size=3, gamma=0.5),
    "multistep": partial(schedulers.MultiStepLR, milestones=[2, 7]),
    "constant": schedulers.ConstantLR,
    "exponential": partial(schedulers.ExponentialLR, gamma=0.9),
    "polynomial": partial(schedulers.PolynomialLR, total_iters=20, power=2),
    "cosine": partial(schedulers.CosineAnnealingLR, T_max=7, eta_min=0.01),
    "restarts": partial(schedulers.CosineAnnealingWarmRestarts, T_0=3, T_mult=2),
    "multiplicative": partial(schedulers.MultiplicativeLR, lr_lambda=lambda step: 0.9),
    "lambdas": partial(schedulers.LambdaLR, lr_lambda=[lambda step: 1 / (1 + step), lambda step: 0.5]),
    "one-cycle": partial(schedulers.OneCycleLR, max_lr=[0.5, 0.2], total_steps=12),
    "cyclic": partial(schedulers.CyclicLR, base_lr=0.1, max_lr=0.5, step_size_up=3),
    "sequential": sequential,
    "chained": lambda o: schedulers.ChainedScheduler([schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.9)]),
    "transformers": partial(transformers.get_cosine_schedule_with_warmup, num_warmup_steps=2, num_training_steps=12),
    "subclass": Halving,
}


def by_hand(factory, move=lambda scheduler, tick: scheduler.step(), steps=12):
    optimizer = WithMomentum().configure_optimizers()
    scheduler = factory(optimizer)
    for tick in range(steps):
        if tick:
            move(scheduler, tick)
        optimizer.step()
    return updates_of(optimizer)


def updates_of(optimizer):
    return [[(group["lr"], group["momentum"]) for group in groups] for groups in optimizer.used]


def through_the_callback(factory, *callbacks, **options):
    trainer = fit(ScheduleCallback(factory), *callbacks, model=WithMomentum(), **{"max_steps": 12, **options})
    return updates_of(trainer.optimizers[0])


@pytest.mark.parametrize("name", FACTORIES)
def test_fresh_and_resumed(name):
    expected = by_hand(FACTORIES[name])
    assert through_the_callback(FACTORIES[name], every_step()) == expected
    torch.load("steps/step=5.ckpt", weights_only=True)
    assert through_the_callback(FACTORIES[name], ckpt="steps/step=5.ckpt") == expected[5:]


@pytest.mark.parametrize("in_epochs", [False, True])
def test_timms_own(timm, in_epochs):
    factory = partial(timm.CosineLRScheduler, t_initial=12, warmup_t=1, warmup_lr_init=0.01, t_in_epochs=in_epochs)
    expected = by_hand(factory, lambda scheduler, tick: (scheduler.step(tick // 4), scheduler.step_update(tick)))
    assert through_the_callback(factory) == expected
    with pytest.raises(TypeError, match="needs a metric"):
        ScheduleCallback(timm.PlateauLRScheduler)


def test_by_epoch_with_a_plateau_a_cooldown_and_logging():
    plateau, cooldown = Plateau(factor=0.5, patience=0), Cooldown("2 steps", shape="linear")
    rule = ScheduleCallback(FACTORIES["exponential"], interval="epoch", plateau=plateau, cooldown=cooldown)
    trainer = fit(rule, at_step(5, lambda trainer: rule.start_cooldown()), batches=2, max_epochs=9)
    assert used(trainer.optimizers[0]) == close([1, 1, 0.9, 0.9, 0.405, 0.405, 0.2025])
    assert trainer.callback_metrics["lr"] == close(0.2025)


def test_the_mixin_the_helper_and_preview():
    class Mixed(ScheduleMixin, Toy):
        schedule = FACTORIES["step"]

    class Helped(Toy):
        def configure_optimizers(self):
            return with_schedule(self, super().configure_optimizers(), FACTORIES["step"])

    expected = [1, 1, 1, 0.5]
    assert rates(model=Mixed(), max_steps=4) == rates(model=Helped(), max_steps=4) == expected
    assert preview(trainer_with(max_steps=4), Helped(), loader(4)).values() == {"lr": expected}
    assert rates(pickle.loads(pickle.dumps(ScheduleCallback(FACTORIES["step"]))), max_steps=4) == expected


def test_late_groups_and_several_optimizers():
    assert used(fit(ScheduleCallback(Halving), model=Growing(), max_steps=5).optimizers[0], 1) == [0.0125, 0.00625]
    trainer = fit(ScheduleCallback(Halving), model=Manual(), max_epochs=1)
    assert list(map(used, trainer.optimizers)) == [[1, 0.5, 0.25, 0.125]] * 2


def test_other_arguments_are_a_change_of_plan_and_explain_names_them(capsys):
    path = checkpoint_at(2, ScheduleCallback(FACTORIES["step"]), max_steps=4)
    with pytest.warns(UserWarning, match=r"StepLR\(gamma=0.5, step_size=3\).* and is .*StepLR\(step_size=2\)"):
        assert rates(ScheduleCallback(partial(schedulers.StepLR, step_size=2)), max_steps=4, ckpt=path) == [0.1, 0.1]
    assert main(["explain", path]) == 0
    assert "StepLR(gamma=0.5, step_size=3)" in capsys.readouterr().out


def test_a_late_step_is_reached_once_in_flat_memory():
    class Counting(schedulers.LRScheduler):
        def get_lr(self):
            calls[0] += 1
            return [1 / (1 + self.last_epoch)]

    calls = [0]
    plan = preview(trainer_with(ScheduleCallback(Counting), max_steps=10**6), Toy(), loader(4))
    calls[0] = 0
    tracemalloc.start()
    assert [plan.at(step)["lr"] for step in (9_999, 9_998, 10_000)] == [1 / 10_000, 1 / 9_999, 1 / 10_001]
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 100_000
    assert calls[0] < 10_020


def test_torchs_plateau_rule_brings_its_settings():
    metrics, settings = [1, 0.99, 0.99, 2, 0.5, 0.5, 0.5, 0.5], {"factor": 0.1, "patience": 0, "threshold": 0.05}
    factory = partial(schedulers.ReduceLROnPlateau, **settings, cooldown=1, min_lr=2e-3)
    expected = by_hand(factory, lambda scheduler, tick: scheduler.step(metrics[tick - 1]), steps=8)
    model = Toy(PEAKS, lambda module: float(metrics[module.current_epoch]))
    optimizer = fit(
        ScheduleCallback(factory, plateau=Plateau("val_loss")), model=model, batches=1, max_epochs=8
    ).optimizers[0]
    assert used(optimizer, 0) + used(optimizer, 1) == close([update[i][0] for i in (0, 1) for update in expected])
    with pytest.raises(ValueError, match="name it with plateau="):
        ScheduleCallback(factory)
    with pytest.raises(ValueError, match="cooldown=3 contradicts"):
        ScheduleCallback(factory, plateau=Plateau(cooldown=3))


class NeedsTheLoss(schedulers.StepLR):
    def step(self, loss):
        pass

    def _initial_step(self):
        pass


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (lambda step, total: 1.0, r"with just an optimizer.*Function\(...\)"),
        (lambda step: 0.5**step, r"failed with TypeError.*Function\(...\)"),
        (schedulers.StepLR, "some argument is missing"),
        (lambda optimizer: 0.1, "not a scheduler"),
        (lambda optimizer: schedulers.StepLR(Toy().configure_optimizers(), 1), "not on the optimizer"),
        (partial(NeedsTheLoss, step_size=1), "needs more than the count of steps"),
        (partial(schedulers.LambdaLR, lr_lambda=lambda step: random.random()), "other rates each time"),
        (partial(schedulers.LambdaLR, lr_lambda=[abs] * 3), "on 1 group.*Expected 1 lr_lambdas"),
        (schedulers.StepLR(Toy().configure_optimizers(), 1), "not built yet"),
    ],
)
def test_what_cannot_be_run_this_way_is_refused_with_the_reason(factory, reason):
    model = Toy()
    with pytest.raises(TypeError, match=reason):
        fit(ScheduleCallback(factory), model=model, max_steps=1)
    assert model.global_step == 0


def test_a_function_of_the_step_alone():
    assert rates(ScheduleCallback(Function(lambda step: 0.5**step)), max_steps=3) == [1, 0.5, 0.25]
