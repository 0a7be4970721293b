"""`ScheduleCallback`: one rule. It forwards Lightning's hooks to the coordinator of the fit."""

import functools
import importlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lr.compat.base import Translation
from lightning_lr.control.history import Event
from lightning_lr.schedules import checks
from lightning_lr.schedules.value import PICKLED, KeepsCode
from lightning_lr.trainer import checkpoint
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.copies import Copies
from lightning_lr.trainer.fit import hyperparameters
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.options import Origin, RuleOptions, RuleSpec, specs_in
from lightning_lr.upgrades.pickles import upgrade_callback

if TYPE_CHECKING:
    from lightning_lr.report.peak_search import PeakSearch

    class EitherCallback(Callback): ...

else:  # Lightning installs itself under two names, and each checks for its own Callback.

    class EitherCallback(*other_callbacks.under_both_names(Callback)): ...


class RuleChooser(EitherCallback):
    """A callback that may add a rule in `on_fit_start`. It stays ahead of the others, and takes part in rehearsals."""

    chooses_a_rule = True

    def __getstate__(self) -> dict[str, Any]:
        return other_callbacks.own_attributes(self)


class ScheduleCallback(Copies, KeepsCode, RuleOptions, EitherCallback):
    __doc__ = RuleOptions.__doc__

    state_key = checkpoint.KEY_PREFIX  # Not a property, because Lightning reads it for every hook of every step.
    _may_go_without_a_search = False  # Whether a search that is refused leaves the optimizer's rate, with a line.

    def _post_init(self) -> None:
        self.state_key = self._rule.state_key(self._rule.optimizer)
        self._coordinator = Coordinator(None, {})

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments. A copy is the rule alone, without the Trainer that it last ran in."""
        spec = self._spec
        options = dict(self._spec.options)
        translation = vars(options.pop("schedule")) if isinstance(options.get("schedule"), Translation) else None
        pickled = {"options": options, "translation": translation, "origin": spec.origin, "optimizer": spec.optimizer}
        inner = ("_spec", "_coordinator", "state_key", *Copies.ATTRIBUTES)
        return other_callbacks.own_attributes(self, inner) | {PICKLED: pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if PICKLED in state else upgrade_callback(state))
        pickled = vars(self).pop(PICKLED)
        translated = {"schedule": Translation(**pickled["translation"])} if pickled.get("translation") else {}
        spec = RuleSpec.of(pickled["options"] | translated)
        self._spec = replace(spec, origin=pickled["origin"], optimizer=pickled["optimizer"])
        self._post_init()

    @property
    def events(self) -> list[Event]:
        """Plain records of what moved the value, each with its `kind`, `step` and `epoch`."""
        return self._coordinator.events_of(self) if self._coordinator.claims else self._events_before_a_fit()

    def _events_before_a_fit(self) -> list[Event]:
        return self._coordinator.events_of(self) or self._outcome_of_a_copy.events

    @property
    def peak_search(self) -> "PeakSearch | None":
        """The result of the search for this run's peak, or None if there was none. A resumed run has the saved one."""
        search = self._coordinator.search_of(self)
        if search is None and not self._coordinator.claims:
            search = self._outcome_of_a_copy.peak_search
        if search is None:
            return None
        found: PeakSearch = on_demand("report.peak_search").PeakSearch(**vars(search))
        return found

    def start_cooldown(self) -> None:
        """Start the cooldown at the next step. Called on some ranks only, it starts within ten batches.

        Raises:
            ValueError: If there is no `Cooldown(when="request")`, or training is not under way.
        """
        claim = self._coordinator.claim_of(self)
        if not (self._rule if claim is None else claim.rule).cools_on("request"):
            raise ValueError('start_cooldown() needs a cooldown to start: pass cooldown=Cooldown(..., when="request").')
        if not self._coordinator.request(self, lambda rule: rule.ask_for_cooldown()):
            raise ValueError('start_cooldown() works during training. To start from a checkpoint, use when="resume".')

    def set_scale(self, factor: float, over: int = 0) -> None:
        """Multiply the curve by a factor from the next update on. Each call replaces the last.

        Called on some ranks only, it reaches all within twelve steps.

        Args:
            factor: Any positive number.
            over: The steps in which to get there, in a straight line.

        Raises:
            ValueError: If training is not under way, or an argument is not valid.
        """
        scale = checks.number("factor", factor, above=0), checks.whole_number("over", over)
        if not self._coordinator.request(self, lambda rule: rule.steering.ask_for(*scale)):
            raise ValueError(
                "set_scale() works during training, from on_train_start on. To scale the whole run, use peak=."
            )

    def _install(self, trainer: Trainer, origin: Origin, optimizer: Optimizer | None = None) -> None:
        self._spec = replace(self._spec, origin=origin, optimizer=optimizer)
        other_callbacks.place(trainer, self)
        hyperparameters.hide_urls(trainer, self._rule)

    def _join(self, trainer: Trainer) -> None:
        """Join a fit in `on_fit_start`, on behalf of another callback."""
        self._install(trainer, "companion")
        if loaded := internals.loaded_checkpoint(trainer):
            Coordinator.of(trainer).load_checkpoint(loaded)
        self.on_fit_start(trainer, trainer.lightning_module)

    @property
    def _comes_late(self) -> bool:
        """Whether it is made anew in each fit, after Lightning has looked for the owners of the saved states."""
        return self._spec.origin in ("helper", "companion")

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Takes its place among the callbacks."""
        hyperparameters.hide_urls(trainer, self._rule)
        if stage != "fit":
            return
        self._coordinator = Coordinator.of(trainer)
        if self._comes_late:
            other_callbacks.remove(trainer, self)  # Its successor is about to be made.
        else:
            other_callbacks.place(trainer, self)
            if self._searches_in(trainer):
                on_demand("tuning.auto").prepare(trainer)

    def _searches_in(self, trainer: Trainer) -> bool:
        wanted = any(spec.rule.auto_peak for _, spec in specs_in(trainer))
        return wanted and self._coordinator.choice.source != "rehearsal"

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._coordinator = Coordinator.of(trainer)
        self._coordinator.bind(self)
        if self._searches_in(trainer) or self._coordinator.choice.source == "search":
            on_demand("tuning.auto").join_the_fit(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._coordinator = Coordinator.of(trainer)
        self._coordinator.start(self)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._coordinator.fit) is not None:
            fit.before_epoch()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._coordinator.fit is None:  # It was added during the fit.
            self._coordinator = Coordinator.of(trainer)
        self._coordinator.current_fit(self).before_batch(batch)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._coordinator.fit) is not None and fit.rules[0].claim.callback is self:
            fit.after_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if (fit := self._coordinator.fit) is not None and fit.rules[0].claim.callback is self:
            fit.before_update(optimizer)
        elif fit is not None:
            fit.undo_other_writes()

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if (fit := self._coordinator.fit) is not None:
            fit.after_batch()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._coordinator.fit) is not None:
            fit.schedule_free.eval()

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._coordinator.fit) is not None:
            fit.tracker.validation_end()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._coordinator.fit) is not None:
            fit.after_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._coordinator.finish()
        self._tell_the_originals(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._coordinator.close()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Closes a fit that ended before training began."""
        self._coordinator.close()

    # Marked as inherited, or Lightning would refuse two rules with one key before we can name their group.
    @functools.wraps(Callback.state_dict)
    def state_dict(self) -> dict[str, Any]:
        return self._coordinator.state_of(self)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a saved state, to be continued when training starts."""
        self._coordinator.load_state(self.state_key, state_dict)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._coordinator.complete_checkpoint(trainer, self, checkpoint, self._comes_late)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._coordinator.load_checkpoint(checkpoint, for_training=trainer.state.fn == "fit")


def on_demand(name: str) -> Any:
    """Import a part that builds on this layer, or that most runs do not need."""
    return importlib.import_module(f"lightning_lr.{name}")


class FromFlags(ScheduleCallback):
    """The rule that the flags ask for. It has its own class, or a rule from `configure_callbacks` would replace it."""

    def __init__(self, **given: Any) -> None:
        given.setdefault("replace_scheduler", "schedule" in given)
        super().__init__(**given)
        self._spec = replace(self._spec, origin="flags")
