"""Serves all rules of a Trainer together, through one call of `fit`."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.optim import Optimizer

from lightning_lr.control.history import Event
from lightning_lr.control.saved_search import SavedSearch
from lightning_lr.trainer import checkpoint, reporter
from lightning_lr.trainer.adapters import other_callbacks, probe
from lightning_lr.trainer.binding import other_schedulers
from lightning_lr.trainer.binding.claims import Claim
from lightning_lr.trainer.binding.launch import Launch
from lightning_lr.trainer.binding.peaks import PeakChoice
from lightning_lr.trainer.fit import hyperparameters
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.fit.hyperparameters import PlanInTensorBoard
from lightning_lr.trainer.plateau.best_weights import BestWeights
from lightning_lr.trainer.trials import in_trial
from lightning_lr.trainer.workarounds import default_epochs, finished_epoch, late_groups, repeated_batch, shorter_epoch
from lightning_lr.trainer.workarounds.unsynced_gradients import UnsyncedGradients

_ON_THE_TRAINER = "_lightning_lr"


class Coordinator:
    """Binds the rules when the optimizers exist, starts them when training does, and keeps what they end with.

    Every callback forwards every hook, so each method may be called several times for one moment.
    """

    def __init__(
        self, trainer: Any, states: dict[str, dict[str, Any]], best_weights: BestWeights | None = None
    ) -> None:
        self._trainer = trainer  # None once the fit is over.
        self._states = states  # The saved rules to continue from, by key. After the fit, the final ones.
        self._best_weights = best_weights or BestWeights()
        self._launch: Launch | None = None
        self._unsynced = UnsyncedGradients()
        self._saved_schedulers: list[Any] = []
        self._reloaded = False
        self._early_requests: list[tuple[Callback, Callable[[ActiveRule], None]]] = []
        self._plan_logs: list[PlanInTensorBoard] = []
        self.fit: Fit | None = None
        self.choice = PeakChoice()  # For the next fit to start with.

    @property
    def claims(self) -> list[Claim]:
        return [] if self._launch is None else self._launch.claims

    @classmethod
    def of(cls, trainer: Trainer) -> "Coordinator":
        """Return the coordinator of the running fit. A second fit continues the first, even with new callbacks."""
        latest = cls.latest(trainer) or cls(None, {})
        if latest._trainer is None:
            latest = latest._successor(trainer)
            setattr(trainer, _ON_THE_TRAINER, latest)
        return latest

    def _successor(self, trainer: Trainer) -> "Coordinator":
        successor = Coordinator(trainer, self._states, self._best_weights)
        successor.choice = self.choice
        return successor

    @staticmethod
    def latest(trainer: Trainer) -> "Coordinator | None":
        held = getattr(trainer, _ON_THE_TRAINER, None)
        return Coordinator(None, held) if isinstance(held, dict) else held

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the states. A Trainer is pickled for spawned processes and workers, where no fit is running."""
        return dict, (self._states,)

    def load_checkpoint(self, loaded: dict[str, Any], *, for_training: bool = True) -> None:
        if for_training:
            self._reloaded = self.fit is not None
            self._best_weights = BestWeights(loaded)
        elif self.claims:
            return  # A test after the fit leaves its states alone.
        self._states = checkpoint.states_in(loaded)
        self._saved_schedulers = loaded.get("lr_schedulers") or []

    def load_state(self, key: str, state: dict[str, Any]) -> None:
        if key not in self._states or self._trainer is not None:  # Testing a checkpoint needs no readable state.
            checkpoint.decode(state)
        if self.fit is None and (self._trainer is not None or not self.claims):
            self._states = self._states | {key: state}

    def bind(self, callback: Callback) -> Launch:
        """Give each rule its groups. Call it while the optimizers hold the launched values, and not a checkpoint's."""
        if callback not in other_callbacks.callbacks_of(self._trainer):  # A wrapper forwards the hooks to it.
            other_callbacks.place(self._trainer, callback)
        if self._launch is None or not self._launch.covers(callback):
            if self._launch is not None:
                self._launch.remove_hooks()
            self._unsynced.note_frozen(self._trainer)
            self._launch = Launch(self._trainer, self._add_late_groups)
            if any(claim.rule.budget for claim in self._launch.claims):
                default_epochs.lift(self._trainer)
            self._plan_logs = self._plan_logs or hyperparameters.wait_for_plans(self._trainer)
        return self._launch

    def _add_late_groups(self, optimizer: Optimizer) -> None:
        for saved in map(checkpoint.decode, self._states.values()):
            late_groups.add_back(self._trainer, optimizer, saved.loop)

    @property
    def has_settled_peak(self) -> bool:
        """Whether the fit continues a run that has made updates, or has saved the result of a search."""
        is_resumed = self._trainer.ckpt_path is not None
        searches = (checkpoint.decode(state).search for state in self._states.values())
        return self._trainer.global_step > 0 or (is_resumed and any(searches))

    def plan(self, callback: Callback) -> Fit:
        """Work every rule's plan out, and write nothing."""
        probe.require("a schedule", self._trainer)
        launch = self.bind(callback)
        launch.settle_peaks(has_states=bool(self._states))
        if not self.choice.is_for(self._trainer.lightning_module):
            reporter.warn(
                self._trainer,
                "The peak search was for another model, so this one keeps its own rate. Search for it too.",
            )
            self.choice = PeakChoice()
        if self.choice.source != "code" and self.has_settled_peak:
            self.choice = PeakChoice()
        fit = Fit(self._trainer, launch, self._states, self._best_weights, self._unsynced, self.choice)
        for rule in fit.rules:
            if rule.earlier is None and rule.rule.sets_rate and launch.resumed:
                reporter.announce(other_schedulers.take_over_plateau(rule.engine, self._saved_schedulers))
        return fit

    def start(self, callback: Callback) -> None:
        if self.fit is None:
            self.fit = self.plan(callback)
            self.choice = PeakChoice()
            while self._early_requests:
                self.request(*self._early_requests.pop(0))
            self.fit.start()
            hyperparameters.log_plans(self._trainer, self.fit.rules, self._plan_logs)
            if self.fit.resumes_within_an_epoch:
                shorter_epoch.leave_one_batch(self._trainer)
            repeated_batch.count_it(self._trainer)
            finished_epoch.move_on(self._trainer, self.fit.resumes_between_epochs)

    def request(self, callback: Callback, ask: Callable[[ActiveRule], None]) -> bool:
        """Pass a user's request on to a rule. Return False if no fit is running."""
        if self._trainer is None or self.claim_of(callback) is None:
            return False
        if in_trial(self._trainer):  # A replay must leave no trace.
            return True
        if self.fit is None:  # The hook that asks comes before ours.
            self._early_requests.append((callback, ask))
        else:
            ask(self.fit.rule_of(callback))
            self.fit.after_request()
        return True

    def current_fit(self, callback: Callback) -> Fit:
        """Return the running fit. It starts again here if a finder has run, or the optimizers were replaced."""
        if self.fit is None or self._launch is None:
            self.start(callback)
        elif self._reloaded or not self._launch.covers(callback):
            self._start_over(callback, self._launch, self.fit)
        assert self.fit is not None
        return self.fit

    def _start_over(self, callback: Callback, launch: Launch, fit: Fit) -> None:
        """Bind and start the rules again, and continue them as from a checkpoint."""
        if self._reloaded:
            for rule in fit.rules:
                rule.engine.take_found_peaks()
        self._states = fit.stop(for_good=False)
        self._launch = None
        self.fit = None
        self._reloaded = False
        renewed = self.bind(callback)
        renewed.take_over_from(launch, fit.last_used)
        self.fit = Fit(self._trainer, renewed, self._states, self._best_weights, self._unsynced, PeakChoice())
        self.fit.start()

    def finish(self) -> None:
        if self.fit is not None:
            self.fit.finish()
        self.close()

    def close(self) -> None:
        """Take the states while the Trainer's loops can still be asked, for checkpoints saved later."""
        fit = self.fit
        self.fit = None
        if fit is not None:
            self._states = fit.stop(for_good=True)
        if self._launch is not None:
            self._launch.remove_hooks()
        while self._plan_logs:
            self._plan_logs.pop().close()
        if self._trainer is not None:
            reporter.forget(self._trainer)
        self._trainer = None

    def claim_of(self, callback: Callback) -> Claim | None:
        return next((claim for claim in self.claims if claim.callback is callback), None)

    def state_of(self, callback: Callback, *, on_all_ranks: bool = False) -> dict[str, Any]:
        """Return a rule's state, and change nothing. With `on_all_ranks`, every rank is asking, so they may compare."""
        claim = self.claim_of(callback)
        if claim is None:
            return {} if self.claims else copy.deepcopy(self._states.get(callback.state_key, {}))
        if self.fit is None:
            return copy.deepcopy(self._states.get(claim.key, {}))
        return self.fit.state_of(self.fit.rule_of(callback), on_all_ranks)

    def events_of(self, callback: Callback) -> list[Event]:
        if self.fit is not None and self.claim_of(callback) is not None:
            return copy.deepcopy(self.fit.rule_of(callback).controller.events)
        state = self.state_of(callback)
        return checkpoint.decode(state).rule.state.history.events if state else []

    def search_of(self, callback: Callback) -> SavedSearch | None:
        if self.fit is not None:
            return self.fit.choice.search
        if self.choice.search is not None:
            return self.choice.search
        state = self.state_of(callback)
        return checkpoint.decode(state).search if state else None

    def complete_checkpoint(
        self, trainer: Trainer, callback: Callback, saved: dict[str, Any], from_helper: bool
    ) -> None:
        """Add to a checkpoint what the ranks must agree on.

        This runs on every rank, unless an error has stopped some.
        """
        claim = self.claim_of(callback)
        if claim is None or (self.fit is None and claim.key not in self._states):
            return
        if from_helper:
            saved["callbacks"].pop(callback.state_key, None)
        on_all_ranks = self.fit is not None and (self._trainer.world_size == 1 or not self._trainer.interrupted)
        place = saved.setdefault(checkpoint.HELPER_KEY, {}) if from_helper else saved["callbacks"]
        place[claim.key] = self.state_of(callback, on_all_ranks=on_all_ranks)
        if callback._spec.origin == "companion" and not claim.rule.is_kept:  # type: ignore[attr-defined]
            self._leave_a_usable_rate(trainer, claim, saved)
        if claim.rule.plateau is not None and claim.rule.plateau.restore_best:
            self._best_weights.save(trainer, claim.key, saved)

    @staticmethod
    def _leave_a_usable_rate(trainer: Trainer, claim: Claim, saved: dict[str, Any]) -> None:
        """Save the code's own rates in place of a final 0, since the program may train on without a rule."""
        slots = claim.binding.slots
        has_ended = trainer.global_step and claim.rule.sets_rate and not any(claim.binding.written)
        for slot in slots if has_ended else ():
            with contextlib.suppress(LookupError, TypeError):  # A sharded strategy saves its optimizers elsewhere.
                group = saved["optimizer_states"][slot.place[0]]["param_groups"][slot.place[1]]
                group["lr"] = group["lr"] + slot.launched
