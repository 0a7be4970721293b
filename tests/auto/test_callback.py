import copy
import io
import pickle
import re
from functools import partial

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import LightningDataModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

import lightning_lr
from lightning_lr import AutoLR, AutoPeak, DivergenceRecovery, Linear, ScheduleCallback, find_peak, preview
from tests.harness import (
    FALL,
    Scripted,
    Stock,
    Stream,
    Toy,
    at_step,
    close,
    every_step,
    fit,
    loader,
    printed,
    rates,
    recording,
    says,
    trainer_with,
    used,
)
from tests.tuning.test_peak import BEST, Known, OtherName

HALVING = partial(StepLR, step_size=1, gamma=0.5)
LINEAR_40 = [0, 0.5, *(1 - step / 38 for step in range(38))]
QUICK = AutoPeak(cost=120)


def unsearched(**options):
    return AutoLR(peak=None, **options)


def with_optimizer(cls, base=Toy, **options):
    class Model(base):
        def configure_optimizers(self):
            return cls(self.parameters(), **options)

    return Model()


def streaming():
    return DataLoader(Stream(4))


def stopper():
    return EarlyStopping("val_loss", patience=2)


CASES = {
    "max_steps": (lambda: ([], {"max_steps": 40, "batches": streaming()}), LINEAR_40),
    "max_epochs": (lambda: ([], {"max_epochs": 10}), LINEAR_40),
    "a limit on a stream": (
        lambda: ([], {"max_epochs": 10, "batches": streaming(), "limit_train_batches": 4}),
        LINEAR_40,
    ),
    "a length and max_time": (lambda: ([], {"max_epochs": 10, "max_time": {"days": 1}}), LINEAR_40),
    "early stopping": (
        lambda: ([stopper()], {"max_epochs": 10}),
        [0, 0.5, *[1] * 10, 1, 1 - 0.5**0.5],
    ),
    "epochs of a stream": (lambda: ([], {"max_epochs": 10, "batches": streaming()}), LINEAR_40),
    "epochs of a generator": (
        lambda: ([], {"max_epochs": 1, "batches": (each for each in range(8))}),
        [step / 100 for step in range(8)],
    ),
    "its own scheduler": (lambda: ([], {"max_epochs": 2, "model": Stock(HALVING)}), [1] * 4 + [0.5] * 4),
}


@pytest.mark.parametrize("name", CASES)
def test_it_chooses_and_prints_the_line_that_does_the_same(name):
    build, expected = CASES[name]
    more, options = build()
    with printed() as lines:
        assert rates(unsearched(), *more, **options) == close(expected)
    (code,) = [line.partition("callbacks=")[2] for line in lines if "AutoLR" in line]
    explicit = eval(code, vars(lightning_lr))
    more, options = build()
    assert rates(*explicit, *more, **options) == close(expected)
    assert isinstance(explicit[1], DivergenceRecovery)


def test_with_only_max_time_it_cools_down_at_the_deadline():
    auto = unsearched()
    values = rates(auto, batches=10**6, val=None, max_time={"seconds": 2})
    assert auto.rule.cooldown.when == "deadline"
    assert values[-1] < max(values) / 2


def test_with_no_end_it_cools_down_on_request():
    auto = unsearched()
    values = rates(auto, at_step(110, lambda _: auto.rule.start_cooldown()), batches=1000, max_epochs=-1)
    assert values == close([step / 100 for step in range(100)] + [1] * 10 + [1 - (t / 22) ** 0.5 for t in range(22)])


def test_it_replaces_a_scheduler_if_asked():
    assert rates(unsearched(replace_scheduler=True), model=Stock(HALVING), max_steps=40) == close(LINEAR_40)


