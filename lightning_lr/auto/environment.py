"""Turns `LIGHTNING_LR` into a callback: "auto", or the path of a YAML file."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_lr.auto.callback import AutoLR
from lightning_lr.schedules import checks
from lightning_lr.schedules.secrets import hide_in_path, hide_in_text
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.callback import RuleChooser, ScheduleCallback, on_demand
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.reporter import say

VARIABLE = "LIGHTNING_LR"
MAX_FILE_SIZE = 2**20  # Bytes.


def _value() -> str:
    return os.environ.get(VARIABLE, "").strip()


def callback() -> RuleChooser:
    """Return the callback that the variable asks for.

    Raises:
        ValueError: If it is neither "auto" nor a file with a rule.
    """
    value = _value()
    if value == "auto":
        return AutoFromEnvironment()
    _options_in(value)
    return RuleFromEnvironment()


def _options_in(value: str) -> dict[str, Any]:
    path = Path(value).expanduser()
    setting = f"{VARIABLE}={checks.brief(hide_in_path(value))}"
    if not os.path.isfile(path):
        raise ValueError(f'{setting} is not valid: there is no such file. Give "auto" or the path of a YAML file.')
    if path.stat().st_size > MAX_FILE_SIZE:
        raise ValueError(f"{setting} is not valid: a config has at most {MAX_FILE_SIZE:,} bytes.")
    try:
        options: dict[str, Any] = on_demand("flags").options_in_config(path.read_bytes())
        options.setdefault("replace_scheduler", "schedule" in options)
        ScheduleCallback(**options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{setting} is not valid: {hide_in_text(str(error))}") from None
    return options


def _gives_way(trainer: Trainer, own: RuleChooser) -> bool:
    """Say whether the program has a rule or an `AutoLR` of its own."""
    choosers = [each for each in other_callbacks.find_all(trainer, RuleChooser) if each is not own]
    has_chooser = any(not isinstance(each, AutoFromEnvironment | RuleFromEnvironment) for each in choosers)
    return has_chooser or any(spec.origin != "companion" for _, spec in specs_in(trainer))


class AutoFromEnvironment(AutoLR):
    """Lightning adds it to the user's own list of callbacks, which a framework may save. So it looks again."""

    @override
    def _stays_out(self, trainer: Trainer) -> bool:
        return _value() != "auto" or _gives_way(trainer, self)

    @override
    def _say_why_it_stays_out(self) -> None:
        pass


class RuleFromEnvironment(RuleChooser):
    """Adds the rule of the file that the variable names."""

    state_key = VARIABLE

    def _options(self, trainer: Trainer) -> dict[str, Any]:
        return {} if _value() in ("", "auto") or _gives_way(trainer, self) else _options_in(_value())

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and (options := self._options(trainer)):
            other_callbacks.put_first(trainer, self)
            if ScheduleCallback(**options)._rule.auto_peak:
                on_demand("tuning.auto").prepare(trainer)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_optimizer = any(optimizer.param_groups for optimizer in trainer.optimizers)
        if has_optimizer and not specs_in(trainer) and (options := self._options(trainer)):
            rule = ScheduleCallback(**options)
            say(f"{VARIABLE} adds {rule!r}")
            rule._join(trainer)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if _value() and not _gives_way(trainer, self):
            checkpoint["callbacks"][self.state_key] = {}  # So Lightning tells a user who resumes without it.
