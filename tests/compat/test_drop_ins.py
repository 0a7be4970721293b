"""The classes that take an optimizer, against curves recorded from the originals."""

import copy
import inspect
import io
import math
from functools import partial

import pytest
import torch

from lightning_lr import Plateau, ScheduleCallback
from lightning_lr.compat import detectron, timm, transformers
from lightning_lr.compat.fairseq import ReduceLROnPlateauLRSchedule, ReduceLROnPlateauLRScheduleConfig
from tests.frozen import cases
from tests.harness import Stock, Toy, checkpoint_at, close, current, fit, plain_optimizer, rates, reference, used


def reloaded(scheduler, factory, peaks):
    file = io.BytesIO()
    torch.save(scheduler.state_dict(), file)
    new = factory(plain_optimizer(*peaks))
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return new


def check(module, case, move=lambda scheduler, tick: scheduler.step(), **options):
    """Stepped alone, reloaded into new objects at every step, and through the callback with a resume."""
    factory, peaks = partial(getattr(module, case["class"]), **case["args"]), case["base_lrs"]
    steady, hopping = factory(plain_optimizer(*peaks)), factory(plain_optimizer(*peaks))
    for tick, expected in enumerate(case["values"]):
        hopping = reloaded(hopping, factory, peaks)
        assert current(steady.optimizer) == close(expected)
        assert current(hopping.optimizer) == steady.get_lr() == current(steady.optimizer)
        move(steady, tick + 1)
        move(hopping, tick + 1)

    options |= {"max_steps": len(case["values"]), "val": None}
    # Some of the recordings go on at 0, which only "keep" allows.
    rule = partial(ScheduleCallback, factory, interval=None if module is timm else "step", on_change="keep")
    path = checkpoint_at(2, rule(), model=Toy(peaks), **options)
    optimizer = fit(rule(), model=Toy(peaks), ckpt=path, **options).optimizers[0]
    for group in range(len(peaks)):
        assert used(optimizer, group) == close([values[group] for values in case["values"][2:]])
    return steady


@reference("detectron")
def test_detectron(case):
    check(detectron, case)


@reference("pytorch_transformers")
def test_transformers(case):
    check(transformers, case)


@reference("timm")
def test_timm(case):
    def move(scheduler, tick):
        scheduler.step(tick)
        scheduler.step_update(tick)

    batches = 1 if case["args"].get("t_in_epochs", True) else 4
    assert check(timm, case, move, batches=batches).get_cycle_length() == case["cycle_length"]