def test_a_schedule_free_optimizer_gets_no_decay():
    model = with_optimizer(recording(AdamWScheduleFree), lr=1.0)
    assert rates(unsearched(), model=model, max_steps=40) == [0, 0.5] + [1] * 38


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_it_searches_and_a_resume_keeps_the_peak_and_the_choice(package):
    other = package == "pytorch_lightning"
    options = {"batches": 1000, "max_steps": 40} | ({"cls": pytorch_lightning.Trainer} if other else {})
    callbacks = pytorch_lightning.callbacks if other else lightning.pytorch.callbacks
    auto, again, model = AutoLR(QUICK), AutoLR(QUICK), OtherName if other else Known
    values = rates(auto, callbacks.ModelCheckpoint("steps", "{step}", every_n_train_steps=30), model=model(), **options)
    peak = auto.peak_search.peak
    assert (BEST / 2 < peak < 2 * BEST, values) == (True, close([peak * each for each in LINEAR_40]))
    resumed = model()
    more = callbacks.EarlyStopping("val_loss", strict=False)
    assert rates(again, more, model=resumed, ckpt="steps/step=30.ckpt", **options) == values[30:]
    assert (again.peak_search, again.events, len(resumed.runs)) == (auto.peak_search, auto.events, 1)


def test_a_constant_run_stays_constant_when_its_stopper_is_taken_away():
    fit(unsearched(), stopper(), every_step(), max_epochs=10)
    assert rates(unsearched(), max_epochs=10, ckpt="steps/step=6.ckpt")[:20] == [1] * 20


@pytest.mark.parametrize("own", [[], [DivergenceRecovery()]])
@pytest.mark.parametrize("first", [True, False])
def test_a_nan_batch_is_skipped_by_one_recovery(own, first):
    model, auto = Scripted(gradient={5: float("nan")}), unsearched()
    trainer = fit(*([auto, *own] if first else [*own, auto]), model=model, val=None, max_steps=40)
    assert model.moves == close([*LINEAR_40[:5], 0, *LINEAR_40[6:]])
    assert [event["step"] for event in auto.events if event["kind"] == "skip"] == [6]
    assert sum(isinstance(each, DivergenceRecovery) for each in trainer.callbacks) == 1


def test_a_second_fit_goes_on_with_one_rule():
    model, auto = Toy(), unsearched()
    trainer = fit(auto, stopper(), model=model, max_steps=4)
    trainer.fit_loop.epoch_loop.max_steps = 4
    with says(r"DivergenceRecovery\(\)\]"):
        trainer.fit(model, loader(4), loader(1))
    assert [type(each) for each in trainer.callbacks[:3]] == [AutoLR, DivergenceRecovery, ScheduleCallback]
    assert len(trainer.callbacks) == 4
    assert rates(auto, max_steps=40) == close(LINEAR_40)


def test_what_cannot_run_is_left_out_with_one_line():
    with says("leaves recovery out.*LBFGS"):
        trainer = fit(unsearched(), model=with_optimizer(torch.optim.LBFGS), max_steps=4)
    assert trainer.callbacks[1].schedule == Linear(warmup="5%")
    with says("finds its own rate"):
        assert rates(AutoLR(), model=with_optimizer(recording(Prodigy)), max_steps=40) == close(LINEAR_40)
    with says("no peak search.*generator"):
        assert rates(AutoLR(), batches=(step for step in range(40)), max_steps=40) == close(LINEAR_40)


def test_a_scheduler_that_cannot_be_followed_is_left_alone():
    class Manual(Stock):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.lr_schedulers().step()

    with says("AutoLR adds nothing.*manual optimization.*replace_scheduler=True"):
        assert rates(AutoLR(), model=Manual(HALVING), max_steps=3) == [1, 0.5, 0.25]


def test_beside_a_rule_or_without_an_optimizer_it_adds_nothing():
    auto = AutoLR()
    with says("has a rule on the rate already"):
        assert rates(auto, ScheduleCallback(Linear()), max_steps=4) == FALL
    model = Toy()
    model.configure_optimizers = lambda: None
    with says("has no optimizer"):
        assert fit(auto, model=model, max_steps=2).callbacks == [auto]
    assert (auto.rule, auto.peak_search, auto.events) == (None, None, [])


