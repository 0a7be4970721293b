import csv
import inspect
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_lr import Constant, Cosine, Linear, Plateau, Schedule, ScheduleCallback, ScheduleMixin, with_schedule
from lightning_lr.cli import ScheduleCLI, ScheduleFlags
from lightning_lr.compat.paddle import LearningRateDecay
from lightning_lr.demo import DemoModel
from tests.harness import COSINE_10_WARMUP_2, QUIET, Toy, checkpoint_at, close, fit, loader, needs_lightning, says, used
from tests.tuning.test_peak import Known

pytestmark = pytest.mark.slow

CHAIN = """\
schedule:
  class_path: Chain
  init_args:
    schedules:
      - {class_path: Constant, init_args: {warmup: 2, length: 2}}
      - {class_path: Constant, init_args: {length: 2}}
      - {class_path: Linear, init_args: {length: 4}}
"""
SAVING = [
    "--trainer.enable_checkpointing=true",
    "--trainer.callbacks+=ModelCheckpoint",
    '--trainer.callbacks.init_args={dirpath: steps, filename: "{step}", every_n_train_steps: 1, save_top_k: -1}',
]


class Model(Toy):
    def __init__(self, lr: float = 1.0):
        super().__init__([lr])

    def train_dataloader(self):
        return loader(2)

    def val_dataloader(self):
        return loader(1)


class ByThirds(Schedule):
    def __init__(self, floor: float = 0.0, **shared):
        super().__init__(**shared)
        self.floor = floor

    def factor(self, step, total):
        return max(1 - step / 3, self.floor)


class Tenth(LearningRateDecay):
    def step(self):
        return self.step_num / 10


def run(*arguments, steps=10, model=Model, cls=ScheduleCLI, command="fit", **options):
    limit = [f"--trainer.max_steps={steps}"] if steps else []
    defaults = QUIET | {"enable_checkpointing": False}
    # Most of the time goes into a parser for each subcommand.
    needed = {name: skipped for name, skipped in LightningCLI.subcommands().items() if name in ("fit", command)}
    with mock.patch.object(LightningCLI, "subcommands", staticmethod(needed.copy)):
        return cls(
            model,
            args=[command, *limit, *arguments],
            trainer_defaults=defaults,
            save_config_kwargs={"overwrite": True},
            **options,
        )


def rates(*arguments, **options):
    return used(run(*arguments, **options).trainer.optimizers[0])


def config(text, newline="\n", encoding="utf-8"):
    Path("given.yaml").write_bytes(text.replace("\n", newline).encode(encoding))
    return "--config=given.yaml"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--schedule=Cosine --schedule.warmup=2", COSINE_10_WARMUP_2),
        ("--schedule=lightning_lr.Cosine --schedule.warmup=20%", COSINE_10_WARMUP_2),
        ("--plateau.monitor=val_loss --plateau.factor=0.5 --plateau.patience=0", [1, 1, 1, 1, 0.5, 0.5]),
        ("--schedule=Linear --schedule_options.interval=epoch", [1, 1, 0.5, 0.5]),
        ("--schedule=Piecewise --schedule.points={0:_0,_50%:_1}", [0, 0.5, 1, 1]),
        ("--schedule=ByThirds --schedule.floor=0.5 --schedule.warmup=1", [0, 1, 2 / 3, 0.5]),
        ("--schedule=Tenth --schedule.begin=1", [0.1, 0.2, 0.3]),
        ("--schedule=WarmupMultiStepLR --schedule.milestones=[3,6]", [0.001, 0.5005, 1, 0.1, 0.1, 0.1, 0.01]),
        ("--schedule=WarmupLinearSchedule --schedule.warmup_steps=2 --schedule.t_total=4", [0, 0.5, 1, 0.5]),
        ("--schedule=torch.optim.lr_scheduler.StepLR --schedule.step_size=2", [1, 1, 0.1]),
        ("--schedule=Linear --schedule_options.peak=2 --schedule_options.total_steps=-1", [2, 1]),
        ("--schedule=CosineLRScheduler --schedule.t_initial=2", [1, 1, 0.5, 0.5, 1]),
        ("--schedule=ReduceLROnPlateauLRSchedule --schedule.cfg.lr=[2] --plateau.monitor=val_loss", [2, 2, 2, 2, 0.2]),
    ],
)
def test_flags_and_the_config_that_they_save(flags, expected):
    arguments = [flag.replace(":_", ": ").replace(",_", ", ") for flag in flags.split()]
    assert rates(*arguments, steps=len(expected)) == close(expected)
    assert rates(config(Path("config.yaml").read_text()), steps=None) == close(expected)


