"""Gives the plan to the loggers as flat hyperparameters, for sweeps to filter on."""

import functools
import inspect
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_lr.schedules.secrets import hide_in_path
from lightning_lr.schedules.value import Value, plain, shown
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.reporter import say
from lightning_lr.trainer.rule import Rule


class PlanInTensorBoard:
    """Adds the plan to each call of a `TensorBoardLogger`'s `log_hyperparams` during a fit.

    TensorBoard shows only the first call of a run. Lightning makes one before the plan is known, so that one waits.
    """

    def __init__(self, logger: Any) -> None:
        self._own_log = logger.log_hyperparams
        self._plan: dict[str, Any] | None = None
        self._waiting: list[Callable[[], None]] = []
        self._patch = Patch(logger, log_hyperparams=self._log)

    def _log(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if self._plan is None:
            self._waiting.append(functools.partial(self._log, params, *args, **kwargs))
        else:
            own = vars(params) if isinstance(params, Namespace) else dict(params or {})
            self._own_log(self._plan | own if self._plan else params, *args, **kwargs)

    def release(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        if plan and not self._waiting:
            self._log({})
        while self._waiting:
            self._waiting.pop(0)()

    def close(self) -> None:
        self.release({})
        self._patch.undo()


def hide_urls(trainer: Trainer, rule: Rule) -> None:
    """Hide the secrets of the rule's URLs where the module has saved them as plain text, as a config gives them."""
    paths = rule.scale_file, rule.cooldown and rule.cooldown.trigger_file
    hidden = {path: hide_in_path(path) for path in paths if isinstance(path, str) and hide_in_path(path) != path}
    for source in (trainer.lightning_module, getattr(trainer, "datamodule", None)) if hidden else ():
        internals.change_logged_hyperparameters(source, lambda text: hidden.get(text, text))


def wait_for_plans(trainer: Trainer) -> list[PlanInTensorBoard]:
    """Call this before Lightning logs the module's hyperparameters, which it does after `on_fit_start`."""
    loggers = trainer.loggers if trainer.is_global_zero else ()
    return [PlanInTensorBoard(logger) for logger in loggers if other_callbacks.is_a(logger, TensorBoardLogger)]


def log_plans(trainer: Trainer, rules: list[ActiveRule], in_tensorboard: list[PlanInTensorBoard]) -> None:
    flat: dict[str, Any] = {}
    for number, rule in enumerate(
        sorted((rule for rule in rules if rule.rule.log), key=lambda r: not r.rule.sets_rate)
    ):
        flat |= {f"schedule{f'_{number}' if number else ''}/{key}": value for key, value in _plan_of(rule).items()}
    flat = {key: value for key, value in flat.items() if key not in trainer.lightning_module.hparams}
    flat = flat if getattr(trainer, "enable_autolog_hparams", True) else {}
    for each in in_tensorboard:
        each.release(flat)
    for logger in trainer.loggers if flat and trainer.is_global_zero else ():
        try:
            if other_callbacks.is_a(logger, TensorBoardLogger):  # It writes this file only if there is none yet.
                save_hparams_to_yaml(os.path.join(logger.log_dir, logger.NAME_HPARAMS_FILE), logger.hparams)
            else:
                logger.log_hyperparams(flat)
        except Exception as error:  # MLflow refuses to change a value, as after a change of plan.
            say(f"{type(logger).__name__} did not take the plan as hyperparameters: {error}")


def _plan_of(rule: ActiveRule) -> dict[str, Any]:
    controller = rule.controller
    plan = controller.plan
    run = controller.plan.run
    flat = {"name": type(plan.schedule).__name__.lstrip("_"), **_arguments(plan.schedule)}
    if "factory" in flat:
        flat["name"] = flat["factory"].partition("(")[0]
    flat |= {"hyperparameter": rule.rule.hyperparameter, "peak": max(controller.baseline.peaks, default=None)}
    flat |= {
        "interval": run.interval,
        "total_steps": run.total_steps,
        "total_epochs": run.total_epochs,
        "budget": run.budget,
    }
    for name, part in (("plateau", plan.plateau), ("cooldown", rule.rule.cooldown)):
        flat |= {f"{name}_{key}": value for key, value in _arguments(part).items()} if part else {}
    return {key: value for key, value in flat.items() if value is not None}


def _arguments(value: Value) -> dict[str, Any]:
    defaults = {name: p.default for name, p in inspect.signature(type(value)).parameters.items()}
    arguments = {
        name: each if isinstance(each, Value | tuple) else shown(plain(each))
        for name, each in (defaults | value._arguments).items()
    }
    return {
        name: each if isinstance(each, str | int | float | None) else repr(each) for name, each in arguments.items()
    }
