import copy
import math
import pickle

import pytest
import torch
import transformers
from lightning.fabric import Fabric

import lightning_lr as lr
from lightning_lr import Constant, Cosine, Linear, Plateau, ScheduledLR
from tests.harness import (
    COSINE_10_WARMUP_2,
    ROOT,
    SGD,
    Stock,
    Toy,
    close,
    current,
    fit,
    plain_optimizer,
    rates,
    reference,
    used,
)


def curve(scheduler, steps):
    values = []
    for _ in range(steps):
        values.append(current(scheduler.optimizer))
        assert scheduler.get_last_lr() == values[-1]
        scheduler.optimizer.step()
        scheduler.step()
    return values


def native_spelling(case):
    """The row of docs/migration.md for this case, with the case's arguments and the original's defaults."""
    arguments = {"decay_type": "cosine", "pct_start": 0.3, "anneal_strategy": "cos", "three_phase": False}
    arguments |= {"step_size_down": None, "mode": "triangular"} | case["args"]
    rows = [line.split("`") for line in (ROOT / "docs" / "migration.md").read_text().splitlines() if line[:3] == "| `"]
    (spelling,) = (row[3] for row in rows if row[1] == case["class"])
    return eval(spelling, vars(lr) | arguments)


def check_native_spelling(case):
    scheduler = ScheduledLR(plain_optimizer(*case["base_lrs"]), native_spelling(case))
    for values, expected in zip(curve(scheduler, len(case["values"])), case["values"], strict=True):
        assert values == close(expected)


@reference("torch")
def test_the_migration_table_reproduces_torch(case):
    check_native_spelling(case)


@reference("transformers")
def test_the_migration_table_reproduces_transformers(case):
    check_native_spelling(case)


@pytest.mark.parametrize(
    ("name", "arguments", "formula"),
    [
        ("NoamDecay", {"warmup_steps": 4}, lambda t: min(t**-0.5, t * 4**-1.5) * 4**0.5 if t else 0),
        ("NaturalExpDecay", {"decay_rate": 0.5, "decay_steps": 3}, lambda t: math.exp(-0.5 * t / 3)),
        ("InverseTimeDecay", {"decay_rate": 0.5, "decay_steps": 3}, lambda t: 1 / (1 + 0.5 * t / 3)),
        (
            "PiecewiseDecay",
            {"boundaries": [2, 5], "values": [0.4, 0.2, 0.1]},
            lambda t: [1, 0.5, 0.25][(t >= 2) + (t >= 5)],
        ),
        (
            "inverse_sqrt",
            {"warmup_updates": 4, "warmup_init_lr": 0.2},
            lambda t: 0.2 + t * 0.2 if t < 4 else 2 / t**0.5,
        ),
        (
            "reduce_lr_on_plateau",
            {"warmup_updates": 4, "warmup_init_lr": 0.2},
            lambda t: min(0.2 + t * 0.2, 1),
        ),
        (
            "CosineLRScheduler",
            {
                "t_initial": 3,
                "t_mul": 1,
                "decay_rate": 0.5,
                "cycle_limit": 0,
                "lr_min": 0,
                "warmup_t": 1,
                "warmup_lr_init": 0,
            },
            lambda t: t and 0.5 ** ((t - 1) // 3) * (1 + math.cos(math.pi * ((t - 1) % 3) / 3)) / 2,
        ),
    ],
)
def test_the_migration_table_reproduces_the_other_formulas(name, arguments, formula):
    schedule = native_spelling({"class": name, "args": arguments | {"exp": math.exp}})
    assert schedule.values(9) == close([formula(t) for t in range(9)])


def test_it_is_a_real_scheduler_in_a_trainer():
    class Native(Toy):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = ScheduledLR(optimizer, Cosine(warmup=2), total_steps=10)
            assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    assert rates(model=Native(), max_steps=10) == close(COSINE_10_WARMUP_2)


def test_under_fabric_with_a_resume():
    def run(steps, resume):
        fabric, model = Fabric(accelerator="cpu"), torch.nn.Linear(1, 1)
        raw = SGD(model.parameters(), lr=1.0)
        model, optimizer = fabric.setup(model, raw)
        state = {"optimizer": optimizer, "scheduler": ScheduledLR(optimizer, Cosine(warmup=2), total_steps=10)}
        if resume:
            fabric.load("fabric.ckpt", state)
        for _ in range(steps):
            fabric.backward(model(torch.ones(1)).sum())
            optimizer.step()
            state["scheduler"].step()
        fabric.save("fabric.ckpt", state)
        return used(raw)

    assert run(4, False) + run(6, True) == close(COSINE_10_WARMUP_2)


def test_within_torchs_sequential_scheduler():
    optimizer = plain_optimizer(1.0)
    parts = [ScheduledLR(optimizer, Constant(warmup=2)), ScheduledLR(optimizer, Linear(length=2))]
    sequence = torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [3])
    assert curve(sequence, 6) == [[0], [0.5], [1], [1], [0.5], [0]]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda scheduler: pickle.loads(pickle.dumps(scheduler))])
