"""`ScheduleCallback`: Lightning's hooks, passed on to the `Fit` of the moment."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_lr.compat.base import DropIn
from lightning_lr.compat.paddle import LearningRateDecay
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.history import Event
from lightning_lr.control.plateau import Plateau
from lightning_lr.control.state import State
from lightning_lr.optim.binding import GroupSelection
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.lengths import Length
from lightning_lr.trainer import internals, late_groups, neighbours, saved
from lightning_lr.trainer.fit import Fit
from lightning_lr.trainer.recovery import recover_readings
from lightning_lr.trainer.rule import Rule, translated

if TYPE_CHECKING:

    class _StandaloneCallback: ...

else:  # Lightning installs itself under two names, and each checks for its own Callback.
    from pytorch_lightning import Callback as _StandaloneCallback

_UNUSED_STEP_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward")

# The states that each Trainer's last fit ended with. A second fit continues them, even with new callbacks.
_LAST_FIT: weakref.WeakKeyDictionary[Trainer, dict[str, Any]] = weakref.WeakKeyDictionary()


class ScheduleCallback(Callback, _StandaloneCallback):
    """Sets one hyperparameter, by default the rate, for every update of a run.

    Args:
        schedule: The curve, or a function that builds a drop-in scheduler from an optimizer.
        plateau: Cuts the value when a metric stops improving.
        cooldown: Ends the run with a fall from the value in use.
        interval: "step", or "epoch" to hold the value through each epoch. Unset, it is "step" unless a
            drop-in class decides it.
        optimizer: The index of the optimizer to schedule. By default all.
        groups: The parameter groups to schedule, by name or index. By default all.
        hyperparameter: Any numeric key of a group, such as "weight_decay", "momentum" or "betas.1".
        new_group_warmup: The warmup of a group that is added during the run.
        total_steps: The run's length, in place of the one found from the Trainer.
        on_change: On resuming under another plan: "follow" the new one, "smooth" the way to it, or "keep"
            the saved one.
        log: Whether the value goes to the loggers, the progress bar and callback_metrics.
    """

    state_key = saved.KEY_PREFIX  # Not a property, because Lightning reads it for every hook of every step.

    def __init__(
        self,
        schedule: Schedule | LearningRateDecay | Callable[[Optimizer], DropIn] | None = None,
        *,
        plateau: Plateau | None = None,
        cooldown: Cooldown | None = None,
        interval: str | None = None,
        optimizer: int | None = None,
        groups: GroupSelection = None,
        hyperparameter: str = "lr",
        new_group_warmup: Length = 0,
        total_steps: int | float | None = None,
        on_change: str = "follow",
        log: bool = True,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        self._configure(options | {"schedule": translated(schedule)})
        self._made_by: str | None = None  # "mixin" or "helper", where the module made it.
        self._dormant = False  # Its options went to another rule: see `FromFlags`.
        self._given_optimizer: Optimizer | None = None
        self._stage: str | None = None
        for hook in _UNUSED_STEP_HOOKS:  # Lightning skips a hook that is not callable, and its profiling with it.
            if getattr(type(self), hook) is getattr(Callback, hook):
                setattr(self, hook, None)
        self._reset()

    def _configure(self, options: dict[str, Any]) -> None:
        self._options, self._rule = options, Rule.of(options)
        self.state_key = _state_key(self._rule, self._rule.optimizer)

    def _reset(self) -> None:
        self._fit: Fit | None = None
        self._states: dict[str, Any] = {}  # Saved states, one of which may be this rule's.
        self._load_hooks: list[RemovableHandle] = []
        self._reloaded = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy is the rule alone, without the Trainer that it last ran in."""
        bare = object.__new__(ScheduleCallback)
        bare._reset()
        return vars(self) | vars(bare)

    @property
    def events(self) -> list[Event]:
        """Plain records of what moved the value, each with its `kind`, `step` and `epoch`."""
        if self._fit is not None and self._fit.started:
            return copy.deepcopy(self._fit.controller.state.history.events)
        loaded = self._states.get(self.state_key)
        return saved.read(loaded)[0].history.events if loaded else []

    def start_cooldown(self) -> None:
        """Start the cooldown at the next step. Called on some ranks only, it starts within ten batches."""
        if self._rule.cooldown is None or self._rule.cooldown.when != "request":
            raise ValueError('start_cooldown() needs a cooldown to start: pass cooldown=Cooldown(..., when="request").')
        if self._fit is None or not self._fit.running:
            raise ValueError('start_cooldown() works during training. To start from a checkpoint, use when="resume".')
        self._fit.loop.cooldown_requested = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stage = stage
        if stage != "fit":
            return
        self._reset()
        self._states = dict(_LAST_FIT.get(trainer, {}))
        if self._made_by == "helper":
            neighbours.remove(trainer, self)  # `configure_optimizers` is about to make its successor.
        else:
            neighbours.place(trainer, self)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit, optimizer = None, self._rule.optimizer
        if self._given_optimizer is not None:
            optimizer = neighbours.index_of(trainer, self._given_optimizer)
            if optimizer is None:
                self._retire(trainer)
                return
            self.state_key = _state_key(self._rule, optimizer if len(trainer.optimizers) > 1 else None)
        if not self._dormant:
            self._fit = Fit(trainer, self._rule, optimizer, functools.partial(_fits, trainer))
            if own := self._own_state(self._fit):
                self._load_hooks = late_groups.add_back_on_load(trainer, own[1].late_groups)

    def _retire(self, trainer: Trainer) -> None:
        neighbours.remove(trainer, self)
        if not any(callback._made_by == "helper" for callback in schedule_callbacks(trainer)):
            raise ValueError("The optimizer given to with_schedule is not the Trainer's: return what it returns.")

    def _own_state(self, fit: Fit) -> tuple[State, saved.LoopState] | None:
        places = {slot.place for slot in fit.binding.slots}
        return saved.choose(self._states, self.state_key, self._rule.hyperparameter, places)

    def _state_to_continue(self, fit: Fit) -> tuple[State, saved.LoopState] | None:
        own = self._own_state(fit)
        if own is not None and own[0].step > 0 and fit.trainer.global_step == 0:
            fit.warn(f"The saved schedule is at step {own[0].step:.0f}, but the Trainer is at 0: it starts afresh.")
            return None
        return own

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is None:
            return
        for hook in self._load_hooks:
            hook.remove()
        self._fit.start(self._state_to_continue(self._fit))
        if all(fit.started for fit in _fits(trainer)):
            recover_readings(trainer, _fits(trainer))
            internals.count_saved_batch(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        fit = self._fit
        if fit is None or self._reloaded or fit.strategy.optimizers != fit.binding.optimizers:
            fit = self._start_over(trainer)
        if fit is not None:
            fit.before_batch()

    def _start_over(self, trainer: Trainer) -> Fit | None:
        """A finder has run within the fit, or the optimizers were replaced: continue as from a checkpoint."""
        if self._dormant:
            return None
        if self._fit is not None and self._reloaded:
            self._fit.take_found_peaks()
        self._release(trainer)
        self._states, self._reloaded = dict(_LAST_FIT.get(trainer, {})), False
        self.on_fit_start(trainer, trainer.lightning_module)
        self.on_train_start(trainer, trainer.lightning_module)
        return self._fit

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._fit is not None:
            self._fit.before_update()

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._fit is not None:
            self._fit.after_batch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and self._fit.running:
            self._fit.after_validation()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.settle()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.after_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.finish()
        self._release(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release(trainer)

    def _release(self, trainer: Trainer) -> None:
        if self._fit is not None and self._fit.running:
            _LAST_FIT.setdefault(trainer, {})[self.state_key] = self._fit.stop()

    # Marked as inherited, or Lightning would refuse two rules with one key before we can name their group.
    @functools.wraps(Callback.state_dict)
    def state_dict(self) -> dict[str, Any]:
        if self._fit is not None and self._fit.started:
            return self._fit.state_dict()
        return {} if self._dormant else self._states.get(self.state_key, {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._stage in (None, "fit"):  # Testing a checkpoint does not need its schedule to be readable.
            saved.read(state_dict)
        if self._fit is None or not self._fit.started:
            self._states = {self.state_key: state_dict}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._made_by == "helper" and self.state_key in checkpoint["callbacks"]:
            checkpoint.setdefault(saved.HELPER_KEY, {})[self.state_key] = checkpoint["callbacks"].pop(self.state_key)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._reloaded = self._fit is not None and self._fit.running
        self._states = saved.states_in(checkpoint)

    def _continue_from(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """For a callback that is added after the hooks which would have told it."""
        self._states = saved.states_in(checkpoint) if checkpoint else dict(_LAST_FIT.get(trainer, {}))


def schedule_callbacks(trainer: Trainer) -> list[ScheduleCallback]:
    return [callback for callback in neighbours.callbacks_of(trainer) if isinstance(callback, ScheduleCallback)]


def _fits(trainer: Trainer) -> list[Fit]:
    return [callback._fit for callback in schedule_callbacks(trainer) if callback._fit is not None]


def _state_key(rule: Rule, optimizer: int | None) -> str:
    """It names what the rule owns and not its plan, which may change between runs."""
    hyperparameter = None if rule.hyperparameter == "lr" else rule.hyperparameter
    owned = {"hyperparameter": hyperparameter, "optimizer": optimizer, "groups": rule.groups}
    named = {name: value for name, value in owned.items() if value is not None}
    return f"{saved.KEY_PREFIX}{named or ''}"
