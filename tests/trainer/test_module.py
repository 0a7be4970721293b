"""The mixin and the helper, and that every way in gives the same rates."""

import inspect
import os
import warnings

import pytest
import pytorch_lightning
import torch
import yaml
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from omegaconf import OmegaConf
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_lr import (
    Constant,
    Cooldown,
    Cosine,
    Function,
    Linear,
    Plateau,
    ScheduleCallback,
    ScheduleMixin,
    with_schedule,
)
from lightning_lr.cli import ScheduleCLI
from lightning_lr.trainer.options import HelperOptions
from tests.harness import (
    COSINE_10_WARMUP_2,
    FALL,
    QUIET,
    SGD,
    Steps,
    Toy,
    checkpoint_at,
    close,
    every_step,
    fit,
    loader,
    needs_lightning,
    rates,
    trainer_with,
    used,
)

HALVING = Plateau(factor=0.5, patience=0)
PLANS = {
    "cosine": ({"schedule": Cosine(warmup=2)}, COSINE_10_WARMUP_2),
    "plateau": ({"schedule": Constant(warmup=1), "plateau": HALVING}, [0, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125]),
    "by epoch": ({"schedule": Linear(), "interval": "epoch"}, [1, 1, 0.8, 0.8, 0.6, 0.6, 0.4, 0.4, 0.2, 0.2]),
    "cooldown": ({"plateau": HALVING, "cooldown": Cooldown(4, when="plateau", shape="linear")}, [1] * 4 + FALL),
}


def by_callback(plan, base=Toy):
    return base(), [ScheduleCallback(**plan)]


def by_mixin(plan, base=Toy):
    members = {"configure_schedules": lambda self: ScheduleCallback(**plan)} if "interval" in plan else plan
    return type("Mixed", (ScheduleMixin, base), members)(), []


def by_helper(plan, base=Toy):
    class Helped(base):
        def configure_optimizers(self):
            return with_schedule(self, super().configure_optimizers(), **plan)

    return Helped(), []


def by_flags(plan):
    config = {name: part.to_dict() for name, part in plan.items() if name != "interval"}
    config |= {
        "schedule_options": {"interval": plan.get("interval")},
        "trainer": QUIET | {"enable_checkpointing": False},
    }
    cli = ScheduleCLI(Toy, args=config, run=False, save_config_callback=None)
    return cli.model, cli.trainer.callbacks


