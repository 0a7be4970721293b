import csv
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tests.harness import ROOT, close, current, plain_optimizer

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def logged(trainer):
    return {key: float(value) for key, value in trainer.callback_metrics.items()}


def halvings(accuracies, patience):
    """How often torch's own rule cuts on those readings."""
    optimizer = plain_optimizer(1.0)
    reference = ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=patience, eps=0)
    for accuracy in accuracies:
        reference.step(accuracy)
    return current(optimizer)[0]


def column(log_dir, key):
    with open(f"{log_dir}/metrics.csv") as file:
        return [float(row[key]) for row in csv.DictReader(file) if row[key]]


def test_digits(run, capsys):
    run("digits.py")
    accuracy, logs, picture = re.search(
        r"images: (.*)%\nLogs: (.*)\nPicture.*: (.*)\n$", capsys.readouterr().out
    ).groups()
    assert float(accuracy) >= 97
    assert Path(picture).read_bytes().startswith(b"\x89PNG")
    values = column(logs, "lr")
    # Two validations lie within the warmup, and the last comes after the last update.
    assert values[-1] == close(0.01 * halvings(column(logs, "val_acc")[2:24], patience=2))
    assert values[-1] < max(values) == 0.01


@pytest.mark.parametrize(("name", "highest"), [("with_mixin.py", 0.01), ("with_helper.py", 1e-5)])
def test_the_ways_in(run, name, highest):
    metrics = logged(run(name)["trainer"])
    assert 0 < metrics["lr"] <= highest
    assert metrics["val_acc"] > 0.9


@pytest.mark.parametrize("config", sorted((EXAMPLES / "configs").iterdir()), ids=lambda path: path.stem)
def test_each_config_trains_as_its_preview_says(run, config):
    run("with_cli.py", "preview", "--config", config, "--output", "rates.csv")
    flags = ["--config", config, "--seed_everything=0", "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=."]
    trainer = run("with_cli.py", "fit", *flags)["cli"].trainer
    metrics, planned = logged(trainer), float(Path("rates.csv").read_text().split(",")[-1])
    cuts = halvings(column(trainer.log_dir, "val_acc")[:-1], patience=1) if config.stem == "plateau" else 1
    assert metrics["lr"] == planned * cuts
    assert metrics["val_acc"] > 0.9


def test_finetune(run):
    names = run("finetune.py")
    metrics = logged(names["trainer"])
    assert [(event["group"], event["step"]) for event in names["schedule"].events if "group" in event] == [
        ("lr/unfrozen", 76)
    ]
    assert metrics["lr/unfrozen"] == close(metrics["lr/head"] * 0.75**3)
    assert metrics["val_acc"] > 0.8


def test_gan(run):
    assert logged(run("gan.py")["trainer"])["lr/0/critic"] == close(2e-3 / 380)


def test_weight_decay_and_momentum(run):
    metrics = logged(run("weight_decay_and_momentum.py")["trainer"])
    assert [metrics[key] for key in ("weight_decay/decay", "weight_decay/no_decay", "momentum/decay")] == pytest.approx(
        [0.4, 0, 0.95], abs=1e-3
    )


def test_cooldown_branches(run):
    names = run("cooldown_branches.py", "--shortest", 10)
    assert names["steps"] == 32 + 2 + 4 + 8
    assert names["losses"] == sorted(names["losses"], reverse=True)


@pytest.mark.parametrize(("overrides", "last"), [([], 0.01 / 70), (["schedule=step_lr", "rule.peak=3e-3"], 3e-3 / 4)])
def test_hydra(run, overrides, last, capsys):
    run("with_hydra.py", *overrides, "hydra/job_logging=none", "hydra/hydra_logging=none")
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(last, rel=1e-5)


def test_token_budget(run):
    first, resumed = run("token_budget.py", "--tokens", 20_000)["runs"]
    steps = [step for model in (first, resumed) for step in model.steps]
    consumed = [sum(tokens for tokens, _ in steps[:step]) for step in range(len(steps) + 1)]
    assert consumed[-2] < 20_000 <= consumed[-1]
    assert [rate for _, rate in steps] == close([0.01 * min(n / 1e3, 1, (20_000 - n) / 4e3) for n in consumed[:-1]])
    assert len(resumed.steps) > len(first.steps) > 1


def test_peak_search(run):
    found = run("peak_search.py")
    assert 1e-3 < found["search"].peak < 0.1
    assert found["scores"]["test_acc"] > 0.97
    assert Path("peak_search.png").exists()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon(run, said):
    assert run("muon.py", "--steps=20")["loss"] < 3.2
    assert "2 groups, peaks 0.01 to 0.02" in said[0]
