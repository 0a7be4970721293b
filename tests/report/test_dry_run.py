from functools import partial

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateFinder
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_lr import (
    Constant,
    Cooldown,
    Cosine,
    Linear,
    Plateau,
    ScheduleCallback,
    ScheduleMixin,
    find_peak,
    preview,
    with_schedule,
)
from tests.harness import Steps, Stream, Toy, checkpoint_at, loader, trainer_with, used
from tests.programs.two_ranks import Sharded


class Mixed(ScheduleMixin, Toy):
    schedule = Cosine(warmup="1ep")


class Helped(Toy):
    def configure_optimizers(self):
        return with_schedule(self, super().configure_optimizers(), Linear(warmup="25%"))


class Standalone(Steps, pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.build([1.0], 1.0)


def rule(schedule=None, **options):
    return ScheduleCallback(schedule or Linear(), **options)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: (trainer_with(rule(), max_epochs=3, accumulate_grad_batches=4, limit_train_batches=0.9), Toy()),
        lambda: (trainer_with(rule(interval="epoch"), GradientAccumulationScheduler({1: 4}), max_epochs=3), Toy()),
        lambda: (trainer_with(rule(groups=0), rule(Cosine(), groups=1), max_steps=7), Toy([1.0, 0.1])),
        lambda: (trainer_with(max_epochs=2), Mixed([0.5, 0.1])),
        lambda: (trainer_with(max_epochs=2), Helped()),
        lambda: (trainer_with(rule(), max_epochs=2, cls=pytorch_lightning.Trainer), Standalone()),
    ],
)
def test_its_values_are_those_that_the_run_then_uses(setting):
    trainer, model = setting()
    values = preview(trainer, model, loader(10), loader(1)).values()
    trainer.fit(model, loader(10), loader(1))
    assert list(values.values()) == [used(trainer.optimizers[0], group) for group in range(len(model.peaks))]
    assert values.keys() <= trainer.callback_metrics.keys()


def test_it_leaves_everything_as_it_was(tmp_path):
    class Data(LightningDataModule):
        combined = CombinedLoader([DataLoader(range(5), shuffle=True, generator=torch.Generator()), iter(range(5))])

        def setup(self, stage):
            self.noise = torch.rand(1)

        def train_dataloader(self):
            return self.combined

    class Finding(Toy):
        def configure_callbacks(self):
            return [LearningRateFinder()]

    data, model, trainer = Data(), Finding(), trainer_with(rule(), max_steps=5, logger=True)
    shuffled, stream = data.combined.flattened
    before = torch.get_rng_state().tolist(), shuffled.generator.get_state().tolist(), list(trainer.callbacks)
    assert preview(trainer, model, data).total_steps == 5
    assert before == (torch.get_rng_state().tolist(), shuffled.generator.get_state().tolist(), trainer.callbacks)
    assert (next(stream), data.combined.flattened[0], hasattr(data, "noise")) == (0, shuffled, False)
    assert not model.weights[0].any()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("options", "steps"), [({}, 2 * 3), ({"use_distributed_sampler": False}, 2 * 9)])
def test_several_devices_without_launching_them(options, steps):
    trainer = trainer_with(rule(), strategy="ddp", devices=2, num_nodes=2, max_epochs=2, **options)
    assert preview(trainer, Toy(), loader(9)).total_steps == steps


def test_a_sharded_model_without_its_process_group():
    trainer = trainer_with(rule(), strategy=ModelParallelStrategy(2, 1), devices=2, max_epochs=2)
    assert preview(trainer, Sharded(), loader(8)).total_steps == 8


def test_it_gives_the_runs_warnings_and_what_is_not_known():
    callback = rule(Cosine(warmup=50), plateau=Plateau(), cooldown=Cooldown(2))
    with pytest.warns(UserWarning, match="lies beyond"):
        text = " ".join(str(preview(trainer_with(callback, max_epochs=2), Toy(), loader(4))).split())
    assert "Warning: The end of the warmup (50 steps) lies beyond" in text
    assert "Not known in advance: plateau cuts" in text
    assert "Not known in advance: when Cooldown(length=2) starts" in text
    with pytest.warns(UserWarning, match="ends at step 8.*planned for 100"):
        preview(trainer_with(rule(total_steps=100), max_epochs=2), Toy(), loader(4))


def test_a_resume_under_another_plan():
    path = checkpoint_at(2, rule(), max_steps=4)
    with pytest.warns(UserWarning, match="plan differs"):
        result = preview(trainer_with(rule(), max_steps=5), Toy(), loader(4), ckpt_path=path)
    assert result.values() == {"lr": pytest.approx([0.6, 0.4, 0.2])}


def test_no_end_and_no_schedule():
    assert "no known end" in str(
        preview(trainer_with(rule(Constant(warmup=5)), max_epochs=-1), Toy(), DataLoader(Stream()))
    )
    with pytest.raises(ValueError, match="max_steps"):
        preview(trainer_with(rule(), max_epochs=1), Toy(), DataLoader(Stream()))
    with pytest.raises(ValueError, match="nothing to preview"):
        preview(trainer_with(max_epochs=1), Toy(), loader(1))


def test_users_names_stay_text(tmp_path):
    names = {"=cmd()": 1.0, r"$\oops$ [red]<b>": 0.5, "\x1b[31mred\nline": 0.25}
    result = preview(trainer_with(rule(), max_steps=4), Toy(names), loader(4))
    result.save("rates.svg")
    result.save("rates.csv")
    assert r"lr/$\oops$ [red]<b>" in str(result)
    assert r"lr/\x1b[31mred\nline" in str(result)
    assert "\x1b" not in str(result)
    assert r"lr/$\oops$ [red]&lt;b&gt;" in (tmp_path / "rates.svg").read_text()
    assert (tmp_path / "rates.csv").read_text().startswith("step,lr/=cmd(),")


def test_it_does_not_start_cuda(monkeypatch):
    trainer = trainer_with(ScheduleCallback(Linear()), max_steps=4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for module in (torch.cuda, torch.cuda.random):
        monkeypatch.setattr(module, "device_count", lambda: 1)
        monkeypatch.setattr(module, "_lazy_init", lambda: pytest.fail("CUDA was started"))
    assert preview(trainer, Toy(), loader(4)).values() == {"lr": [1, 0.75, 0.5, 0.25]}


@pytest.mark.filterwarnings("ignore:lightning_lr")
@pytest.mark.parametrize("rehearse", [preview, partial(find_peak, cost=8, apply=False)])
def test_a_setup_that_appends_leaves_the_later_fit_its_length(rehearse):
    class Appending(LightningDataModule):
        def __init__(self):
            super().__init__()
            self.parts = {"train": []}

        def setup(self, stage):
            self.parts["train"] += range(8)

        def train_dataloader(self):
            return DataLoader(self.parts["train"])

    data, trainer = Appending(), trainer_with(rule(), max_epochs=1, limit_val_batches=0)
    rehearse(trainer, Toy(), datamodule=data)
    trainer.fit(Toy(), data)
    assert used(trainer.optimizers[0]) == [1 - step / 8 for step in range(8)]
