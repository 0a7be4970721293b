"""LightningCLI with `--schedule`, `--plateau`, `--cooldown` and `--schedule_options.*`, `preview` and `find_peak`."""

import glob
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI

from lightning_lr import flags
from lightning_lr.extras import require
from lightning_lr.report import drawing, text
from lightning_lr.schedules import checks
from lightning_lr.schedules.choices import Mode
from lightning_lr.schedules.secrets import hidden_in_errors, hide_in_text
from lightning_lr.schedules.value import Value
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.callback import FromFlags
from lightning_lr.trainer.reporter import say

__all__ = ["ScheduleCLI", "ScheduleFlags"]

_Base = LightningCLI if TYPE_CHECKING else object


class ScheduleFlags(_Base):  # type: ignore[misc, valid-type]
    """Adds the flags to a CLI of your own. List it first: `class MyCLI(ScheduleFlags, LightningCLI)`.

    Raises:
        TypeError: If it is listed after `LightningCLI`.

    Example:
        >>> from lightning.pytorch.cli import LightningCLI
        >>> from lightning_lr.cli import ScheduleFlags
        >>> class MyCLI(ScheduleFlags, LightningCLI):
        ...     pass
        >>> from lightning_lr.demo import DemoModel
        >>> flags = ["--trainer.max_steps=10", "--trainer.barebones=true", "--schedule=Cosine"]
        >>> cli = MyCLI(DemoModel, args=["fit", *flags])
    """

    trainer_class: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        checks.listed_before(cls, ScheduleFlags, "LightningCLI")

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {**LightningCLI.subcommands(), "preview": set(), "find_peak": set()}

    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        # LightningCLI reads a subcommand's flags off the Trainer method of that name.
        real = self._real_trainer_class = self.trainer_class
        as_class = real if isinstance(real, type) else require("jsonargparse", "cli").class_from_function(real)
        self.trainer_class = type(
            as_class.__name__, (as_class,), {"preview": _preview_arguments, "find_peak": _find_peak_arguments}
        )
        try:
            super().setup_parser(*args, **kwargs)
        finally:
            self.trainer_class = real

    def add_core_arguments_to_parser(self, parser: Any) -> None:
        # The parser keeps the class that it is given, and ddp_spawn pickles the parser.
        with_preview = self.trainer_class
        self.trainer_class = self._real_trainer_class
        super().add_core_arguments_to_parser(parser)
        self.trainer_class = with_preview
        flags.add_flags(parser)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        given = sys.argv[1:] if args is None else args
        try:
            flags.check_nesting(given)
        except ValueError as error:
            parser.exit(2, _error(error))
        with flags.plain_errors(given):
            super().parse_arguments(parser, args)
        self._arguments = given
        self._launched_model = self._settings().clone().get("model")

    def _settings(self) -> Any:
        return self.config.get(str(self.config.get("subcommand")), self.config)

    def instantiate_classes(self) -> None:
        settings = self._settings()
        if settings.get("lr_scheduler") and not settings.get("optimizer") and self.auto_configure_optimizers:
            self.parser.exit(2, _error("--lr_scheduler has no effect without --optimizer: give both, or --schedule."))
        if settings.get("ckpt_path") and self._launched_model is not None:
            self._settle_model_settings(settings)
        with hidden_in_errors():
            super().instantiate_classes()

    def _settle_model_settings(self, settings: Any) -> None:
        """Give a resumed fit the model's arguments that the user gave. Lightning has replaced them with saved ones."""
        for name, value in list(settings["model"].items()):
            if isinstance(value, Value):  # Saved without the CLI. As an object it could not be saved again.
                settings["model"][name] = value.to_dict()
        if self.config.get("subcommand") not in ("fit", "preview") or settings["model"] == self._launched_model:
            return
        config = self.parser.parse_object(self.config.clone())
        saved = config[config["subcommand"]]["model"].clone()
        model = settings["model"] = self._parsed_on_top_of(config)
        changed = [name for name, value in model.items() if name in saved and value != saved[name]]
        for name in dict.fromkeys(each.removesuffix(".class_path") for each in changed):
            if name in self._launched_model:
                # Parsed twice, another class keeps the saved arguments, and a flag that appends does so twice.
                model[name] = self._launched_model[name]
                say(f"This run uses the given model.{name}={model[name]!r}, and not the checkpoint's {saved[name]!r}.")

    def _parsed_on_top_of(self, config: Any) -> Any:
        """Parse the default config files and the arguments again, and return the model's settings."""
        subcommand = config["subcommand"]
        of_all = [each.get(subcommand) or {} for each in _default_configs(self.parser)]
        for each in (*of_all, *_default_configs(self._parser(subcommand))):
            if isinstance(each.get("model"), dict):
                config = self.parser.parse_object({subcommand: {"model": each["model"]}}, config)
        if isinstance(self._arguments, list):
            config = self.parser.parse_args(self._arguments, namespace=config)
        else:
            config = self.parser.parse_object(self._arguments, config)
        return config[subcommand]["model"]

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer: Trainer = super().instantiate_trainer(**kwargs)
        # Only now have links with apply_on="instantiate" been applied.
        settings = self.config_init.get(str(self.config.get("subcommand")), self.config_init)
        try:
            given = flags.given_options(settings)
            callback = FromFlags(**given)
        except (TypeError, ValueError) as error:
            self.parser.exit(2, _error(error))
        if given and settings.get("lr_scheduler") and callback._rule.sets_rate:
            self.parser.exit(2, "error: --schedule and --lr_scheduler would both set the rate: give only --schedule.\n")
        if given:
            other_callbacks.place(trainer, callback)
        return trainer

    def before_preview(self) -> None:
        self.trainer.preview = None  # LightningCLI looks the name up there, though it then calls ours.

    def preview(self, model: Any, datamodule: Any = None, output: str | None = None, **resume: Any) -> None:
        from lightning_lr.report.dry_run import preview

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "lightning_lr")  # The preview lists them itself.
                result = preview(self.trainer, model, datamodule=datamodule, ckpt_path=resume.get("ckpt_path"))
            result.show(output)
        except (ImportError, OSError, ValueError) as error:
            self.parser.exit(1, _error(error))

    def before_find_peak(self) -> None:
        self.trainer.find_peak = None

    def find_peak(self, model: Any, datamodule: Any = None, output: str | None = None, **options: Any) -> None:
        from lightning_lr.tuning.peak import find_peak

        if options["ckpt_path"] is not None:
            self.parser.exit(2, "error: find_peak cannot start from a checkpoint. Give --ckpt_path=null.\n")
        options = {name: options[name] for name in ("monitor", "mode", "cost", "low", "high")}
        try:
            if output is not None:
                drawing.check_can_save(output)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "lightning_lr")  # The table lists them itself.
                search = find_peak(self.trainer, model, datamodule=datamodule, apply=False, **options)
            if self.trainer.is_global_zero:
                text.emit(f"\n{search._how_to_set()}")
                if output is not None:
                    search.save(output)
        except (ImportError, OSError, ValueError) as error:
            self.parser.exit(1, _error(error))


