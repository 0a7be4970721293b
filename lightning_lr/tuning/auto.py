"""Runs the search of `peak="auto"`, at the start of the fit that it is for."""

import contextlib

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.messages import say
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.state import model_copy
from lightning_lr.tuning.searching import search_peak
from lightning_lr.tuning.trial_runner import TrialRunner, check_strategy


def before_sharding(trainer: Trainer) -> LightningModule | None:
    """Refuse a strategy that cannot work. Copy a model that is about to be sharded, since later is too late."""
    check_strategy(trainer, 'peak="auto"')
    is_sharded = other_callbacks.is_a(trainer.strategy, ModelParallelStrategy)
    return model_copy.of_model(trainer.lightning_module) if is_sharded and not trainer.global_step else None


def search_if_fresh(trainer: Trainer, unsharded: LightningModule | None) -> None:
    """Search, unless the run has begun earlier or is only a check of the code."""
    wanted = {spec.rule.auto_peak for _, spec in specs_in(trainer)} - {None}
    if len(wanted) > 1:
        raise ValueError("One search serves all rules, so give them all the same AutoPeak(...).")
    if trainer.ckpt_path is not None or trainer.global_step:
        say("This run has begun earlier, so it keeps its peak and makes no search.")
    elif Coordinator.of(trainer).has_search_for(trainer.lightning_module):
        say("find_peak has searched for this model already, so the fit uses that result.")
    elif other_callbacks.is_dev_run(trainer):
        say("fast_dev_run makes no peak search, and uses the optimizer's own rate.")
    else:
        check_strategy(trainer, 'peak="auto"')
        if unsharded is None and other_callbacks.is_a(trainer.strategy, ModelParallelStrategy):
            raise ValueError(
                'peak="auto" must copy the model before it is sharded, and with_schedule is called too late for that. '
                "Under ModelParallelStrategy, give the rule as a ScheduleCallback, or through ScheduleMixin."
            )
        runner = TrialRunner(trainer, trainer.lightning_module, *internals.given_loaders(trainer), unsharded)
        with contextlib.closing(runner):
            search_peak(runner, wanted.pop() or AutoPeak(), apply=True)
