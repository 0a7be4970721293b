import csv
import itertools
import logging
import time
import types
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_lr import Budget, Constant, Cooldown, Linear, ScheduleCallback, preview
from lightning_lr.__main__ import main
from lightning_lr.trainer.budget import meter
from tests.harness import Toy, at_step, checkpoint_at, close, fit, on, rates, save_at, stop, told, trainer_with, used

EIGHTHS = [1 - t / 8 for t in range(8)]


def batches_of(*batches):
    return DataLoader([torch.zeros(batch) if isinstance(batch, int) else batch for batch in batches], batch_size=None)


def run_of(*batches):
    return {"batches": batches_of(*batches), "max_epochs": -1}


def on_80(schedule=None, **options):
    return ScheduleCallback(schedule or Linear(), budget="80 samples", **options)


TENS, FIVES = run_of(*[10] * 30), run_of(*[5] * 30)


@pytest.mark.parametrize("amount", ["10B tokens", "1e10 tokens", "10 b TOKENS", "10_000M tokens", "10000000k tokens"])
def test_amounts_as_people_type_them(amount):
    assert Budget(amount)._total == 10**10


@pytest.mark.parametrize("amount", [80, "80", "10B", "3ep", "50%", "0 samples", "-1 tokens", "nan tokens", "80 apples"])
def test_an_amount_needs_a_size_and_a_unit(amount):
    with pytest.raises(ValueError, match="budget"):
        ScheduleCallback(budget=amount)


@pytest.mark.parametrize("in_epoch", [3, 4, 30])
def test_the_curve_spans_the_budget_which_ends_the_run(in_epoch):
    validated = []
    watcher = on("on_validation_end", lambda trainer: validated.append(trainer.global_step))
    trainer = fit(on_80(), watcher, ModelCheckpoint("saved", "{step}"), **run_of(*[10] * in_epoch))
    assert used(trainer.optimizers[0]) == EIGHTHS
    assert validated[-1] == 8
    assert Path("saved/step=8.ckpt").exists()


def test_other_batches_after_a_resume_are_no_change_of_plan():
    path, resumed = checkpoint_at(4, on_80(), **TENS), on_80()
    assert rates(resumed, ckpt=path, **FIVES) == [0.5 - t / 16 for t in range(8)]
    assert rates(on_80(), ckpt=path, **FIVES, accumulate_grad_batches=2) == EIGHTHS[4:]
    assert "plan_change" not in [event["kind"] for event in resumed.events]


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"])
@pytest.mark.parametrize("place", [1, -1])
def test_a_resume_from_any_hook(hook, place):
    fit(*[on_80(), save_at(3, hook)][::place], **TENS)
    assert rates(on_80(), ckpt="saved.ckpt", **TENS) == EIGHTHS[3:]


def test_a_ramp_of_batch_sizes():
    sizes = [2, 4, 8, 16, 20, 20, 20]
    assert rates(on_80(), **run_of(*sizes)) == close([1 - sum(sizes[:t]) / 80 for t in range(7)])


def test_a_spent_budget_stays_spent_until_it_is_raised(said):
    path = checkpoint_at(8, on_80(Constant()), **TENS)
    assert rates(on_80(Constant()), ckpt=path, **TENS) == []
    assert "spent its budget" in " ".join(said)
    with pytest.warns(UserWarning, match="was 80 samples and is 100 samples"):
        assert rates(ScheduleCallback(Constant(), budget="100 samples"), ckpt=path, **TENS) == [1, 1]


@pytest.mark.parametrize("warmup", ["20 samples", "25%", 2, "2 steps"])
def test_a_warmup_in_the_unit_in_percent_or_in_steps(warmup):
    expected = [0, 0.5, *(1 - t / 6 for t in range(6))]
    assert rates(on_80(Linear(warmup=warmup)), **TENS) == close(expected)


def test_the_curve_spans_from_where_a_warmup_in_steps_ended():
    path = checkpoint_at(3, on_80(Linear(warmup=2)), **run_of(20, 20, 10, 10, 10, 10))
    assert rates(on_80(Linear(warmup=2)), ckpt=path, **TENS) == close([0.75, 0.5, 0.25])


@pytest.mark.parametrize("schedule", [Linear(warmup="5 tokens"), Linear(warmup="1ep"), Linear(length="4 steps")])
def test_other_mixtures_are_refused(schedule):
    with pytest.raises(ValueError, match="sample"):
        fit(on_80(schedule), **TENS)


def test_a_length_in_tokens_needs_a_budget():
    with pytest.raises(ValueError, match="budget"):
        fit(ScheduleCallback(Linear(warmup="5 tokens")), max_steps=8)


def test_a_checkpoint_that_counted_nothing_is_refused():
    path = checkpoint_at(2, ScheduleCallback(Linear()), max_steps=4)
    with pytest.raises(ValueError, match="does not say how many samples"):
        fit(on_80(), ckpt=path, **TENS)


def test_the_trainers_own_limit_is_told():
    with pytest.warns(UserWarning, match="50") as caught:
        assert rates(on_80(), **TENS, max_steps=5) == EIGHTHS[:5]
    assert "after about 50 of the budget's 80 samples" in told(caught)[0]
    assert rates(on_80(), **TENS, max_steps=8) == EIGHTHS


