"""Gives the plan to the loggers as flat hyperparameters, for sweeps to filter on."""

import inspect
import os
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_lr.schedules.value import Value, plain
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.messages import say


def log_plans(trainer: Trainer, rules: list[ActiveRule]) -> None:
    flat: dict[str, Any] = {}
    for number, rule in enumerate(
        sorted((rule for rule in rules if rule.rule.log), key=lambda r: not r.rule.sets_rate)
    ):
        flat |= {f"schedule{f'_{number}' if number else ''}/{key}": value for key, value in _plan_of(rule).items()}
    flat = {key: value for key, value in flat.items() if key not in trainer.lightning_module.hparams}
    if not flat or not getattr(trainer, "enable_autolog_hparams", True):
        return
    for logger in trainer.loggers if trainer.is_global_zero else ():
        try:
            if other_callbacks.is_a(logger, TensorBoardLogger):  # It shows its latest call, and saves only its first.
                logger.log_hyperparams(dict(logger.hparams) | flat)
                save_hparams_to_yaml(os.path.join(logger.log_dir, logger.NAME_HPARAMS_FILE), logger.hparams)
            else:
                logger.log_hyperparams(flat)
        except Exception as error:  # MLflow refuses to change a value, as after a change of plan.
            say(f"{type(logger).__name__} did not take the plan as hyperparameters: {error}")


def _plan_of(rule: ActiveRule) -> dict[str, Any]:
    controller = rule.controller
    plan, run = controller.plan, controller.plan.run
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
        name: each if isinstance(each, Value | tuple) else plain(each)
        for name, each in (defaults | value._arguments).items()
    }
    return {
        name: each if isinstance(each, str | int | float | None) else repr(each) for name, each in arguments.items()
    }
