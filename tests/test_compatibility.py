"""The table in docs/devices.md of what works with what."""

import pytest
from lightning.pytorch import callbacks

from lightning_lr import AutoPeak, Cooldown, DivergenceRecovery, Linear, Plateau, ScheduleCallback, find_peak
from tests.harness import ROOT, at_step, close, loader, trainer_with, used
from tests.trainer.recovery.runs import scaler, spoil
from tests.tuning.test_peak import Known

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:lightning_lr")]

SECTION = (ROOT / "docs" / "devices.md").read_text().partition("## What works with what")[2].partition("\n## ")[0]
HEAD, *ROWS = [line.strip("| ").split(" | ") for line in SECTION.splitlines() if line.startswith("| ")]
CELLS = {(row[0], feature): cell for row in ROWS for feature, cell in zip(HEAD[1:], row[1:], strict=True)}


def steered():
    rule = ScheduleCallback(Linear(), budget="8 samples", cooldown=Cooldown("2 samples"))
    return [rule, at_step(2, lambda _: rule.set_scale(0.5)), at_step(4, lambda _: rule.start_cooldown())]


FEATURES = {
    "Schedules, plateau": lambda: [ScheduleCallback(Linear(), plateau=Plateau(patience=0))],
    "Cooldown, budget, scale": steered,
    "`restore_best`": lambda: [ScheduleCallback(Linear(), plateau=Plateau(patience=0, restore_best=True))],
    "Recovery": lambda: [ScheduleCallback(Linear()), DivergenceRecovery(), spoil(3)],
    '`peak="auto"`': lambda: [ScheduleCallback(Linear(), peak=AutoPeak(cost=30))],
    "`find_peak`": lambda: [ScheduleCallback(Linear())],
}


class Manual(Known):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        self.optimizers().step()
        return loss


def rates_with(feature, *more, manual=False, **options):
    model = (Manual if manual else Known)()
    model.automatic_optimization = not manual
    trainer = trainer_with(*FEATURES[feature](), *more, max_steps=8, **options)
    if feature == "`find_peak`":
        find_peak(trainer, model.float(), loader(2), loader(1), cost=30)
    trainer.fit(model.float(), loader(2), loader(1))
    return used(trainer.optimizers[0])


def test_every_cell_has_been_run_or_is_refused():
    assert {cell for (setting, _), cell in CELLS.items() if setting != "XLA"} == {"tested", "refused"}


def test_find_peak_is_refused_under_ddp_spawn():
    assert CELLS["`ddp_spawn`", "`find_peak`"] == "refused"
    with pytest.raises(ValueError, match="does not work under"):
        rates_with("`find_peak`", strategy="ddp_spawn", devices=2)


SETTINGS = {
    "16-bit mixed": lambda: ([], scaler(init_scale=4.0)),
    "bf16 mixed": lambda: ([], {"precision": "bf16-mixed"}),
    "Manual optimization": lambda: ([], {"manual": True}),
    "`WeightAveraging`": lambda: ([callbacks.WeightAveraging()], {}),
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_leaves_a_features_rates_as_they_are(setting, feature):
    if setting == "`WeightAveraging`" and not hasattr(callbacks, "WeightAveraging"):
        pytest.skip("Lightning has it from 2.6 on")
    more, options = SETTINGS[setting]()
    assert CELLS[setting, feature] == "tested"
    assert rates_with(feature, *more, **options) == close(rates_with(feature))