def test_a_copy_goes_its_own_way(clone):
    scheduler = ScheduledLR(plain_optimizer(1.0), Linear(), total_steps=4)
    scheduler.step()
    assert curve(clone(scheduler), 3) == [[0.75], [0.5], [0.25]]
    assert current(scheduler.optimizer) == [0.75]


def test_a_group_added_later_and_lr_scale():
    scheduler = ScheduledLR(plain_optimizer(1.0), Linear(), total_steps=4)
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.5, "lr_scale": 0.5})
    scheduler.step()
    assert curve(scheduler, 2) == [[0.75, 0.1875], [0.5, 0.125]]


def test_loading_under_another_plan_warns():
    old = ScheduledLR(plain_optimizer(1.0), Linear(), total_steps=10)
    old.step(5)
    new = ScheduledLR(plain_optimizer(1.0), Linear(), total_steps=20)
    with pytest.warns(UserWarning, match="10 steps and is 20"):
        new.load_state_dict(old.state_dict())
    assert current(new.optimizer) == [0.75]


def test_errors():
    with pytest.raises(ValueError, match="total_steps"):
        ScheduledLR(plain_optimizer(1.0), Cosine())
    with pytest.raises(ValueError, match="plateau="):
        ScheduledLR(plain_optimizer(1.0), Constant()).observe(1.0)
    with pytest.raises(ValueError, match=r"observe\(\)"):
        ScheduledLR(plain_optimizer(1.0), Constant(), plateau=Plateau()).step(0.53)
    with pytest.raises(ValueError, match="step=-1"):
        ScheduledLR(plain_optimizer(1.0), Constant()).step(-1)
    with pytest.raises(ValueError, match="not a scalar"):
        ScheduledLR(plain_optimizer(1.0), Constant(), plateau=Plateau()).observe(torch.ones(2))
    with pytest.raises(ValueError, match="lr of group 0"):
        ScheduledLR(plain_optimizer(math.inf), Constant())


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("(t+1)/W", lambda t: min((t + 1) / 4, 1)),
        ("(t+1)/(W+1)", lambda t: min((t + 1) / 5, 1)),
        ("t/(W-1)", lambda t: min(t / 3, 1)),
        ("warmup_ratio", lambda t: t / 3 if t < 3 else (9 - t) / 6),
        ("WarmupDecayLR", lambda t: 0.1 + 0.9 * (math.log(t + 1) / math.log(4) if t < 4 else (9 - t) / 5)),
    ],
)
def test_the_migration_table_of_warmups(name, formula):
    arguments = {"W": 4, "ceil": math.ceil, "warmup_ratio": 0.25, "num_training_steps": 9}
    arguments |= {"warmup_num_steps": 4, "total_num_steps": 9, "warmup_min_lr": 0.1}
    assert native_spelling({"class": name, "args": arguments}).values(9) == close([formula(t) for t in range(9)])


def test_an_optimizer_that_sets_its_own_rate():
    with pytest.raises(ValueError, match="relative_step=False"):
        ScheduledLR(transformers.Adafactor([torch.zeros(1)]), Constant())


def test_a_cooldown_and_a_scale_in_a_plain_loop_with_a_reload():
    def build():
        return ScheduledLR(plain_optimizer(1.0), Constant(), cooldown=lr.Cooldown(4, shape="linear"))

    scheduler, seen = build(), []
    for step in range(7):
        if step == 1:
            scheduler.set_scale(0.5)
        if step == 2:
            scheduler.start_cooldown()
        if step == 4:
            state, scheduler = scheduler.state_dict(), build()
            scheduler.load_state_dict(state)
        seen += current(scheduler.optimizer)
        scheduler.step()
    assert seen == [1, 0.5, 0.5, 0.375, 0.25, 0.125, 0]


def test_a_plateau_starts_the_cooldown_in_a_plain_loop():
    cooldown = lr.Cooldown(2, when="plateau", shape="linear")
    scheduler, seen = ScheduledLR(plain_optimizer(1.0), Constant(), plateau=Plateau(patience=0), cooldown=cooldown), []
    for _ in range(5):
        seen += current(scheduler.optimizer)
        scheduler.step()
        scheduler.observe(1.0)
    assert seen == [1, 1, 1, 0.5, 0]


def test_a_length_in_epochs_is_refused_where_lightning_steps_at_each_update():
    model = Stock(lambda optimizer: {"scheduler": ScheduledLR(optimizer, Linear(), total_steps=3), "interval": "step"})
    with pytest.raises(ValueError, match="estimated_stepping_batches"):
        fit(model=model, max_epochs=3)
