import math
import pickle

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, GradientAccumulationScheduler
from torch.utils.data import DataLoader

from lightning_lr import WSD, Constant, Cosine, Exponential, Function, Linear, MultiStep, Plateau, ScheduleCallback
from tests.harness import COSINE_10_WARMUP_2, Stream, Toy, at_step, close, fit, loader, on, rates, stop, used


def falling(total):
    return close([1 - t / total for t in range(total)])


def test_the_weights_move_by_the_scheduled_rates():
    weights = [0.0]
    watcher = on("on_train_batch_end", lambda trainer: weights.append(trainer.lightning_module.weights[0][0].item()))
    recorded = rates(ScheduleCallback(Cosine(warmup=2)), watcher, max_steps=10)
    assert [a - b for a, b in zip(weights, weights[1:], strict=False)] == pytest.approx(COSINE_10_WARMUP_2)  # noqa: RUF007
    assert recorded == close(COSINE_10_WARMUP_2)


@pytest.mark.parametrize(
    ("total", "options"),
    [
        (12, {"max_epochs": 3}),
        (7, {"max_epochs": 3, "max_steps": 7}),
        (12, {"max_epochs": 3, "max_steps": 50}),
        (6, {"max_epochs": 3, "limit_train_batches": 2}),
        (9, {"batches": 10, "max_epochs": 3, "limit_train_batches": 0.55, "accumulate_grad_batches": 2}),
        (9, {"batches": 10, "max_epochs": 3, "accumulate_grad_batches": 4}),
        (5, {"batches": DataLoader(Stream()), "max_steps": 5}),
        (6, {"batches": DataLoader(Stream()), "max_epochs": 2, "limit_train_batches": 3}),
        (3, {"fast_dev_run": 3}),
    ],
)
def test_the_length_is_found(total, options):
    assert rates(ScheduleCallback(Linear()), **options) == falling(total)


def test_the_length_under_changing_accumulation():
    def run(schedule, scheduling):
        return rates(ScheduleCallback(schedule), GradientAccumulationScheduler(scheduling), batches=8, max_epochs=2)

    assert run(Linear(), {0: 1, 1: 4}) == falling(10)
    assert run(Constant(warmup="1.5ep"), {1: 4}) == close([t / 9 for t in range(10)])
    assert run(WSD("1ep", "linear"), {1: 4}) == [1] * 9 + [0.5]


def test_total_steps_overrides_it():
    assert rates(ScheduleCallback(Linear(), total_steps=5), batches=DataLoader(Stream(5)), max_epochs=1) == falling(5)


@pytest.mark.parametrize(
    "options", [{"max_epochs": 4}, {"max_steps": 8}, {"max_epochs": 4, "batches": DataLoader(Stream(2))}]
)
def test_by_epoch(options):
    assert rates(ScheduleCallback(Linear(), interval="epoch"), **{"batches": 2, **options}) == [
        rate for rate in (1, 0.75, 0.5, 0.25) for _ in range(2)
    ]


def test_by_epoch_where_the_step_takes_an_iterator():
    class Pulling(Toy):
        def training_step(self, dataloader_iter):
            return super().training_step(*next(dataloader_iter)[:2])

    assert rates(ScheduleCallback(Linear(), interval="epoch"), model=Pulling(), batches=2, max_epochs=2) == [
        1,
        1,
        0.5,
        0.5,
    ]


def test_a_run_stopped_within_an_epoch_and_continued():
    model, callback = Toy(), ScheduleCallback(Exponential(0.5), interval="epoch")
    trainer = fit(callback, at_step(1, stop), model=model, batches=2, max_epochs=3)
    trainer.should_stop = False
    trainer.fit(model, loader(2))
    assert used(trainer.optimizers[0]) == [0.5, 0.5, 0.25, 0.25]


def test_steps_become_epochs():
    callback = ScheduleCallback(MultiStep(["4 steps"], 0.5), interval="epoch")
    assert rates(callback, batches=2, max_epochs=3) == [1, 1, 1, 1, 0.5, 0.5]


@pytest.mark.parametrize(
    "schedule", [Cosine(), Constant(warmup="5%"), Function(lambda step, total: step / total)], ids=repr
)
@pytest.mark.parametrize("options", [{"batches": DataLoader(Stream()), "max_epochs": 1}, {"max_epochs": -1}])
def test_no_length_is_an_error_with_both_remedies(schedule, options):
    with pytest.raises(ValueError, match="max_steps.*total_steps"):
        fit(ScheduleCallback(schedule), **options)


def test_epochs_of_unknown_size_under_max_steps():
    with pytest.raises(ValueError, match="Set max_epochs"):
        fit(ScheduleCallback(Linear(), interval="epoch"), batches=DataLoader(Stream(2)), max_steps=4)


def test_only_a_schedule_that_needs_the_length_asks_for_it():
    assert rates(ScheduleCallback(Linear(warmup=1, length=3)), batches=DataLoader(Stream(3)), max_epochs=1) == [
        0,
        1,
        0.5,
    ]


def test_the_plan_is_said_once(said):
    fit(ScheduleCallback(Cosine(warmup="25%")), max_epochs=3)
    assert said == ["lightning_lr: lr (peak 1) over 12 steps: warmup 0-3, cosine 3-12"]


