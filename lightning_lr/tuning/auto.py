"""Runs the search of `peak="auto"` just before a fit's loop, and checks any search against the run's first step."""

import contextlib
import dataclasses
from collections.abc import Callable

import torch
from lightning.pytorch import Callback, Trainer

from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.trainer.adapters import internals, other_callbacks, ranks
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.options import specs_in
from lightning_lr.trainer.rehearsal import callback_choice
from lightning_lr.trainer.rehearsal.early_read import EarlyRead
from lightning_lr.trainer.rehearsal.rehearsal import NoStepError, Rehearsal
from lightning_lr.trainer.reporter import say, warn
from lightning_lr.trainer.state.parts import Moment
from lightning_lr.tuning import support
from lightning_lr.tuning.first_step import FirstStep, FirstStepWatch
from lightning_lr.tuning.run_info import NoSearchNeeded
from lightning_lr.tuning.searching import search_peak

SearchAgain = Callable[[list[Callback]], PeakChoice]
"""Searches from the same start, with these callbacks in the trials too."""


def prepare(trainer: Trainer) -> None:
    """Refuse a search that cannot run, as early as a fit's `setup`."""
    support.check(trainer, 'peak="auto"')
    EarlyRead.watch(trainer)


def join_the_fit(trainer: Trainer) -> None:
    """Get ahead of the fit's loop. By then any checkpoint has been loaded, and no training batch has been read."""
    if "run" in vars(trainer.fit_loop):
        return

    def run() -> None:
        patch.undo()
        with contextlib.closing(_Defence(trainer, _search_if_fresh(trainer, EarlyRead.end(trainer)))):
            trainer.fit_loop.run()

    patch = Patch(trainer.fit_loop, run=run)


def _search_if_fresh(trainer: Trainer, before_early_read: Moment | None) -> SearchAgain | None:
    """Search, unless the peak is settled or the run is only a check of the code."""
    wanted = {spec.rule.auto_peak for _, spec in specs_in(trainer)} - {None}
    if len(wanted) > 1:
        raise ValueError("One search serves all rules, so give them all the same AutoPeak(...).")
    coordinator = Coordinator.of(trainer)
    has_result = coordinator.choice.source == "search" and coordinator.choice.is_for(trainer.lightning_module)
    if coordinator.has_settled_peak:
        say("This run has begun earlier, so it keeps its peak, and no search changes that.")
        coordinator.choice = PeakChoice()
    elif wanted and has_result:
        say("find_peak has searched for this model already, so the fit uses that result.")
    elif wanted and other_callbacks.is_dev_run(trainer):
        say("fast_dev_run makes no peak search, and uses the optimizer's own rate.")
    elif wanted:
        support.check(trainer, 'peak="auto"')
        try:
            return _search(trainer, wanted.pop() or AutoPeak(), before_early_read)
        except (NoStepError, NoSearchNeeded) as reason:
            say(str(reason))
        except ValueError as reason:
            if not any(callback._may_go_without_a_search for callback, _ in specs_in(trainer)):
                raise
            say(f"There is no peak search, so the optimizer's rate stays. {reason}")
    return None


def _search(trainer: Trainer, options: AutoPeak, before_early_read: Moment | None) -> SearchAgain | None:
    rehearsal = Rehearsal(trainer, trainer.lightning_module, *internals.given_loaders(trainer))
    rehearsal.before_early_read = before_early_read

    def search() -> PeakChoice:
        searched = search_peak(rehearsal, options, apply=True)
        if searched.wreck is not None:
            raise RuntimeError(f"{searched.wreck} Check the data and the loss, or start from a far lower rate.")
        return searched.choice

    def search_again(callbacks: list[Callback]) -> PeakChoice:
        add_to_trials(callbacks)
        # Under manual optimization, this comes within `training_step`.
        with torch.enable_grad(), torch.autocast(trainer.strategy.root_device.type, enabled=False, cache_enabled=False):
            return search()

    Coordinator.of(trainer).choice = search()
    if not _callbacks_in_doubt(trainer):
        return None
    try:
        add_to_trials = rehearsal.cast.set_aside()
    except ValueError:  # One of them cannot be copied.
        return None
    return search_again


def _callbacks_in_doubt(trainer: Trainer) -> list[Callback]:
    return list(filter(callback_choice.is_in_doubt, other_callbacks.callbacks_of(trainer)))


class _Defence:
    """Keeps a search's result only if the run's first step is that of the trials."""

    def __init__(self, trainer: Trainer, search_again: SearchAgain | None) -> None:
        self._trainer = trainer
        self._search_again = search_again
        self._choice = Coordinator.of(trainer).choice
        self._watch: FirstStepWatch | None = None
        if self._choice.first_step is not None and self._choice.is_for(trainer.lightning_module):
            self._watch = FirstStepWatch(trainer, self._compare, _callbacks_in_doubt(trainer))

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()

    def _compare(self, step: FirstStep) -> None:
        assert self._watch is not None
        choice = self._choice
        search_again = self._search_again
        self._search_again = None  # It holds a copy of the model.
        culprits = self._watch.culprits()
        names = ", ".join(type(each).__name__ for each in culprits)
        difference = self._difference(step, choice, is_exact=bool(culprits and search_again))
        if difference is not None and culprits and search_again is not None:
            say(
                f"The run's first step is not that of the trials: {difference}. So the search starts again, with "
                f"{names} in its trials. To spare the first search, give that callback `in_trials = True`."
            )
            choice = search_again(culprits)
            culprits = []
            difference = self._difference(step, choice, is_exact=False)
        if difference is not None and choice.peak is not None:
            remedy = f"Give {names} `in_trials = True`." if culprits else "Look for code that only the real run runs."
            choice = self._without_effect(choice, difference, remedy)
        if choice is not self._choice and (fit := Coordinator.of(self._trainer).fit) is not None:
            fit.change_choice(choice)

    def _difference(self, step: FirstStep, choice: PeakChoice, *, is_exact: bool) -> str | None:
        own = None if choice.first_step is None else step.difference(choice.first_step, is_exact=is_exact)
        return next(filter(None, ranks.gather(self._trainer, own)), None)

    def _without_effect(self, choice: PeakChoice, difference: str, remedy: str) -> PeakChoice:
        assert choice.search is not None
        start = choice.search.start
        message = f"The run's first step is not that of the trials, so the peak stays at {start:.3g}: {difference}."
        warning = f"{message} {remedy}"
        warn(self._trainer, warning)
        warnings = [*choice.search.warnings, warning]
        changes = {"peaks": {}, "peak": start, "applied": False, "verdict": "unstable", "good_range": (start, start)}
        search = dataclasses.replace(choice.search, warnings=warnings, **changes)  # type: ignore[arg-type]
        return PeakChoice.of_search(search, self._trainer.lightning_module)
