"""Runs the search of `peak="auto"`, at the start of the fit that it is for."""

from lightning.pytorch import Trainer

from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.rehearsal.rehearsal import Rehearsal
from lightning_lr.trainer.reporter import say
from lightning_lr.tuning import support
from lightning_lr.tuning.searching import search_peak


def search_if_fresh(trainer: Trainer) -> None:
    """Search, unless the run has begun earlier or is only a check of the code."""
    wanted = {spec.rule.auto_peak for _, spec in specs_in(trainer)} - {None}
    if len(wanted) > 1:
        raise ValueError("One search serves all rules, so give them all the same AutoPeak(...).")
    choice = Coordinator.of(trainer).choice
    if trainer.ckpt_path is not None or trainer.global_step:
        say("This run has begun earlier, so it keeps its peak and makes no search.")
    elif choice.source == "search" and choice.is_for(trainer.lightning_module):
        say("find_peak has searched for this model already, so the fit uses that result.")
    elif other_callbacks.is_dev_run(trainer):
        say("fast_dev_run makes no peak search, and uses the optimizer's own rate.")
    else:
        support.check(trainer, 'peak="auto"')
        with Rehearsal(trainer, trainer.lightning_module, *internals.given_loaders(trainer)) as rehearsal:
            search_peak(rehearsal, wanted.pop() or AutoPeak(), apply=True)