@pytest.mark.parametrize(
    "bad",
    [
        {"interval": "batch"},
        {"on_change": "ignore"},
        {"total_steps": 0},
        {"optimizer": -1},
        {"groups": []},
        {"new_group_warmup": "soon"},
        {"plateau": "val_loss"},
        {"cooldown": 100},
        {"schedule": "cosine"},
        {"hyperparameter": 3},
        {"log": "no"},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_construction(bad):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))}="):
        ScheduleCallback(**bad)


def test_a_lightning_scheduler_on_the_same_optimizer_is_refused():
    class Both(Toy):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(ValueError, match="StepLR.*replace_scheduler=True"):
        fit(ScheduleCallback(Cosine()), model=Both(), max_steps=2)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -0.1])
def test_no_bad_rate_reaches_the_optimizer(bad):
    model = Toy()
    with pytest.raises(ValueError, match="at step 2"):
        fit(ScheduleCallback(Function(lambda step, total: bad if step == 2 else 1)), model=model, max_steps=5)
    optimizer = model.trainer.optimizers[0]
    assert [*used(optimizer), optimizer.param_groups[0]["lr"]] == [1, 1, 1]
    with pytest.raises(ValueError, match="lr of group 0"):
        fit(ScheduleCallback(), model=Toy([bad]), max_steps=1)


def test_a_function_need_not_work_beyond_the_last_step():
    table = [0.5, 0.25]
    assert rates(ScheduleCallback(Function(lambda step, total: table[step])), max_steps=2) == table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": Cosine(warmup=100)}, "warmup .100 steps. lies beyond"),
        ({"schedule": MultiStep([4, 12])}, "milestone 12 lies beyond"),
        ({"schedule": MultiStep([20, 30], warmup=15), "plateau": Plateau()}, "warmup .15 steps. lies beyond"),
        ({"schedule": Constant(warmup=12), "plateau": Plateau()}, "never got a reading"),
    ],
)
def test_doubts_warn_once_and_the_run_goes_on(options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert len(rates(ScheduleCallback(**options), max_epochs=3)) == 12
    assert sum("lightning_lr" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("options", [{"schedule": Linear(), "total_steps": 100}, {"schedule": Linear(length=100)}])
def test_a_run_that_ends_long_before_its_curve_says_so_unless_it_was_stopped(options, said):
    fit(ScheduleCallback(**options), at_step(4, stop), max_epochs=3)
    assert len(said) == 1
    fit(ScheduleCallback(**options), max_epochs=3)
    assert "ends at step 12, but the schedule was planned for 100" in said[-1]


def test_fast_dev_run_is_silent():
    assert rates(ScheduleCallback(MultiStep([50], warmup=100), plateau=Plateau()), fast_dev_run=2) == [0, 0.01]


def test_a_wrapper_may_forward_every_hook():
    inner = ScheduleCallback(Linear())
    hooks = [name for name in dir(Callback) if name.startswith("on_")]
    forwarding = {name: staticmethod(lambda *a, name=name, **k: getattr(inner, name)(*a, **k)) for name in hooks}
    assert rates(inner, type("Wrapper", (Callback,), forwarding)(), max_steps=4) == falling(4)
    assert rates(type("Wrapper", (Callback,), forwarding)(), max_steps=4) == falling(4)


def test_a_used_callback_can_be_pickled():
    callback = ScheduleCallback(Linear())
    fit(callback, max_steps=2)
    assert rates(pickle.loads(pickle.dumps(callback)), max_steps=4) == falling(4)


def test_it_shows_its_options_and_they_cannot_be_set():
    callback = ScheduleCallback(Cosine(warmup=2), plateau=Plateau(patience=1), interval="epoch")
    assert (
        repr(callback) == "ScheduleCallback(schedule=Cosine(warmup=2), plateau=Plateau(patience=1), interval='epoch')"
    )
    assert (callback.schedule, callback.plateau, callback.cooldown) == (Cosine(warmup=2), Plateau(patience=1), None)
    with pytest.raises(AttributeError):
        callback.schedule = Linear()


def test_the_state_may_be_read_at_any_moment_and_that_changes_nothing():
    class Late(Toy):
        def on_train_epoch_end(self):
            self.log("late", 1.0)

    def run(reading):
        rule = ScheduleCallback(Exponential(0.9), interval="epoch", plateau=Plateau("late", factor=0.5, patience=0))

        def read(*args, **kwargs):
            if reading:
                assert rule.state_dict() == rule.state_dict()

        hooks = dict.fromkeys((name for name in dir(Callback) if name.startswith("on_")), read)
        before, last = type("Before", (Callback,), hooks)(), type("Last", (Checkpoint,), hooks)()
        return rates(before, rule, last, model=Late(), max_epochs=4, enable_checkpointing=True), rule.state_dict()

    assert run(True) == run(False)
    assert run(True)[0][::4] == close([1, 0.9, 0.81 / 2, 0.729 / 4])


def test_a_state_loaded_by_hand_can_be_read():
    callback, other = ScheduleCallback(Constant(warmup=2)), ScheduleCallback(Constant(warmup=2))
    fit(callback, max_steps=4)
    other.load_state_dict(callback.state_dict())
    assert (other.events, other.state_dict()) == (callback.events, callback.state_dict())
    assert other.events[0]["kind"] == "warmup_end"