def test_asking_for_the_loaders_length_leaves_no_trace():
    class Data(LightningDataModule):
        calls = 0

        def train_dataloader(self):
            self.calls += 1
            return DataLoader(torch.randperm(40) + self.calls)

    def batches(*callbacks):
        seed_everything(0)
        model = Scripted()
        trainer_with(*callbacks, max_epochs=1).fit(model, Data())
        return model.batches

    assert batches(unsearched()) == batches()


def test_preview_and_find_peak_see_its_rule():
    trainer, model = trainer_with(AutoLR(), max_steps=40), Known()
    assert preview(trainer, model, loader(100)).values() == {"lr": close(LINEAR_40)}
    search = find_peak(trainer, model, loader(100), loader(1), cost=120)
    trainer.fit(model, loader(100), loader(1))
    assert max(used(trainer.optimizers[0])) == search.peak


@pytest.mark.parametrize("original", [AutoLR(QUICK), ScheduleCallback(Linear(warmup="5%"), peak=QUICK)])
def test_the_outcome_of_a_copy_reaches_the_original(original):
    twin = copy.deepcopy(copy.deepcopy(original))
    fit(twin, model=Known(), batches=1000, max_steps=40)
    assert (original.peak_search, original.events) == (twin.peak_search, twin.events)
    assert original.peak_search.applied
    assert pickle.loads(pickle.dumps(twin)).peak_search is None


def test_it_opens_with_the_allow_list():
    callbacks, file = [AutoLR(QUICK, recovery=False), ScheduleCallback(Linear()), DivergenceRecovery()], io.BytesIO()
    torch.save(callbacks, file)
    torch.serialization.add_safe_globals(lightning_lr.safe_globals())
    assert repr(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) == repr(callbacks)


@pytest.mark.parametrize("wrong", [{"peak": "best"}, {"peak": -1}, {"recovery": "no"}, {"replace_scheduler": 2}])
def test_a_wrong_argument(wrong):
    with pytest.raises(ValueError, match=re.escape(next(iter(wrong)))):
        AutoLR(**wrong)


@pytest.mark.parametrize("is_in_place", [True, False])
def test_code_that_sets_the_rate_by_hand_is_left_alone(is_in_place):
    class Setting(Toy):
        def on_train_batch_start(self, *_):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.5 ** (self.global_step + 1)

    class Halving(Toy):
        def on_train_batch_start(self, *_):
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] *= 0.5

    model = Halving if is_in_place else Setting
    with says("on_train_batch_start sets the rate by hand"):
        assert rates(AutoLR(), model=model(), max_steps=3) == [0.5, 0.25, 0.125]
    with pytest.warns(UserWarning, match="peak=2 has no effect"):
        fit(AutoLR(peak=2), model=model(), max_steps=1)


def test_a_finished_run_goes_on_without_it_at_the_codes_own_rate():
    fit(AutoLR(peak=0.5), max_steps=8).save_checkpoint("end.ckpt")
    with pytest.warns(UserWarning, match="following callbacks.*AutoLR"):
        assert rates(max_steps=10, ckpt="end.ckpt") == [1, 1]
    with pytest.warns(UserWarning, match="lr was 0 and is now 0.2667"):
        assert rates(AutoLR(peak=0.5), max_steps=16, ckpt="end.ckpt")[0] == close(0.5 * 8 / 15)


def test_a_cached_optimizer_trains_on_after_a_finished_checkpoint_was_loaded():
    fit(unsearched(), max_steps=8).save_checkpoint("end.ckpt")
    model = Toy()
    optimizer = model.configure_optimizers()
    model.configure_optimizers = lambda: optimizer
    fit(unsearched(), model=model, max_steps=8, ckpt="end.ckpt")
    assert rates(unsearched(), model=model, max_steps=40) == close(LINEAR_40)