class ScheduleCLI(ScheduleFlags, LightningCLI):
    """LightningCLI with `--schedule` and its fellow flags, and the subcommands `preview` and `find_peak`.

    It takes LightningCLI's own arguments.

    Example:
        >>> from lightning_lr.cli import ScheduleCLI
        >>> from lightning_lr.demo import DemoModel
        >>> flags = ["--trainer.max_steps=10", "--trainer.barebones=true", "--schedule=Cosine"]
        >>> cli = ScheduleCLI(DemoModel, args=["fit", *flags])
    """


def _default_configs(parser: Any) -> list[dict[str, Any]]:
    patterns = map(os.path.expanduser, parser.default_config_files)
    paths = [Path(path) for pattern in patterns for path in sorted(glob.glob(pattern))]
    return [yaml.safe_load(path.read_bytes()) or {} for path in paths]


def _error(cause: object) -> str:
    return f"error: {hide_in_text(str(cause))}\n"


def _preview_arguments(
    self: Any, output: str | None = None, ckpt_path: str | None = None, weights_only: bool | None = None
) -> None:
    """Shows the rates that fit would use, without training.

    Args:
        output: A .png, .svg or .csv file to write.
        ckpt_path: Preview a resume from this checkpoint.
        weights_only: Accepted so that a config saved by fit can be given. It has no effect here.
    """


def _find_peak_arguments(
    self: Any,
    monitor: str | None = None,
    mode: Mode | None = None,
    cost: int | float | str = "auto",
    low: float | None = None,
    high: float | None = None,
    output: str | None = None,
    ckpt_path: str | None = None,
    weights_only: bool | None = None,
) -> None:
    """Searches for the best peak rate with short trials.

    Args:
        monitor: The logged metric that scores a trial.
        mode: min or max, for that metric. By default it follows from the metric.
        cost: The limit on the work, as a share of the run, in steps, or auto.
        low: No lower peak is tried or chosen.
        high: No higher peak is tried or chosen.
        output: A .png, .svg or .csv file to write.
        ckpt_path: Accepted as null, so that a config saved by fit can be given.
        weights_only: Accepted likewise. It has no effect here.
    """