IDS = torch.ones(2, 5, dtype=torch.long)


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ({"input_ids": IDS.repeat(2, 1), "attention_mask": torch.cat([IDS, IDS * 0])}, None),
        ({"labels": IDS[0], "input_ids": IDS}, None),
        ([torch.zeros(3), IDS, IDS[0]], None),
        ({"length": 10}, lambda batch: batch["length"]),
    ],
)
def test_how_tokens_are_counted(batch, count, caplog):
    with caplog.at_level(logging.INFO):
        callback = ScheduleCallback(Linear(), budget=Budget("80 tokens", count=count))
        assert rates(callback, **run_of(*[batch] * 9)) == EIGHTHS
    assert ("tokens are counted by" if count else "attention_mask") in caplog.text


@pytest.mark.parametrize("count", [None, lambda batch: -1, lambda batch: batch])
def test_a_batch_that_cannot_be_counted(count):
    with pytest.raises(ValueError, match="count=function"):
        fit(ScheduleCallback(budget=Budget("80 tokens", count=count)), **TENS)


@pytest.mark.parametrize("length", ["40 samples", "50%"])
def test_a_cooldown_in_the_unit(length):
    callback = on_80(Constant(), cooldown=Cooldown(length, shape="linear"))
    assert rates(callback, at_step(2, lambda _: callback.start_cooldown()), **TENS) == [1, 1, 1, 0.75, 0.5, 0.25]


def test_the_amount_is_logged():
    fit(on_80(), **TENS | {"logger": CSVLogger("logs", version=0), "log_every_n_steps": 1})
    rows = csv.DictReader(Path("logs/lightning_logs/version_0/metrics.csv").read_text().splitlines())
    logged = {int(row["step"]): float(row["consumed_samples"]) for row in rows if row["consumed_samples"]}
    assert logged == {step: 10 * (step + 1) for step in range(8)}


def test_reports_show_the_unit(capsys):
    assert "samples" in str(preview(trainer_with(on_80(), max_epochs=-1), Toy(), TENS["batches"]))
    main(["explain", checkpoint_at(4, on_80(), **TENS)])
    assert "samples" in capsys.readouterr().out


@pytest.fixture
def minute_steps(monkeypatch):
    """A model whose every step takes a minute by the clocks that the Timer and the budget read."""
    now = [0.0]
    clock = types.SimpleNamespace(**vars(time) | {"monotonic": lambda: now[0]})
    monkeypatch.setattr(meter, "time", clock)
    monkeypatch.setattr(f"{Timer.__module__}.time", clock)

    class Slow(Toy):
        def on_before_backward(self, loss):
            now[0] += 60

    return Slow


def test_a_time_budget_continues_across_resumes(minute_steps):
    def callback():
        return ScheduleCallback(Linear(), budget="8min")

    path = checkpoint_at(3, callback(), model=minute_steps(), max_epochs=-1)
    assert rates(callback(), model=minute_steps(), max_epochs=-1, ckpt=path) == EIGHTHS[3:]


def test_max_time_alone_is_the_clock(minute_steps):
    options = {"max_time": {"minutes": 8}, "max_epochs": -1}
    assert rates(ScheduleCallback(Linear()), model=minute_steps(), **options) == EIGHTHS


def test_real_time_ends_the_run():
    seen = rates(ScheduleCallback(Linear(), budget="0.3s"), max_epochs=-1)
    assert seen[0] == 1
    assert all(earlier > later > 0 for earlier, later in itertools.pairwise(seen))


def test_the_last_step_is_saved_where_the_saver_would_miss_it():
    fit(on_80(), ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1), **TENS)
    assert sorted(path.name for path in Path("saved").iterdir()) == ["budget-step=8.ckpt", "step=5.ckpt"]


def test_counts_on_a_device_are_read_only_at_a_settling():
    sizes, reads = [1 + batch * 3 % 7 for batch in range(60)], []

    class OnDevice(torch.Tensor):
        device = torch.device("cuda")

        def __float__(self):
            reads.append(1)
            return super().__float__()

    budget = Budget("100 samples", count=lambda batch: torch.tensor(len(batch)).as_subclass(OnDevice))
    seen = rates(ScheduleCallback(Linear(), budget=budget), **run_of(*sizes))
    assert [seen[step] for step in (1, 11, 21)] == close([1 - sum(sizes[:step]) / 100 for step in (1, 11, 21)])
    assert seen[2:11] == close([1 - sizes[0] * step / 100 for step in range(2, 11)])
    assert 3 < len(reads) < 8


def test_a_timer_that_starts_again_lengthens_the_schedule(minute_steps):
    class ForEachJob(Timer):
        def load_state_dict(self, state_dict):
            pass

    def job(**options):
        callbacks = ScheduleCallback(Linear()), ForEachJob({"minutes": 4}), save_at(4)
        return rates(*callbacks, model=minute_steps(), max_epochs=-1, **options)

    assert job() == [1, 0.75, 0.5, 0.25]
    with pytest.warns(UserWarning, match="Timer has started again|was 240 seconds and is 480"):
        assert job(ckpt="saved.ckpt") == EIGHTHS[4:]


def test_a_first_step_that_takes_the_whole_warmup_is_told(minute_steps):
    with pytest.warns(UserWarning, match="One update took 60 seconds"):
        fit(ScheduleCallback(Linear(warmup="10%"), budget="5min"), model=minute_steps(), max_epochs=-1)


def test_a_warmup_in_steps_is_not_read_as_seconds(said):
    assert rates(ScheduleCallback(Linear(warmup=100), budget="60s"), at_step(2, stop), max_epochs=-1) == [0, 0.01]
    assert "warmup of 100 steps, then linear" in " ".join(said)
