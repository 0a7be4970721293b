"""One call of `trainer.fit`, for all its rules together."""

import copy
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_lr.control.history import Event
from lightning_lr.trainer import checkpoint, claims, internals
from lightning_lr.trainer.claims import Claim
from lightning_lr.trainer.fit import Fit
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.workarounds import late_groups, repeated_batch

_ON_THE_TRAINER = "_lightning_lr"


class Coordinator:
    """Binds the rules when the optimizers exist, starts them when training does, and keeps what they end with.

    Every callback forwards every hook, so each method may be called several times for one moment.
    """

    def __init__(self, trainer: Any, states: dict[str, Any]) -> None:
        self._trainer = trainer  # None once the fit is over.
        self._states: dict[str, dict[str, Any]] = (
            states  # By key: those to continue from, and in the end those to hand on.
        )
        self._warn = Warner(self._trainer)
        self._callbacks: list[Callback] = []
        self._optimizers: list[Optimizer] = []
        self._launched_counts: list[int] = []
        self._load_hooks: list[RemovableHandle] = []
        self._reloaded = False
        self.claims: list[Claim] = []
        self.fit: Fit | None = None

    @classmethod
    def of(cls, trainer: Trainer) -> "Coordinator":
        """That of the fit under way. A second fit continues the first, even with new callbacks."""
        latest = cls.latest(trainer)
        if latest is None or latest._trainer is None:
            latest = vars(trainer)[_ON_THE_TRAINER] = cls(trainer, latest._states if latest else {})
        return latest

    @staticmethod
    def latest(trainer: Trainer) -> "Coordinator | None":
        return vars(trainer).get(_ON_THE_TRAINER)

    def __reduce__(self) -> tuple[Any, ...]:
        """A Trainer is pickled for spawned processes, and a loader's workers. Its copy has no fit under way."""
        return Coordinator, (None, self._states)

    def load_checkpoint(self, loaded: dict[str, Any], *, for_training: bool = True) -> None:
        if for_training:
            self._reloaded = self.fit is not None
        elif self.claims:
            return  # A test after the fit leaves its states alone.
        self._states = checkpoint.states_in(loaded)

    def load_state(self, key: str, state: dict[str, Any]) -> None:
        if key not in self._states or self._trainer is not None:  # Testing a checkpoint needs no readable state.
            checkpoint.decode(state)
        if self.fit is None and (self._trainer is not None or not self.claims):
            self._states = self._states | {key: state}

    def bind(self, callback: Callback) -> None:
        """Call while the optimizers still hold the launched values, and not a checkpoint's."""
        if self._is_bound(callback):
            return
        trainer = self._trainer
        internals.probe(trainer)
        self._remove_load_hooks()
        self._callbacks = [each for each, _ in claims.requests_in(trainer)]
        self._optimizers, self.claims = list(trainer.optimizers), claims.grant(trainer)
        self._launched_counts = [len(optimizer.param_groups) for optimizer in self._optimizers]
        hooked = [optimizer for optimizer in self._optimizers if internals.takes_load_hooks(optimizer)]
        self._load_hooks = [optimizer.register_load_state_dict_pre_hook(self._before_load) for optimizer in hooked]

    def _is_bound(self, callback: Callback) -> bool:
        return callback in self._callbacks and self._trainer.strategy.optimizers == self._optimizers

    def _read_peaks_again(self) -> None:
        self._launched_counts = [len(optimizer.param_groups) for optimizer in self._optimizers]
        for claim in self.claims:
            claim.binding.read_again()

    def _before_load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """The last moment at which the optimizers hold what the launched code, hooks included, gave them."""
        if self._trainer.ckpt_path is None:
            return
        if optimizer is self._optimizers[0]:
            self._read_peaks_again()
        for saved in map(checkpoint.decode, self._states.values()):
            late_groups.add_back(self._trainer, optimizer, saved.loop.late_groups)

    def _remove_load_hooks(self) -> None:
        while self._load_hooks:
            self._load_hooks.pop().remove()

    def plan(self) -> Fit:
        """Work every rule's plan out, and write nothing."""
        trainer = self._trainer
        internals.probe(*trainer.callbacks)  # Some are complete only now.
        self._remove_load_hooks()
        if trainer.ckpt_path is None or (trainer.global_step == 0 and not self._states):
            self._read_peaks_again()
        return Fit(trainer, self.claims, self._states, self._launched_counts, self._warn)

    def start(self, callback: Callback) -> None:
        if self.fit is None:
            self.bind(callback)
            self.fit = self.plan()
            self.fit.start()
            repeated_batch.count_it(self._trainer)

    def before_batch(self, callback: Callback) -> None:
        if self.fit is None or self._reloaded or not self._is_bound(callback):
            self._start_over(callback)
        assert self.fit is not None
        self.fit.tracker.batch_start(internals.is_first_batch(self._trainer))

    def _start_over(self, callback: Callback) -> None:
        """A finder has run within the fit, or the optimizers were replaced: continue as from a checkpoint."""
        if self.fit is not None and self._reloaded:
            for rule in self.fit.rules:
                rule.engine.take_found_peaks()
        self._stop()
        self._callbacks, self._reloaded = [], False
        self.start(callback)

    def _stop(self) -> None:
        fit, self.fit = self.fit, None
        if fit is not None:
            self._states = fit.stop()

    def finish(self) -> None:
        if self.fit is not None:
            self.fit.finish()
        self.close()

    def close(self) -> None:
        """Take the states while the Trainer's loops can still be asked, for checkpoints saved later."""
        self._stop()
        self._remove_load_hooks()
        self._trainer = None

    def claim_of(self, callback: Callback) -> Claim | None:
        return next((claim for claim in self.claims if claim.callback is callback), None)

    def state_of(self, callback: Callback, *, on_all_ranks: bool = False) -> dict[str, Any]:
        """It changes nothing. `on_all_ranks` says that every rank is asking, so that they may compare notes."""
        claim = self.claim_of(callback)
        if claim is None:
            return {} if self.claims else copy.deepcopy(self._states.get(callback.state_key, {}))
        if self.fit is None:
            return copy.deepcopy(self._states.get(claim.key, {}))
        return self.fit.state_of(self.fit.rule_of(callback), on_all_ranks)

    def events_of(self, callback: Callback) -> list[Event]:
        if self.fit is not None and self.claim_of(callback) is not None:
            return copy.deepcopy(self.fit.rule_of(callback).engine.controller.state.history.events)
        state = self.state_of(callback)
        return checkpoint.decode(state).rule.state.history.events if state else []

    def complete_checkpoint(self, callback: Callback, saved: dict[str, Any], from_helper: bool) -> None:
        """Unlike `state_dict`, this hook comes on every rank, unless an error has stopped some."""
        claim = self.claim_of(callback)
        if claim is None or not self.state_of(callback):
            return
        if from_helper:
            saved["callbacks"].pop(callback.state_key, None)
        on_all_ranks = self.fit is not None and (self._trainer.world_size == 1 or not self._trainer.interrupted)
        place = saved.setdefault(checkpoint.HELPER_KEY, {}) if from_helper else saved["callbacks"]
        place[claim.key] = self.state_of(callback, on_all_ranks=on_all_ranks)
