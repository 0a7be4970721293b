"""`ScheduleCallback`: one rule's options. It forwards Lightning's hooks to the coordinator of the fit."""

import functools
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from typing_extensions import override

from lightning_lr.compat.paddle import LearningRateDecay
from lightning_lr.control.budget import Budget
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.history import Event
from lightning_lr.control.plateau import Plateau
from lightning_lr.optim.binding import GroupSelection
from lightning_lr.schedules import checks
from lightning_lr.schedules.base import Schedule
from lightning_lr.schedules.choices import Interval, OnChange
from lightning_lr.schedules.lengths import Length
from lightning_lr.trainer import checkpoint, other_callbacks
from lightning_lr.trainer.claims import Origin, Request
from lightning_lr.trainer.coordinator import Coordinator
from lightning_lr.trainer.rule import Rule, SchedulerFactory, given_options

if TYPE_CHECKING:

    class EitherCallback(Callback): ...

else:  # Lightning installs itself under two names, and each checks for its own Callback.

    class EitherCallback(*other_callbacks.under_both_names(Callback)): ...


class ScheduleCallback(EitherCallback):
    """Sets one hyperparameter, by default the rate, for every update of a run.

    Args:
        schedule: The curve, or a function that builds any scheduler from an optimizer.
        plateau: Cuts the value when a metric stops improving.
        cooldown: Ends the run with a fall from the value in use.
        interval: "step", or "epoch" to hold the value through each epoch. Unset, it is "step" unless the
            scheduler decides it.
        optimizer: The index of the optimizer to schedule. By default all.
        groups: The parameter groups to schedule, by name or index. By default all.
        hyperparameter: Any numeric key of a group, such as "weight_decay", "momentum" or "betas.1".
        new_group_warmup: The warmup of a group that is added during the run.
        total_steps: The run's length, in place of the one found from the Trainer.
        on_change: On resuming under another plan: "follow" the new one, "smooth" the way to it, "keep"
            the saved one, or "restart" the schedule over what is left of the run.
        log: Whether the value goes to the loggers, the progress bar and callback_metrics.
        peak: The peak of the highest group, in place of the optimizer's own. The others keep their ratio to it.
        replace_scheduler: Drop the scheduler that the module returns for the optimizer, instead of refusing it.
        budget: The run's length in samples, tokens or time, such as "10B tokens". It is the rule's clock.
        scale_file: A file, or a URL, whose one number sets the scale during the run.
    """

    state_key = checkpoint.KEY_PREFIX  # Not a property, because Lightning reads it for every hook of every step.

    def __init__(
        self,
        schedule: Schedule | LearningRateDecay | SchedulerFactory | None = None,
        *,
        plateau: Plateau | None = None,
        cooldown: Cooldown | None = None,
        interval: Interval | None = None,
        optimizer: int | None = None,
        groups: GroupSelection = None,
        hyperparameter: str = "lr",
        new_group_warmup: Length = 0,
        total_steps: int | float | None = None,
        on_change: OnChange = "follow",
        log: bool = True,
        peak: float | None = None,
        replace_scheduler: bool = False,
        budget: str | Budget | None = None,
        scale_file: str | os.PathLike[str] | None = None,
    ) -> None:
        options = given_options(
            schedule=schedule,
            plateau=plateau,
            cooldown=cooldown,
            interval=interval,
            optimizer=optimizer,
            groups=groups,
            hyperparameter=hyperparameter,
            new_group_warmup=new_group_warmup,
            total_steps=total_steps,
            on_change=on_change,
            log=log,
            peak=peak,
            replace_scheduler=replace_scheduler,
            budget=budget,
            scale_file=scale_file,
        )
        self._request = Request(Rule.of(options), options)
        self.state_key = self._rule.state_key(self._rule.optimizer)
        self._coordinator = Coordinator(None, {})
        # Lightning skips a hook that cannot be called. With one group, `make bench` misses its target otherwise.
        for hook in ("on_before_zero_grad", "on_before_backward", "on_after_backward"):
            if getattr(type(self), hook) is getattr(Callback, hook):
                setattr(self, hook, None)

    @property
    def _rule(self) -> Rule:
        return self._request.rule

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._request.options.items())
        return f"{type(self).__name__}({arguments})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy is the rule alone, without the Trainer that it last ran in."""
        return vars(self) | {"_coordinator": Coordinator(None, {})}

    @property
    def schedule(self) -> Schedule:
        """The curve. A drop-in class shows as the schedule that it stands for."""
        return self._rule.schedule

    @property
    def plateau(self) -> Plateau | None:
        """The plateau rule, if there is one."""
        return self._rule.plateau

    @property
    def cooldown(self) -> Cooldown | None:
        """The cooldown, if there is one."""
        return self._rule.cooldown

    @property
    def budget(self) -> Budget | None:
        """The budget, if one was given."""
        return self._rule.budget

    @property
    def events(self) -> list[Event]:
        """Plain records of what moved the value, each with its `kind`, `step` and `epoch`."""
        return self._coordinator.events_of(self)

    def start_cooldown(self) -> None:
        """Start the cooldown at the next step. Called on some ranks only, it starts within ten batches.

        Raises:
            ValueError: If there is no `Cooldown(when="request")`, or training is not under way.
        """
        claim, fit = self._coordinator.claim_of(self), self._coordinator.fit
        cooldown = self.cooldown if claim is None else claim.rule.cooldown
        if cooldown is None or cooldown.when != "request":
            raise ValueError('start_cooldown() needs a cooldown to start: pass cooldown=Cooldown(..., when="request").')
        if claim is None or fit is None:
            raise ValueError('start_cooldown() works during training. To start from a checkpoint, use when="resume".')
        if (trigger := fit.rule_of(self).trigger) is not None:
            trigger.request()

    def set_scale(self, factor: float, over: int = 0) -> None:
        """Multiply the curve by a factor from the next update on. It is a state: `set_scale(1)` undoes it.

        Called on some ranks only, it reaches all within twelve steps.

        Args:
            factor: Any positive number.
            over: The steps in which to get there, in a straight line.

        Raises:
            ValueError: If training is not under way, or an argument is not valid.
        """
        request = checks.number("factor", factor, above=0), checks.whole_number("over", over)
        fit = self._coordinator.fit
        if fit is None or self._coordinator.claim_of(self) is None:
            raise ValueError("set_scale() works during training, from on_train_start on. Before it, use peak=.")
        fit.rule_of(self).steering.request(request)

    def _install(self, trainer: Trainer, origin: Origin, optimizer: Optimizer | None = None) -> None:
        self._request = replace(self._request, origin=origin, optimizer=optimizer)
        other_callbacks.place(trainer, self)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Takes its place among the callbacks."""
        if stage != "fit":
            return
        self._coordinator = Coordinator.of(trainer)
        if self._request.origin == "helper":
            other_callbacks.remove(trainer, self)  # `configure_optimizers` is about to make its successor.
        else:
            other_callbacks.place(trainer, self)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._coordinator = Coordinator.of(trainer)
        self._coordinator.bind(self)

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
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if (fit := self._coordinator.fit) is not None:
            fit.before_update()

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if (fit := self._coordinator.fit) is not None:
            fit.after_batch()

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
        self._coordinator.complete_checkpoint(trainer, self, checkpoint, self._request.origin == "helper")

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._coordinator.load_checkpoint(checkpoint, for_training=trainer.state.fn == "fit")


class FromFlags(ScheduleCallback):
    """A class of its own, so that Lightning does not drop it when `configure_callbacks` returns a rule."""

    def __init__(self, **given: Any) -> None:
        given.setdefault("replace_scheduler", "schedule" in given)
        super().__init__(**given)
        self._request = replace(self._request, origin="flags")
