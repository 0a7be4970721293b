"""A rule with no schedule keeps the module's own scheduler. Stock Lightning gives the expected rates."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.optim import lr_scheduler as torchs
from torch.utils.data import DataLoader
from transformers import get_cosine_schedule_with_warmup

from lightning_lr import (
    AutoPeak,
    Cooldown,
    Cosine,
    DivergenceRecovery,
    Linear,
    Plateau,
    ScheduleCallback,
    ScheduledLR,
    preview,
)
from tests.harness import (
    LIGHTNING,
    SGD,
    Stream,
    Toy,
    at_step,
    close,
    every_step,
    fit,
    loader,
    rates,
    trainer_with,
    used,
)
from tests.trainer.recovery.runs import spoil
from tests.tuning.test_peak import BEST, Known

TIMM = []


@pytest.fixture(autouse=True)
def _with_timm(timm):
    TIMM[:] = [timm]


READINGS = [3.0, 2.0, 2.5, 2.6, 1.0, 1.5, 1.6, 1.7, 1.8, 0.5, 0.9, 0.9, 0.9] * 2


class Own:
    def __init__(self, build, hook=None):
        super().__init__((1.0, 0.1), *([lambda module: READINGS[module.global_step]] * (not isinstance(self, Known))))
        self.build_schedulers = build
        if hook is not None:
            self.__class__ = type("Hooked", (type(self),), {"lr_scheduler_step": hook})

    def configure_optimizers(self):
        optimizer = SGD(self.groups(), momentum=0.9)
        built = self.build_schedulers(optimizer, self)
        return [optimizer], built if isinstance(built, list) else [built]


class Model(Own, Toy):
    pass


def by(interval, scheduler, **config):
    return {"scheduler": scheduler, "interval": interval, **config}


def plateau(optimizer, interval="epoch", **config):
    return by(interval, torchs.ReduceLROnPlateau(optimizer, factor=0.5, patience=0), monitor="val_loss", **config)


def in_sequence(optimizer):
    parts = [torchs.LinearLR(optimizer, 0.1, total_iters=3), torchs.CosineAnnealingLR(optimizer, 20, eta_min=0.01)]
    return torchs.SequentialLR(optimizer, parts, [3])


def timms(optimizer, in_epochs):
    return TIMM[0].CosineLRScheduler(optimizer, 6, warmup_t=2, warmup_lr_init=0.01, lr_min=0.02, t_in_epochs=in_epochs)


CASES = {
    "by epoch": [lambda o, _: torchs.StepLR(o, 2, 0.5)],
    "every second epoch": [lambda o, _: by("epoch", torchs.ExponentialLR(o, 0.5), frequency=2)],
    "every third batch": [lambda o, _: by("step", torchs.ExponentialLR(o, 0.5), frequency=3)],
    "in sequence": [lambda o, _: by("step", in_sequence(o))],
    "one cycle": [lambda o, m: by("step", torchs.OneCycleLR(o, [2, 0.3], m.trainer.estimated_stepping_batches))],
    "noam": [lambda o, _: by("step", torchs.LambdaLR(o, lambda t: min((t + 1) ** -0.5, (t + 1) / 8) / 10))],
    "down to 0": [lambda o, _: by("step", torchs.LinearLR(o, 1, 0, 4))],
    "reads the step": [lambda o, m: by("step", torchs.LambdaLR(o, lambda _: 0.9**m.global_step))],
    "a step and an epoch": [lambda o, _: [by("step", torchs.LinearLR(o, 0.25, 1, 3)), torchs.StepLR(o, 2, 0.5)]],
    "transformers": [lambda o, _: by("step", get_cosine_schedule_with_warmup(o, 3, 20))],
    "timm by epoch": [lambda o, _: timms(o, True), lambda m, s, _: s.step(epoch=m.current_epoch + 1)],
    "timm by step": [
        lambda o, _: by("step", timms(o, False)),
        lambda m, *_: m.lr_schedulers().step_update(m.global_step),
    ],
    "ours": [lambda o, _: by("step", ScheduledLR(o, Cosine(warmup=2), total_steps=20))],
    "plateau": [lambda o, _: plateau(o)],
    "plateau every second epoch": [lambda o, _: plateau(o, frequency=2)],
    "plateau by step": [lambda o, _: plateau(o, "step", frequency=2, strict=False)],
    "plateau and a decay": [lambda o, _: [torchs.ExponentialLR(o, 0.9), plateau(o)]],
}
SETTINGS = [{}, {"accumulate_grad_batches": 2, "batches": 5}, {"val_check_interval": 3}]


def both_groups(*callbacks, case, **options):
    (optimizer,) = fit(*callbacks, model=Model(*CASES[case]), **{"max_epochs": 5} | options).optimizers
    return [[used(optimizer, group, key) for group in (0, 1)] for key in ("lr", "momentum")]


def flat(nested, start=0):
    return [value for part in nested for values in part for value in values[start:]]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_rates_are_stock_lightnings_also_after_a_resume(case, options):
    stock = both_groups(case=case, **options)
    assert flat(both_groups(ScheduleCallback(), every_step(), case=case, **options)) == close(flat(stock))
    for step in (7, 12):
        resumed = both_groups(ScheduleCallback(), case=case, ckpt=f"steps/step={step}.ckpt", **options)
        assert flat(resumed) == close(flat(stock, step))


@pytest.mark.parametrize("case", ["by epoch", "in sequence", "one cycle", "timm by epoch"])
def test_checkpoints_pass_between_stock_lightning_and_the_rule(case):
    stock = both_groups(every_step("stock"), case=case)
    both_groups(ScheduleCallback(), every_step("ours"), case=case)
    assert flat(both_groups(ScheduleCallback(), case=case, ckpt="stock/step=7.ckpt")) == close(flat(stock, 7))
    if LIGHTNING.release >= (2, 5):  # Before that, stock Lightning repeats a batch at such a resume.
        assert flat(both_groups(case=case, ckpt="ours/step=7.ckpt")) == close(flat(stock, 7))


@pytest.mark.parametrize("case", ["by epoch", "one cycle", "noam", "timm by epoch"])
def test_the_peak_is_the_highest_rate_and_preview_shows_it(case):
    stock = both_groups(case=case)[0][0]
    scaled = both_groups(ScheduleCallback(peak=0.01), case=case)[0][0]
    assert max(scaled) == pytest.approx(0.01, rel=0.03)
    assert scaled == close([rate * scaled[3] / stock[3] for rate in stock])
    shown = preview(trainer_with(ScheduleCallback(peak=0.01), max_epochs=5), Model(*CASES[case]), loader(4))
    assert shown.values()["lr/0"] == close(scaled)


def test_a_scale_a_rewind_and_a_cooldown_come_on_top():
    rule = ScheduleCallback(cooldown=Cooldown(2, shape="linear"))
    events = at_step(1, lambda _: rule.set_scale(0.5)), spoil(3), at_step(9, lambda _: rule.start_cooldown())
    found = both_groups(rule, DivergenceRecovery(), *events, case="by epoch")[0][0]
    assert found == [1, 0.5, 0.5, *[0.25] * 4, 0.125, 0.125, 0.0625]


def test_recovery_alone():
    assert (
        both_groups(DivergenceRecovery(), spoil(3), case="by epoch", max_epochs=3)[0][0]
        == [1] * 3 + [0.5] * 4 + [0.25] * 4
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lightning_lr")
@pytest.mark.parametrize("case", ["by epoch", "one cycle", "plateau"])
def test_the_search(case):
    rule, model = ScheduleCallback(peak=AutoPeak(cost=160)), type("Searched", (Own, Known), {})(*CASES[case])
    assert BEST / 2 < max(rates(rule, model=model, batches=10, max_epochs=4)) < 2 * BEST


def test_its_plateau_may_be_slower_than_early_stopping():
    assert rates(
        ScheduleCallback(), EarlyStopping("val_loss", patience=1), model=Model(*CASES["plateau"]), max_epochs=1
    )


class Custom(torchs.ReduceLROnPlateau):
    def step(self, metric):
        pass


def stepping_by_itself():
    model = Model(*CASES["by epoch"])
    model.on_train_batch_end = lambda *_: model.lr_schedulers().step()
    return model


def manual():
    model = Model(*CASES["by epoch"])
    model.automatic_optimization = False
    return model


def from_the_third_epoch(module, scheduler, metric):
    if module.current_epoch > 1:
        scheduler.step(metric)


class ByTheLoss(Model):
    def lr_scheduler_step(self, scheduler, metric):
        if self.trainer.callback_metrics.get("val_loss", 0) > 0.5:
            scheduler.step()


def writes(module, *_):
    module.trainer.optimizers[0].param_groups[0]["lr"] = 0.5 + module.global_step


@pytest.mark.parametrize(
    ("rule", "options", "reason"),
    [
        ({"schedule": Linear()}, {}, "replace_scheduler=True"),
        ({"groups": 0}, {}, "sets all groups"),
        ({"plateau": Plateau()}, {"model": lambda: Model(*CASES["plateau"])}, "has a plateau rule too"),
        ({}, {"model": lambda: Model(CASES["plateau"][0], lambda _, each, metric: each.step(-metric))}, "own way"),
        ({}, {"model": lambda: Model(CASES["plateau"][0], from_the_third_epoch)}, "own way"),
        ({}, {"model": lambda: ByTheLoss(*CASES["by epoch"])}, "reads callback_metrics"),
        ({}, {"model": manual}, "under manual optimization"),
        ({}, {"model": stepping_by_itself}, "outside lr_scheduler_step"),
        ({}, {"model": lambda: Model(CASES["by epoch"][0], writes)}, "writes to the optimizer"),
        ({}, {"model": lambda: Model(lambda o, _: by("epoch", Custom(o), monitor="val_loss"))}, "in its own way"),
        ({}, {"model": lambda: Model(*CASES["every third batch"]), "batches": DataLoader(Stream(4))}, "not known"),
    ],
)
def test_what_cannot_be_followed_is_refused(rule, options, reason):
    model = options.get("model", lambda: Model(*CASES["by epoch"]))()
    with pytest.raises(ValueError, match=reason):
        fit(ScheduleCallback(**rule), **options | {"model": model, "max_steps": 8})
    assert model.global_step <= 1


def test_a_rule_whose_parameters_get_no_gradient_is_told():
    model = Toy()
    model.placeholder = torch.nn.Parameter(torch.zeros(1))
    model.configure_optimizers = lambda: SGD([model.placeholder], lr=0.05)
    with pytest.warns(UserWarning, match="No parameter of lr got a gradient in the first 8 updates"):
        fit(ScheduleCallback(), model=model, max_steps=12)
