from pathlib import Path

import pytest
import pytorch_lightning

from lightning_lr import AutoLR, AutoPeak, Linear, ScheduleCallback, in_trial
from tests.auto.test_callback import HALVING, LINEAR_40
from tests.harness import (
    FALL,
    ROOT,
    Stock,
    Toy,
    close,
    every_step,
    fit,
    loader,
    printed,
    python,
    rates,
    trainer_with,
    used,
)
from tests.tuning.test_peak import BEST, Known, OtherName


@pytest.fixture
def variable(monkeypatch):
    return lambda value: monkeypatch.setenv("LIGHTNING_LR", value)


@pytest.fixture
def config(variable):
    def write(text):
        Path("rule.yaml").write_text(text)
        variable("rule.yaml")

    return write


@pytest.mark.parametrize(("model", "options"), [(Known, {}), (OtherName, {"cls": pytorch_lightning.Trainer})])
def test_auto_adds_autolr_under_both_names(variable, model, options):
    variable("auto")
    with printed() as lines:
        trainer = fit(model=model(), batches=1000, val=1, max_steps=160, **options)
    (auto,) = [each for each in trainer.callbacks if isinstance(each, AutoLR)]
    assert BEST / 2 < max(used(trainer.optimizers[0])) == auto.peak_search.peak < 2 * BEST
    assert sum("AutoLR" in line for line in lines) == 1


@pytest.mark.parametrize("value", ["auto", "rule.yaml"])
def test_it_stays_out_of_a_trainer_with_a_rule_and_of_its_trials_and_of_other_stages(config, variable, value):
    config("schedule: Cosine")
    variable(value)
    with printed() as lines:
        assert rates(ScheduleCallback(Linear()), max_steps=4) == FALL
        assert rates(AutoLR(peak=1.0), max_steps=40) == close(LINEAR_40)
        trainer_with().validate(Toy(), loader(1), verbose=False)
        model = Known()
        fit(ScheduleCallback(peak=AutoPeak(cost=120)), model=model, batches=100, max_steps=40)
    assert (sum("AutoLR" in line for line in lines), any("LIGHTNING_LR" in line for line in lines)) == (1, False)
    assert {len(set(used(run[0]))) for run in model.runs} == {1}
    assert not in_trial(model.trainer)


def test_a_list_of_callbacks_that_outlives_the_variable_adds_nothing(variable):
    variable("auto")
    kept = trainer_with().callbacks
    variable(" ")
    assert rates(*kept, max_steps=2) == [1, 1]


@pytest.mark.parametrize(
    "text",
    [
        "schedule: Linear",
        "\ufeffschedule:\r\n  class_path: lightning_lr.Linear\r\nplateau: null\r\nmodel: {width: 3}\r\nown_flag: 1",
        "fit:\n  schedule: Linear\n  schedule_options: {peak: 1e0}",
    ],
)
def test_a_file_gives_the_rule_and_a_resume_goes_on(config, text):
    config(text)
    assert rates(every_step(), model=Stock(HALVING), max_steps=4) == FALL
    assert rates(model=Stock(HALVING), max_steps=4, ckpt="steps/step=2.ckpt") == FALL[2:]


def test_a_file_with_all_four_parts(config):
    config(
        "schedule: Constant\nplateau: {patience: 0, factor: 0.5}\ncooldown: {length: 2, when: request}\n"
        "schedule_options: {peak: 2}"
    )
    assert rates(max_epochs=3) == [2] * 8 + [1] * 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "sets none of"),
        ("- a list", "sets none of"),
        ("schedule: [", "no YAML"),
        ("schedule: Cosin", "Did you mean 'Cosine'"),
        ("schedule: Linear\nplateu: {}", "Did you mean 'plateau'"),
        ("schedule: Linear\npeak: 0.1", "peak belongs under schedule_options"),
        ("schedule: {class_path: Cosine, warmup: 10}", "under init_args"),
        ("schedule_options: {peak: -1}", "peak"),
        pytest.param("#" * 2**21, "at most 1,048,576 bytes", id="large"),
    ],
)
def test_a_wrong_file_is_refused_when_the_trainer_is_built(config, text, cause):
    config(text)
    with pytest.raises(ValueError, match=f"LIGHTNING_LR='rule.yaml' is not valid: .*{cause}"):
        trainer_with()


@pytest.mark.parametrize("value", ["1", "Auto", "off", ".", "missing.yaml", "x" * 5000])
def test_any_other_value_is_an_error(variable, value):
    variable(value)
    with pytest.raises(ValueError, match='Give "auto" or the path of a YAML file'):
        trainer_with()


@pytest.mark.slow
def test_unset_it_imports_nothing():
    program = "import sys, lightning_lr_entry_point as e; print(e.callbacks(), 'lightning_lr' in sys.modules)"
    assert python("-c", program).stdout == "[] False\n"
    assert trainer_with().callbacks == []


@pytest.mark.slow
def test_under_ddp(variable):
    variable("auto")
    result = python(ROOT / "tests" / "programs" / "without_our_code.py")
    assert result.returncode == 0, result.stderr
    first, second = (Path(f"rank {rank}").read_text().split() for rank in (0, 1))
    assert first == second
    assert (float(first[0]), max(map(float, first)) > 0.01) == (0, True)
