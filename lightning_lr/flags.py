"""The flags that `ScheduleCLI` and the `lightning-lr` command share."""

import abc
import contextlib
import functools
import inspect
import io
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR

from lightning_lr import compat  # noqa: F401 (a class goes by its short name once it is imported)
from lightning_lr.compat.base import DropIn
from lightning_lr.compat.paddle import LearningRateDecay, LearningRateEpochDecay
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plateau import Plateau
from lightning_lr.extras import require
from lightning_lr.optim.scheduler import ScheduledLR
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.secrets import hide_in_text
from lightning_lr.schedules.value import subclasses
from lightning_lr.trainer.options import DEFAULTS, RuleOptions

OPTIONS = "schedule_options"
MAX_CONFIG_DEPTH = 6
_UNKNOWN_NAME = re.compile(r"""(?:path string: |(?:[Oo]ption|[Kk]ey|attribute) ['"]|arguments: --)([\w.]+)""")
_PARTS = ("schedule", "plateau", "cooldown")
_SCHEDULES = (Schedule, LRScheduler, LearningRateDecay)
# These are bases, or take schedulers that are already built.
_NOT_CHOICES = (*_SCHEDULES, LearningRateEpochDecay, ScheduledLR, DropIn, ChainedScheduler, SequentialLR)


class OtherScheduler(abc.ABC):
    """Makes the parser accept a class like timm's, or a function that does not say which scheduler it returns."""

    @abc.abstractmethod
    def step(self) -> None: ...

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return other is inspect.Signature.empty or hasattr(other, "step_update")


def add_flags(parser: Any) -> None:
    parser.add_subclass_arguments(
        (*_SCHEDULES, OtherScheduler),
        "schedule",
        skip={"optimizer"},
        instantiate=False,
        required=False,
        as_group=False,
        fail_untyped=False,
        help="The schedule's class, such as Cosine. Its arguments follow, as in --schedule.warmup=100.",
    )
    parser._option_string_actions["--schedule"].extra_help = _list_choices
    for name, cls, example in (("plateau", Plateau, "monitor=val_loss"), ("cooldown", Cooldown, "length=100")):
        text = f"{inspect.getdoc(cls) or ''}".partition("\n")[0]
        parser.add_argument(f"--{name}", type=cls | None, help=f"{text} For example --{name}.{example}.")
    parser.add_class_arguments(RuleOptions, OPTIONS, skip=set(_PARTS), instantiate=False)


def _list_choices() -> str:
    """Replace the parser's list of all subclasses, which includes bases that a user cannot choose."""
    classes = [cls for root in _SCHEDULES for cls in subclasses(root) if not inspect.isabstract(cls)]
    names = {cls.__name__ for cls in classes if cls not in _NOT_CHOICES and not cls.__name__.startswith("_")}
    return f", choose from: {', '.join(sorted(names))}"


def given_options(config: Any) -> dict[str, Any]:
    """The arguments of `ScheduleCallback` that a parsed config sets."""
    options = {name: built((config if name in _PARTS else config[OPTIONS]).get(name)) for name in DEFAULTS}
    return {name: value for name, value in options.items() if value not in (None, DEFAULTS[name])}


def options_in_config(text: bytes) -> dict[str, Any]:
    """Return the arguments of `ScheduleCallback` that a config for `fit` sets. Its other sections are not read."""
    try:
        config = yaml.safe_load(text)
    except (RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"it is no YAML. {error}") from None
    config = config if isinstance(config, dict) else {}
    config = config | config["fit"] if isinstance(config.get("fit"), dict) else config
    names = [*_PARTS, OPTIONS]
    ours = {key: value for key, value in config.items() if str(key).partition(".")[0] in names}
    for key in config.keys() - ours.keys() - {"scheduler"}:
        if key in ("peak", "budget", "scale_file", "total_steps", "on_change", "replace_scheduler"):
            raise ValueError(f"{key} belongs under {OPTIONS}.")
        if nearest := checks.suggestion(str(key), names, cutoff=0.85):
            raise ValueError(f"{key!r} is not known.{nearest}")
    check_nesting(ours)
    jsonargparse = require("jsonargparse", "cli")
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    add_flags(parser)
    try:
        options = given_options(parser.parse_object(ours))
    except jsonargparse.ArgumentError as error:
        raise ValueError(cause(str(error), ours)) from None
    if not options:
        raise ValueError(f"it sets none of {', '.join(names)}.")
    return options