def test_a_chain_in_yaml():
    assert rates(config(CHAIN), steps=8) == [0, 0.5, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8"), ("\r\n", "utf-8-sig")])
@pytest.mark.parametrize(
    ("warmup", "length", "end", "mode", "patience"),
    [
        ("5%", "10000", "0.0001", "max", "0"),
        ("5 %", "1e4", "1e-4", "MAX", "0"),
        ("'0.05'", "10_000", "'1e-4'", "Max", "'0'"),
    ],
)
def test_configs_as_people_type_and_save_them(warmup, length, end, mode, patience, newline, encoding):
    text = f"""\
schedule:
  class_path: Linear
  init_args:
    warmup: {warmup}
    length: {length}
    end_value: {end}
plateau:
  mode: {mode}
  patience: {patience}
schedule_options:
  total_steps: {length}
"""
    with pytest.warns(UserWarning, match="never got a reading|lower is better"), says("planned for 10000"):
        cli = run(config(text, newline, encoding), steps=3)
    assert used(cli.trainer.optimizers[0]) == close([0, 1 / 500, 2 / 500])
    rule = next(c for c in cli.trainer.callbacks if isinstance(c, ScheduleCallback))._rule
    assert (rule.schedule, rule.plateau) == (
        Linear(warmup="5%", length=10_000, end_value=1e-4),
        Plateau(mode="max", patience=0),
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--schedule=Cosin", "Did you mean 'Cosine'"),
        ("--schedule=cosine", "Did you mean 'Cosine'"),
        ("--schedule=Cosine --schedule.warmpu=2", "Did you mean 'warmup'"),
        ("--schedule=Cosine --schedule.warmup_steps=2", "Did you mean 'warmup'"),
        ("--schedule=Exponential --schedule.end_value=0.1", "Did you mean 'min_value'"),
        ("--schedule=Cosine --schedule.end_factor=tenth", "end_factor"),
        ("--schedule=Exponential", "gamma"),
        ("--plateau.patiense=2", "Did you mean 'patience'"),
        ("--schedule=Cosine --schedule.warmup=banana", "warmup='banana' is not a length"),
        ("--schedule=Cosine --schedule.warmup=1.0", "ambiguous"),
        (
            "--schedule=Cosine --optimizer=SGD --lr_scheduler=StepLR --lr_scheduler.step_size=1",
            "--schedule and --lr_scheduler",
        ),
    ],
)
def test_mistakes_are_named(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*flags.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_mistake_deep_in_yaml(capsys):
    with pytest.raises(SystemExit):
        run(config(CHAIN.replace("Linear", "Linaer")))
    assert "Did you mean 'Linear'" in capsys.readouterr().err


def test_help_lists_only_the_classes_that_a_user_can_choose(capsys):
    with pytest.raises(SystemExit):
        run("--help")
    listed = set(re.search(r"choose from: (.*?)\)", " ".join(capsys.readouterr().out.split()))[1].split(", "))
    assert {"Cosine", "StepLR", "WarmupLinearSchedule"} <= listed
    assert not {"DropIn", "Schedule", "Decay", "ScheduledLR", "LRScheduler", "LearningRateDecay"} & listed


def test_help_and_print_config(capsys):
    for arguments in (["--schedule.help", "Cosine"], ["--help"]):
        with pytest.raises(SystemExit, match="0"):
            run(*arguments)
    assert {"--schedule.warmup", "--schedule_options.on_change", "--cooldown"} <= set(capsys.readouterr().out.split())
    with pytest.raises(SystemExit, match="0"):
        run("--schedule=Cosine", "--schedule.warmup=5%", "--print_config")
    printed = yaml.safe_load(capsys.readouterr().out)
    assert Schedule.from_dict(printed["schedule"]) == Cosine(warmup="5%")
    assert {*printed["schedule_options"], "schedule", "plateau", "cooldown"} == set(
        inspect.signature(ScheduleCallback).parameters
    )


def test_with_the_optimizer_flag():
    cli = run("--optimizer=SGD", "--optimizer.lr=0.5", "--schedule=Linear", steps=4)
    assert cli.model.weights[0][0].item() == -0.5 * (1 + 0.75 + 0.5 + 0.25)


def test_a_resume_its_saved_config_and_a_cooldown():
    rates("--schedule=Cosine", "--schedule.warmup=2", *SAVING)
    resumed = rates(config(Path("config.yaml").read_text()), "--ckpt_path=steps/step=4.ckpt")
    assert resumed == rates(config(Path("config.yaml").read_text())) == close(COSINE_10_WARMUP_2[4:])
    flags = ["--cooldown.when=resume", "--cooldown.length=2", "--cooldown.shape=linear"]
    cooled = rates("--config=given.yaml", *flags)
    assert cooled == close([COSINE_10_WARMUP_2[4], COSINE_10_WARMUP_2[4] / 2])


class Saving(Model):
    def __init__(self, lr: float = 1.0):
        super().__init__(lr)
        self.save_hyperparameters("lr")


@needs_lightning("2.6")
@pytest.mark.filterwarnings("ignore:lightning_lr. The plan differs")
@pytest.mark.parametrize(
    ("given", "peak"),
    [([], 0.5), (["--model.lr=0.1"], 0.1), (["--model.lr=1.0"], 1), (["--config=given.yaml"], 0.2)],
    ids=["none", "flag", "the default", "config"],
)
def test_a_resume_takes_the_models_arguments_that_are_given_and_the_checkpoints_others(given, peak):
    rates("--schedule=Linear", "--model.lr=0.5", *SAVING, model=Saving)
    config("model: {lr: 0.2}")
    assert rates("--schedule=Linear", *given, "--ckpt_path=steps/step=4.ckpt", model=Saving)[0] == close(0.6 * peak)


@pytest.mark.parametrize("scope", ["fit", "all"])
def test_so_too_those_of_a_default_config_file(scope):
    rates("--schedule=Linear", "--model.lr=0.5", *SAVING, model=Saving)
    Path("usual.yaml").write_text("model: {lr: 0.2}" if scope == "fit" else "fit: {model: {lr: 0.2}}")
    files = {"default_config_files": ["usual.yaml"]}
    flags = ["--schedule=Linear", "--schedule_options.on_change=follow", "--ckpt_path=steps/step=4.ckpt"]
    resumed = rates(*flags, model=Saving, parser_kwargs={"fit": files} if scope == "fit" else files)
    assert resumed[0] == close(0.6 * 0.2)


class Mixed(ScheduleMixin, Model):
    schedule = Constant(warmup=2)


class Helped(Model):
    def configure_optimizers(self):
        return with_schedule(self, super().configure_optimizers(), Constant(warmup=2))


class OwnCallback(Model):
    def configure_callbacks(self):
        return [ScheduleCallback(Constant(warmup=2))]


@pytest.mark.parametrize("model", [Mixed, Helped, OwnCallback])
def test_a_flag_wins_over_the_modules_own_part_and_says_so(model, said):
    assert rates(model=model, steps=4) == [0, 0.5, 1, 1]
    assert not any("wins" in line for line in said)
    assert rates("--schedule=Linear", model=model, steps=4) == [1, 0.75, 0.5, 0.25]
    assert sum("wins over the module's own schedule" in line for line in said) == 1
    assert rates("--plateau.patience=0", model=model, steps=7) == [0, 0.5, 1, 1, 1, 1, 0.1]


class Configured(ScheduleMixin, Model):
    def __init__(self, schedule: Schedule, plateau: Plateau | None = None):
        super().__init__()
        self.save_hyperparameters("schedule", "plateau")


def test_a_schedule_as_the_models_argument():
    assert rates("--model.schedule=Linear", *SAVING, model=Configured, steps=4) == [1, 0.75, 0.5, 0.25]
    assert rates("--config=config.yaml", "--ckpt_path=steps/step=2.ckpt", model=Configured, steps=4) == [0.5, 0.25]
    loaded = Configured.load_from_checkpoint("steps/step=2.ckpt", weights_only=True)
    assert used(fit(model=loaded, max_steps=2).optimizers[0]) == [1, 0.5]


def test_a_checkpoint_with_schedule_objects_gives_a_config_that_runs():
    path = checkpoint_at(2, model=Configured(Linear(end_factor=0.2)), folder="objects", max_steps=4, batches=2)
    assert torch.load(path, weights_only=True)["hyper_parameters"]["schedule"] == Linear(end_factor=0.2)
    flags = ["--model.schedule=Linear", "--model.schedule.end_factor=0.2", f"--ckpt_path={path}"]
    assert rates(*flags, model=Configured, steps=4) == close([0.6, 0.4])
    assert rates(config(Path("config.yaml").read_text()), model=Configured, steps=4) == close([0.6, 0.4])
    changed = rates(
        "--model.schedule=Cosine", "--schedule_options.on_change=follow", flags[-1], model=Configured, steps=4
    )
    assert changed[0] == close(0.5)


def test_the_stock_cli():
    flags = ["--trainer.callbacks+=lightning_lr.ScheduleCallback", "--trainer.callbacks.schedule=Cosine"]
    assert rates(*flags, "--trainer.callbacks.schedule.warmup=2", cls=LightningCLI) == close(COSINE_10_WARMUP_2)
    flags = [
        flags[0],
        "--trainer.callbacks.schedule=WarmupConstantSchedule",
        "--trainer.callbacks.schedule.warmup_steps=2",
    ]
    assert rates(*flags, "--trainer.callbacks.plateau.patience=0", cls=LightningCLI, steps=7) == [
        0,
        0.5,
        1,
        1,
        1,
        1,
        0.1,
    ]


def test_ones_own_cli():
    class Own(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--note", default="")

    class Flagged(ScheduleFlags, Own):
        pass

    assert rates("--note=hi", "--schedule=Linear", cls=Flagged, steps=2) == [1, 0.5]
    with pytest.raises(TypeError, match="must come before"):
        type("Wrong", (Own, ScheduleFlags), {})


class Stopped(ScheduleCLI):
    def fit(self, **arguments):
        pass


def test_what_ddp_spawn_sends_to_its_processes_can_be_pickled():
    callbacks = pickle.loads(pickle.dumps(run("--schedule=Linear", cls=Stopped).trainer.callbacks))
    assert used(fit(*(c for c in callbacks if isinstance(c, ScheduleCallback)), max_steps=2).optimizers[0]) == [1, 0.5]


def test_preview_takes_a_saved_config_and_trains_nothing(capsys):
    expected = rates("--schedule=Cosine", "--schedule.warmup=1ep")
    cli = run(config(Path("config.yaml").read_text()), "--output=rates.csv", command="preview", steps=None)
    assert cli.trainer.global_step == 0
    assert "over 10 steps" in capsys.readouterr().out
    with open("rates.csv") as file:
        assert [float(row["lr"]) for row in csv.DictReader(file)] == expected


class WithScheduler(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ConstantLR(optimizer)]


def test_a_schedule_on_the_command_line_replaces_the_modules_scheduler():
    assert rates("--schedule=Linear", model=WithScheduler, steps=2) == [1, 0.5]


def test_an_lr_scheduler_without_an_optimizer_is_refused(capsys):
    with pytest.raises(SystemExit):
        run("--lr_scheduler=StepLR", "--lr_scheduler.step_size=1")
    assert "no effect without --optimizer" in capsys.readouterr().err


def test_null_is_the_default():
    text = """\
schedule: {class_path: Linear, init_args: {warmup: null, end_factor: null, warmup_shape: null, length: null}}
plateau: null
schedule_options: {on_change: null, log: null, hyperparameter: null, new_group_warmup: null}
"""
    assert rates(config(text), steps=2) == [1, 0.5]


def test_links_that_apply_on_instantiation():
    class Linked(ScheduleCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("model.peaks", "schedule.init_args.warmup", lambda peaks: 2, apply_on="instantiate")
            parser.link_arguments(
                "model.peaks", "schedule_options.total_steps", lambda peaks: 4, apply_on="instantiate"
            )

    assert rates("--schedule=Linear", cls=Linked, steps=5) == [0, 0.5, 1, 0.5, 0]


class Searchable(Known):
    def __init__(self, lr: float = 1e-3):
        super().__init__([lr])

    def train_dataloader(self):
        return loader(1000)

    def val_dataloader(self):
        return loader(1)


def test_find_peak_prints_a_flag_and_config_lines_that_set_it(capsys):
    options = {"model": Searchable, "steps": 4}
    run("--schedule=Linear", **options)
    saved = config(Path("config.yaml").read_text())
    run(saved, "--trainer.max_steps=200", "--cost=120", "--output=peak.png", command="find_peak", model=Searchable)
    printed = capsys.readouterr().out
    peak = float(printed.partition("Peak: ")[2].partition(",")[0])
    assert 0.015 < peak < 0.06
    assert Path("peak.png").exists()
    (flag,) = [line for line in printed.splitlines() if line.startswith("--")]
    for given in (flag, config(printed.partition("the config:")[2])):
        assert rates("--schedule=Linear", given, **options) == close([peak * share for share in (1, 0.75, 0.5, 0.25)])


def test_find_peak_leaves_the_optimizer_of_the_flags_alone(capsys):
    flags = ["--schedule=Linear", "--optimizer=torch.optim.AdamW", "--optimizer.lr=1e-5", "--cost=120"]
    cli = run(*flags, command="find_peak", model=DemoModel, steps=120)
    assert 1e-3 < float(capsys.readouterr().out.partition("Peak: ")[2].partition(",")[0]) < 1
    optimizer = cli.model.configure_optimizers()
    assert (optimizer.param_groups[0]["lr"], optimizer.state) == (1e-5, {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "there is none"),
        (["--schedule=Linear", "--output=peak.gif"], "ends in .png"),
        (["--cost=soon"], "cost='soon'"),
        (["--schedule=Linear", "--ckpt_path=last"], "cannot start from a checkpoint"),
    ],
)
def test_find_peak_errors(flags, message, capsys):
    with pytest.raises(SystemExit):
        run(*flags, command="find_peak", model=Searchable)
    assert message in capsys.readouterr().err


def test_recovery_and_the_plateau_options_from_flags():
    flags = ["--plateau.factor=0.5", "--plateau.patience=0", "--plateau.max_cuts=1", "--plateau.restore_best=true"]
    assert rates(*flags, "--trainer.callbacks+=DivergenceRecovery") == [1] * 4 + [0.5] * 2


def test_the_flag_takes_a_function_of_transformers():
    flags = ["--schedule=transformers.get_linear_schedule_with_warmup", "--schedule.num_warmup_steps=2"]
    assert rates(*flags, "--schedule.num_training_steps=6", steps=6) == [0, 0.5, 1, 0.75, 0.5, 0.25]
    assert rates("--config=config.yaml", steps=6) == [0, 0.5, 1, 0.75, 0.5, 0.25]


def test_the_flag_takes_a_class_of_timm(timm):
    flags = ["--schedule=timm.scheduler.StepLRScheduler", "--schedule.decay_t=2", "--schedule.decay_rate=0.5"]
    assert rates(*flags, "--schedule.t_in_epochs=false", steps=5) == [1, 1, 0.5, 0.5, 0.25]
    assert rates(*flags, steps=6) == [1, 1, 1, 1, 0.5, 0.5]