@reference("fairseq")
@pytest.mark.filterwarnings("ignore:lightning_lr. The mode for")  # Some cases maximize it.
def test_fairseq(case):
    factory = partial(ReduceLROnPlateauLRSchedule, ReduceLROnPlateauLRScheduleConfig(**case["args"]))
    scheduler, each = factory(plain_optimizer(*case["base_lrs"])), case["updates_per_epoch"]
    for update, expected in enumerate(case["values"], 1):
        scheduler = reloaded(scheduler, factory, case["base_lrs"])
        assert current(scheduler.optimizer) == close(expected)
        assert [scheduler.step_update(update)] == current(scheduler.optimizer)
        if update % each == 0:
            assert [scheduler.step(update // each, case["metrics"][update // each - 1])] == current(scheduler.optimizer)

    model = Toy(metric=lambda module: case["metrics"][module.current_epoch])
    callback = ScheduleCallback(factory, plateau=Plateau("val_loss"))
    assert rates(callback, model=model, batches=each, max_epochs=12) == close([rate for (rate,) in case["values"]])


def fairseq(*peaks, **config):
    return ReduceLROnPlateauLRSchedule(ReduceLROnPlateauLRScheduleConfig(**config), plain_optimizer(*peaks))


def test_fairseq_keeps_ratios_and_skips_tiny_cuts_as_torch_does():
    ours, optimizer = fairseq(1.0, 0.003, lr=[2e-5]), plain_optimizer(2e-5, 6e-8)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for epoch in range(8):
        ours.step(epoch, 1.0)
        theirs.step(1.0)
        assert current(ours.optimizer) == pytest.approx(current(optimizer), rel=1e-9, abs=0)


def test_fairseqs_own_state_loads():
    scheduler = fairseq(1.0, lr=[0.5])
    scheduler.load_state_dict({"best": 0.25})
    assert scheduler.step(3, 0.3) == close(0.05)
    assert (scheduler.state_dict()["best"], scheduler.state_dict()["last_epoch"]) == (0.25, 3)

    resumed = fairseq(1.0, lr=[0.5], warmup_updates=2)
    resumed.optimizer.load_state_dict(scheduler.optimizer.state_dict())
    resumed.load_state_dict({"best": 0.25, "last_epoch": 3})
    assert resumed.step_update(40) == close(0.05)


def test_fairseq_errors():
    with pytest.raises(ValueError, match="one rate"):
        fairseq(1.0, lr=[0.5, 0.1])
    factory = partial(ReduceLROnPlateauLRSchedule, ReduceLROnPlateauLRScheduleConfig([0.5]))
    with pytest.raises(ValueError, match="name it with plateau="):
        ScheduleCallback(factory)
    with pytest.raises(ValueError, match="mode='max' contradicts"):
        ScheduleCallback(factory, plateau=Plateau("acc", mode="max"))


def test_transformers_exact_values_and_held_end():
    scheduler = transformers.WarmupLinearSchedule(plain_optimizer(10.0), 2, 10)
    assert [scheduler.step() or scheduler.get_lr()[0] for _ in range(10)] == [
        5,
        10,
        8.75,
        7.5,
        6.25,
        5,
        3.75,
        2.5,
        1.25,
        0,
    ]
    assert transformers.WarmupCosineSchedule(plain_optimizer(1.0), 2, 10, last_epoch=15).get_lr() == [0]
    assert transformers.WarmupConstantSchedule(plain_optimizer(1.0), 2.5, last_epoch=0).get_lr() == [0.4]


def test_a_second_scheduler_on_a_used_optimizer_starts_right():
    optimizer = plain_optimizer(1.0)
    detectron.WarmupMultiStepLR(optimizer, [3]).step(4)
    transformers.ConstantLRSchedule(optimizer)
    assert current(optimizer) == [1]


def test_loading_restores_the_settings_too():
    old, new = (
        transformers.WarmupLinearSchedule(plain_optimizer(peak), 0, total) for peak, total in ((1.0, 4), (9.0, 99))
    )
    with pytest.warns(UserWarning, match="plan differs"):
        new.load_state_dict(old.state_dict())
    new.step()
    assert current(new.optimizer) == [0.75]


def test_detectron_edges():
    scheduler = detectron.WarmupCosineAnnealingLR(plain_optimizer(1.0), 6)
    assert [scheduler.step(tick) or scheduler.get_lr()[0] for tick in (2, 4, 6, 9)] == close([1, 0.5, 0, 0])
    with pytest.raises(ValueError, match="not sorted"):
        detectron.WarmupMultiStepLR(plain_optimizer(1.0), [6, 3])
    with pytest.warns(UserWarning, match="warmup_iters"):
        detectron.WarmupMultiStepLR(plain_optimizer(1.0), [3], warmup_iters=5)
    with pytest.warns(UserWarning, match="warmup_iters"):
        detectron.WarmupExponentialLR(plain_optimizer(1.0), 0.5, warmup_iters=5)


def test_timm_edges():
    def cosine(*args, **kwargs):
        return timm.CosineLRScheduler(plain_optimizer(1.0, 2.0), *args, **kwargs)

    assert cosine(10, t_mul=3).get_epoch_values(1210) == [1, 2]
    assert cosine(10, t_mul=0.5, lr_min=0.01).get_epoch_values(25) == [0.01, 0.01]
    assert cosine(10).get_update_values(3) is None
    assert cosine(10, t_mul=1.5).get_cycle_length(3) == 47
    assert cosine(10, noise_range_t=0).get_epoch_values(5) == close([0.5, 1])
    chosen = cosine(10, scheduler_groups=[1])
    chosen.step(5)
    assert current(chosen.optimizer) == close([1, 1])
    with pytest.raises(ValueError, match="noise_pct"):
        cosine(10, noise_range_t=0, noise_pct=0)
    with pytest.raises(ValueError, match="t_in_epochs"):
        ScheduleCallback(partial(timm.CosineLRScheduler, t_initial=10), interval="step")


def test_timm_counts_epochs_through_the_callback():
    callback = ScheduleCallback(lambda optimizer: timm.CosineLRScheduler(optimizer, 4))
    assert rates(callback, batches=2, max_epochs=2) == close([1, 1, *[(1 + math.cos(math.pi / 4)) / 2] * 2])


def test_a_drop_in_with_a_plateau_and_logging():
    factory = partial(detectron.WarmupMultiStepLR, milestones=[3], warmup_epochs=1, warmup_factor=0.5)
    callback = ScheduleCallback(factory, interval="epoch", plateau=Plateau(factor=0.5, patience=0))
    trainer = fit(callback, batches=1, max_epochs=5)
    assert used(trainer.optimizers[0]) == close([0.5, 1, 1, 0.05, 0.025])
    assert trainer.callback_metrics["lr"] == close(0.025)


ORIGINALS = [
    (
        partial(detectron.WarmupMultiStepLR, milestones=[99]),
        {"milestones": [3, 6], "gamma": 0.5, "warmup_factor": 0.1, "warmup_epochs": 2, "warmup_method": "linear"},
        [0.5, 0.25],
    ),
    (partial(detectron.WarmupExponentialLR, gamma=0.9), {"gamma": 0.5, "warmup_epochs": 2}, [0.125, 0.0625]),
    (
        partial(transformers.WarmupLinearSchedule, warmup_steps=1, t_total=99),
        {"warmup_steps": 2, "t_total": 10, "lr_lambdas": [None, None]},
        [0.625, 0.5],
    ),
]


@pytest.mark.parametrize(("factory", "attributes", "shares"), ORIGINALS)
def test_the_state_that_a_torch_scheduler_saved(factory, attributes, shares):
    scheduler = factory(plain_optimizer(9.0, 9.0))
    scheduler.load_state_dict(attributes | {"base_lrs": [1.0, 0.5], "last_epoch": 5, "_step_count": 6})
    first = current(scheduler.optimizer)
    scheduler.step()
    assert first + current(scheduler.optimizer) == close([share * peak for share in shares for peak in (1, 0.5)])


def test_the_state_that_timm_saved():
    scheduler = timm.CosineLRScheduler(plain_optimizer(9.0), 99)
    scheduler.load_state_dict({"base_values": [2.0], "t_initial": 4, "t_mul": 1.0, "metric": None, "warmup_steps": [1]})
    scheduler.step(2)
    assert current(scheduler.optimizer) == scheduler._get_lr(2) == close([1])
    scheduler.update_groups(0.25)
    assert (current(scheduler.optimizer), scheduler.base_values, scheduler.t_initial) == ([0.25], [2], 4)


@pytest.mark.parametrize("name", cases.DROP_INS)
def test_each_argument_is_an_attribute(name):
    factory = partial(cases.DROP_INS[name])
    scheduler = factory(plain_optimizer(1.0))
    given = inspect.signature(factory.func).bind(*factory.args, scheduler.optimizer, **factory.keywords)
    given.apply_defaults()
    arguments = {key: value for key, value in given.arguments.items() if key not in ("last_epoch", "unknown")}
    assert {key: getattr(scheduler, key) for key in arguments} == arguments
    assert copy.deepcopy(scheduler).base_lrs == [1]


def test_an_assignment_takes_effect_or_raises():
    scheduler = detectron.WarmupMultiStepLR(plain_optimizer(1.0), [9], warmup_epochs=0)
    scheduler.milestones, scheduler.gamma, scheduler.base_lrs = [1], 0.5, [4.0]
    scheduler.step()
    assert current(scheduler.optimizer) == [2]
    for change in (lambda: scheduler.milestones.append(3), lambda: scheduler.base_lrs.__setitem__(0, 1.0)):
        with pytest.raises(TypeError, match="assign a new list"):
            change()
    with pytest.raises(ValueError, match="gamma"):
        scheduler.gamma = -1
    with pytest.raises(TypeError, match="overrides get_lr"):
        type("Own", (transformers.ConstantLRSchedule,), {"get_lr": lambda self: [0.1]})(plain_optimizer(1.0))
    plateau = fairseq(1.0, lr=[0.5], warmup_updates=2)
    assert [(plateau.step_update(n), plateau.lr, plateau.warmup_end) for n in (2, 3)] == [
        (0.5, 0.5, False),
        (0.5, 0.5, True),
    ]
    with pytest.raises(AttributeError):
        plateau.lr = 0.1


def test_fractions_and_a_delay_beyond_the_end():
    def curve(cls, *args, **kwargs):
        scheduler = cls(plain_optimizer(1.0), *args, warmup_factor=0.25, **kwargs)
        return [scheduler.step(tick) or scheduler.get_lr()[0] for tick in range(5)]

    assert curve(detectron.WarmupMultiStepLR, [2.5], warmup_epochs=1.5) == close([0.25, 0.75, 1, 0.1, 0.1])
    assert curve(detectron.WarmupExponentialLR, 0.25, warmup_epochs=1.5) == close([0.25, 0.75, 0.5, 0.125, 0.03125])
    cosine = [(1 + math.cos(math.pi * (t - 1.5) / 2.5)) / 2 for t in (2, 3, 4)]
    assert curve(detectron.WarmupCosineAnnealingLR, 4, warmup_epochs=1.5) == close([0.25, 0.75, *cosine])
    assert curve(detectron.WarmupCosineAnnealingLR, 2, delay_iters=3, warmup_epochs=1) == [0.25, 1, 1, 1, 0]


def test_a_drop_in_that_lightning_steps_once_an_epoch_is_quiet():
    assert rates(model=Stock(cases.DROP_INS["transformers_linear"]), batches=30, max_epochs=2) == [0] * 30 + [0.5] * 30
