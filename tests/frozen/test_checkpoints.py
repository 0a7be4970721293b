"""Files that earlier releases saved open whole, and go on as the runs that saved them did. Never write them anew."""

import json
import sys

import pytest
import torch

from lightning_lr import Cosine, Function
from lightning_lr.__main__ import main
from tests.frozen import cases
from tests.harness import DATA, close, plain_optimizer, used


def frozen(suffix):
    found = [
        pytest.param(record.with_name(name), expected, id=f"{record.parent.name}/{name}")
        for record in sorted(DATA.glob("version_*/expected.json"))
        for name, expected in json.loads(record.read_text()).items()
        if name.endswith(suffix)
    ]
    assert found
    return pytest.mark.parametrize(("path", "expected"), found)


def flat(nested):
    return [item for inner in nested for item in flat(inner)] if isinstance(nested, list) else [nested]


@frozen(".ckpt")
def test_a_checkpoint_resumes(path, expected):
    if path.stem == "closure" and sys.version_info[:2] != (3, 11):
        pytest.skip("a lambda's name depends on its bytecode")
    trainer, updates = cases.train(cases.CHECKPOINTS[path.stem], ckpt=path)
    if path.stem == "recovered":
        # 0.2.0 called the optimizer in the six skipped steps, and then halved the rate again for the bad batches.
        assert flat(updates) == close([2 * each for each in flat(expected["updates"][0][6:])])
        earlier = [event for event in expected["events"][0] if event[1] <= 20]
        assert cases.events_of(trainer) == [[*earlier, *(["skip", step] for step in range(21, 27))]]
        return
    assert flat(updates) == close(flat(expected["updates"]))
    assert cases.events_of(trainer) == expected["events"]


@frozen(".ckpt")
def test_explain_reads_a_checkpoint(path, expected, capsys):
    assert main(["explain", str(path), "--json"]) == 0
    for rule, events in zip(json.loads(capsys.readouterr().out)["rules"], expected["events"], strict=True):
        assert [[event["kind"], event["step"]] for event in rule["events"]] == events[: len(rule["events"])]
        if rule["hyperparameter"] == "lr" and path.stem not in ("swa", "due_validation", "cooldown_by_deadline"):
            next_rates = [group[0] for optimizer in expected["updates"] for group in optimizer[0]]
            assert all(value in next_rates for value in rule["values"].values())
    assert main(["explain", str(path), "--output", "rates.csv"]) == 0


@frozen(".pt")
def test_a_schedulers_state_loads(path, expected):
    scheduler = cases.SCHEDULERS[path.stem](plain_optimizer(1.0, 0.1))
    scheduler.load_state_dict(torch.load(path, weights_only=True))
    assert flat(cases.drive(scheduler, range(9, 16))) == close(flat(expected))


@frozen(".yaml")
@pytest.mark.slow
def test_a_saved_config_runs(path, expected):
    assert used(cases.run_cli(f"--config={path}").trainer.optimizers[0]) == close(expected)


@frozen("hparams.ckpt")
def test_schedules_among_the_hyperparameters_load(path, expected):
    assert torch.load(path, weights_only=True)["hyper_parameters"] == {
        "schedule": Cosine(warmup="1ep") * Function(cases.harmonic),
        "plateau": cases.HALVING,
    }