def built(setting: Any) -> Any:
    setting = setting.as_dict() if hasattr(setting, "as_dict") else setting
    if isinstance(setting, list | tuple):
        return [built(item) for item in setting]
    if not isinstance(setting, dict) or "class_path" not in setting:
        return setting
    cls = pkgutil.resolve_name(setting["class_path"])
    given = (setting.get("init_args") or {}) | (setting.get("dict_kwargs") or {})
    arguments = {name: built(value) for name, value in given.items()}
    defaults = {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}
    if isinstance(cls, type) and not issubclass(cls, LRScheduler | OtherScheduler):
        return cls(**arguments)
    if not isinstance(cls, type) and next(iter(defaults), None) != "optimizer":
        raise ValueError(f"{setting['class_path']} is no schedule: give a function whose first argument is optimizer.")
    arguments = {name: value for name, value in arguments.items() if name not in defaults or value != defaults[name]}
    # fairseq's class takes its config before the optimizer.
    return functools.partial(cls, *([arguments.pop("cfg")] if "cfg" in arguments else []), **arguments)


def check_nesting(arguments: Any) -> None:
    """jsonargparse takes about three times as long for each further level, so look before it does."""
    configs = list(map(_as_yaml, arguments)) if isinstance(arguments, list) else [arguments]
    pending = [(config, 0) for config in configs]
    seen = set()  # YAML aliases can make one part stand for millions.
    while pending:
        item, depth = pending.pop()
        if depth > MAX_CONFIG_DEPTH:
            raise ValueError(
                f"In a config, schedules nest at most {MAX_CONFIG_DEPTH} deep. Put the parts side by side in one "
                "Chain or Product."
            )
        if isinstance(item, dict | list) and (id(item), depth) not in seen:
            seen.add((id(item), depth))
            pairs = item.items() if isinstance(item, dict) else enumerate(item)
            pending += [(inner, depth + (key in ("schedule", "schedules"))) for key, inner in pairs]


def _as_yaml(argument: str) -> Any:
    """What a flag's value, or the config file that it names, holds. Any fault is left to the parser."""
    value = argument.partition("=")[2] if argument.startswith("-") else argument
    try:
        is_config = value.lower().endswith((".yaml", ".yml", ".json"))
        return yaml.safe_load(Path(value).read_bytes() if is_config else value)
    except (OSError, RecursionError, ValueError, yaml.YAMLError):
        return None


@contextlib.contextmanager
def plain_errors(arguments: Any) -> Iterator[None]:
    """Where the parser complains of one of our flags, puts the cause in place of its usage and its account."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            yield
    except SystemExit:
        complaint = printed.getvalue().partition("error:")[2]
        if re.search(r"(?<!lr_)(schedule(?!r)|plateau|cooldown)", complaint, re.IGNORECASE):
            printed = io.StringIO(f"error: {cause(complaint, arguments).strip()}\n")
        raise
    finally:
        sys.stderr.write(hide_in_text(printed.getvalue()))


def cause(complaint: str, arguments: Any) -> str:
    """The parser's complaint, without its account of each type that the value was not meant to be."""
    noise = ("Does not validate", "Subtypes:", "Errors:", "'NoneType'", "not correspond to a subclass", "value type:")
    lines = (line.strip(" -") for line in complaint.splitlines() if not any(each in line for each in noise))
    return _hint(complaint, arguments) or " ".join(dict.fromkeys(lines))[:500]


def _hint(complaint: str, arguments: Any) -> str:
    if "Unexpected config:" in complaint:
        return "The config holds no settings: write them as keys and values, as in schedule: Cosine."
    if "'lightning_lr.Schedule'" in complaint or "'class_path': None" in complaint:
        return (
            "The schedule's class is missing: name it first, as in --schedule=Cosine or class_path: Cosine. In a "
            "config, its arguments go under init_args."
        )
    classes = [cls for root in (*_SCHEDULES, Plateau, Cooldown) for cls in subclasses(root) if cls.__name__[0] != "_"]
    configs = list(map(_as_yaml, arguments)) if isinstance(arguments, list) else arguments
    words = set(re.findall(r"\w+", f"{configs}"))
    # Only the arguments of the classes in use: another class's would mislead.
    in_use = [cls for cls in classes if cls.__name__ in words or cls in (Plateau, Cooldown)]
    names = {name for cls in (*in_use, RuleOptions) for name in inspect.signature(cls).parameters}
    names |= {*(cls.__name__ for cls in classes), *_PARTS, OPTIONS, "class_path", "init_args", "lightning_lr"}
    for typed in _UNKNOWN_NAME.findall(complaint):
        for word in (word for word in typed.split(".") if word not in names):
            if nearest := checks.suggestion(word, sorted(names), cutoff=0.75):
                return f"{word!r} is not known.{nearest}"
    return ""