WAYS = [by_callback, by_mixin, by_helper, by_flags]


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_all_ways_in_give_the_same_rates_fresh_and_resumed(way, plan):
    def run(way, *extra, **options):
        model, callbacks = way(PLANS[plan][0])
        return rates(*callbacks, *extra, model=model, batches=2, max_epochs=5, **options)

    fresh = run(way, every_step())
    assert fresh == run(by_callback) == close(PLANS[plan][1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*following callbacks.*ScheduleCallback")
        for step in (3, 6):
            assert run(way, ckpt=f"steps/step={step}.ckpt") == fresh[step:]
    for other in WAYS:
        assert run(other, ckpt="steps/step=5.ckpt") == fresh[5:]


class Standalone(Steps, pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.build([1.0], 1.0)


@pytest.mark.parametrize("way", WAYS[:3])
def test_under_the_name_pytorch_lightning(way):
    plan, expected = PLANS["plateau"]

    def run(**options):
        model, callbacks = way(plan, Standalone)
        saver = pytorch_lightning.callbacks.ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
        return rates(*callbacks, saver, model=model, cls=pytorch_lightning.Trainer, batches=2, max_epochs=5, **options)

    assert run() == expected
    assert run(ckpt="steps/step=6.ckpt") == expected[6:]


@pytest.mark.parametrize("way", WAYS[1:3])
def test_a_second_fit_continues_with_one_callback(way):
    plan, expected = PLANS["plateau"]
    model, _ = way(plan)
    trainer = fit(model=model, batches=2, max_epochs=3)
    trainer.validate(model, loader(1), verbose=False)
    trainer.save_checkpoint("between.ckpt")
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, loader(2), loader(2))
    assert used(trainer.optimizers[0]) == expected[6:]
    assert sum(isinstance(callback, ScheduleCallback) for callback in trainer.callbacks) == 1
    assert rates(model=way(plan)[0], batches=2, max_epochs=5, ckpt="between.ckpt") == expected[6:]


@needs_lightning("2.5")
def test_the_helper_keeps_a_stateful_loaders_position():
    def run(*callbacks, **options):
        model, _ = by_helper({"schedule": Linear()})
        model.on_train_batch_start = lambda batch, batch_idx: seen.append(int(batch))
        fit(*callbacks, model=model, batches=StatefulDataLoader(range(6)), max_epochs=1, **options)

    seen = []
    run(every_step())
    run(ckpt="steps/step=3.ckpt")
    assert seen[6:] == [3, 4, 5]


def test_the_helper_once_for_each_optimizer():
    class Two(Toy):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            plans = zip(self.weights, (Linear(), Constant(warmup=4)), strict=False)
            return [with_schedule(self, SGD([weight], lr=1.0), schedule) for weight, schedule in plans]

    path = checkpoint_at(2, model=Two(), max_epochs=1)
    assert list(map(used, fit(model=Two(), max_epochs=1, ckpt=path).optimizers)) == [FALL[1:], [0.25, 0.5, 0.75]]


def test_the_helper_is_never_silently_idle():
    class Dropped(Toy):
        def configure_optimizers(self):
            with_schedule(self, SGD(self.groups()), Linear())
            return SGD(self.groups())

    with pytest.warns(UserWarning, match="outside a Trainer"):
        Dropped().configure_optimizers()
    with pytest.raises(ValueError, match="return what it returns"):
        fit(model=Dropped(), max_steps=1)
    with pytest.raises(TypeError, match="module, then the optimizer"):
        with_schedule(SGD(Toy().groups()), Linear())


@pytest.mark.parametrize("calls_super", [False, True])
def test_other_callbacks_survive_the_mixin(calls_super):
    own = Callback()

    class Base(ScheduleMixin, Toy):
        def configure_schedules(self):
            return [ScheduleCallback(Linear(), groups=0)]

    class Model(Base):
        def configure_callbacks(self):
            return [
                *(super().configure_callbacks() if calls_super else []),
                own,
                ScheduleCallback(Constant(warmup=4), groups=1),
            ]

    trainer = fit(ScheduleCallback(Linear(end_factor=5), groups=2), model=Model([1.0] * 3), max_epochs=1)
    assert own in trainer.callbacks
    assert [used(trainer.optimizers[0], i) for i in range(3)] == [FALL, [0, 0.25, 0.5, 0.75], [1, 2, 3, 4]]


def test_instance_attributes_and_current_lr():
    class Model(ScheduleMixin, Toy):
        def training_step(self, batch, batch_idx):
            seen.append(self.current_lr)
            return super().training_step(batch, batch_idx)

    seen, model = [], Model()
    model.schedule = Linear()
    assert model.current_lr is None
    assert rates(model=model, max_epochs=1) == seen == FALL


def test_the_wrong_order_of_bases_is_an_error():
    with pytest.raises(TypeError, match=r"class Wrong\(ScheduleMixin, LightningModule\)"):
        type("Wrong", (LightningModule, ScheduleMixin), {})


class Configured(ScheduleMixin, Toy):
    def __init__(self, schedule, plateau):
        super().__init__()
        self.save_hyperparameters("schedule", "plateau")


def straight(step, total):
    return 1 - step / total


@pytest.mark.parametrize("schedule", [Linear(), Function(straight), Function(lambda step, total: 1 - step / total)])
def test_schedules_as_hyperparameters(schedule):
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    path = checkpoint_at(2, model=Configured(schedule, HALVING), logger=loggers, max_epochs=1)
    torch.load(path, weights_only=True)
    for logger in loggers:
        with open(f"{logger.log_dir}/hparams.yaml") as file:
            assert yaml.safe_load(file)["plateau"]["init_args"] == {"factor": 0.5, "patience": 0}
    model = Configured.load_from_checkpoint(path, weights_only=True)
    assert (model.hparams.schedule, model.hparams.plateau) == (schedule, HALVING)
    trainer = trainer_with(max_epochs=1)
    trainer.fit(model, loader(4), loader(1), ckpt_path=path)
    assert used(trainer.optimizers[0]) == FALL[2:]


def test_a_hydra_node_among_the_hyperparameters_is_built():
    node = OmegaConf.create(
        {"_target_": "lightning_lr.Chain", "schedules": [{"_target_": "lightning_lr.Linear", "warmup": None}]}
    )
    assert rates(model=Configured(node, {"_target_": "lightning_lr.Plateau"}), max_epochs=1) == FALL


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("cosine", "the text 'cosine'"),
        ({"name": "cosine"}, "needs a 'class_path'"),
        ({"_target_": "os.system"}, "not a Schedule class"),
        ({"_target_": "torch.optim.lr_scheduler.StepLR", "_partial_": True}, "hydra.utils.instantiate"),
    ],
)
def test_a_saved_schedule_that_cannot_be_built_is_refused(schedule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model=Configured(schedule, None), max_epochs=1)


def test_the_plan_goes_to_every_loggers_hyperparameters(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    model = Toy()
    model.save_hyperparameters({"width": 3})
    loggers = [CSVLogger("csv"), TensorBoardLogger("board"), MLFlowLogger(save_dir=os.path.abspath("mlruns"))]
    fit(ScheduleCallback(Cosine(warmup="25%"), plateau=HALVING), model=model, logger=loggers, max_epochs=2)
    expected = {"width": 3, "schedule/name": "Cosine", "schedule/warmup": "25%", "schedule/total_steps": 8}
    expected |= {"schedule/end_factor": 0.0, "schedule/peak": 1.0, "schedule/plateau_factor": 0.5}
    for logger in loggers[:2]:
        with open(f"{logger.log_dir}/hparams.yaml") as file:
            assert yaml.safe_load(file).items() >= expected.items()
    logged = loggers[2].experiment.get_run(loggers[2].run_id).data.params
    assert logged.items() >= {key: str(value) for key, value in expected.items()}.items()
    assert dict(model.hparams) == {"width": 3}


def test_the_helper_takes_the_callbacks_options():
    of_callback = inspect.signature(ScheduleCallback).parameters.keys() - {"schedule", "optimizer"}
    assert HelperOptions.__annotations__.keys() == of_callback
