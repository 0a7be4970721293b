"""`AutoLR`: looks at a fit, and adds the rule and the recovery that suit it."""

from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_lr.auto import choice, own_writers
from lightning_lr.auto.choice import Choice
from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.control.history import Event
from lightning_lr.optim import kinds
from lightning_lr.schedules import checks
from lightning_lr.schedules.value import PICKLED, shown
from lightning_lr.trainer.adapters import internals, other_callbacks, probe
from lightning_lr.trainer.binding import other_schedulers
from lightning_lr.trainer.binding.kept_schedulers import CannotFollow
from lightning_lr.trainer.callback import RuleChooser, ScheduleCallback, on_demand
from lightning_lr.trainer.copies import Copies
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.options import RuleSpec, specs_in
from lightning_lr.trainer.recovery import DivergenceRecovery
from lightning_lr.trainer.reporter import say, warn
from lightning_lr.trainer.trials import in_trial

if TYPE_CHECKING:
    from lightning_lr.report.peak_search import PeakSearch

CHECKPOINT_KEY = "lightning_lr_auto"


class AutoLR(Copies, RuleChooser):
    """Chooses a schedule that suits the fit, searches for its peak, and recovers from blow-ups.

    It prints the explicit callbacks that do the same. A part that cannot run in this fit is left out, with a line that
    says why. Beside a rule on the rate, it does nothing.

    Args:
        peak: "auto" or an `AutoPeak` to search for the peak, a number to set it, or None to keep the optimizer's.
        recovery: Whether to add `DivergenceRecovery()`.
        replace_scheduler: Drop the module's own scheduler. By default it stays, as the curve.

    Raises:
        ValueError: If an argument is not valid.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import AutoLR
        >>> from lightning_lr.demo import DemoModel
        >>> auto = AutoLR()
        >>> trainer = Trainer(max_epochs=1, callbacks=[auto], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(DemoModel(lr=1e-4, batches=320))  # doctest: +ELLIPSIS
        peak ...
        >>> auto.peak_search.peak > 1e-4
        True
    """

    state_key = "AutoLR"

    def __init__(
        self,
        peak: float | Literal["auto"] | AutoPeak | None = "auto",
        recovery: bool = True,
        replace_scheduler: bool = False,
    ) -> None:
        RuleSpec.of({"peak": peak})
        self.peak = peak
        self.recovery = checks.flag("recovery", recovery)
        self.replace_scheduler = checks.flag("replace_scheduler", replace_scheduler)
        self._choice: Choice | None = None
        self._rule: ScheduleCallback | None = None
        self._recovery: DivergenceRecovery | None = None

    def _arguments(self) -> dict[str, Any]:
        return {"peak": self.peak, "recovery": self.recovery, "replace_scheduler": self.replace_scheduler}

    def __repr__(self) -> str:
        return f"AutoLR({', '.join(f'{name}={shown(value)!r}' for name, value in self._arguments().items())})"

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments. A copy chooses anew."""
        inner = (*self._arguments(), "_choice", "_rule", "_recovery", *Copies.ATTRIBUTES)
        return other_callbacks.own_attributes(self, inner) | {PICKLED: self._arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        AutoLR.__init__(self, **vars(self).pop(PICKLED))

    @property
    def rule(self) -> ScheduleCallback | None:
        """The rule that it has added to its last fit, for `start_cooldown` and `set_scale`."""
        return self._rule

    @property
    def events(self) -> list[Event]:
        """Plain records of what moved the rate, as on a rule."""
        return self._outcome_of_a_copy.events if self._rule is None else self._rule.events

    @property
    def peak_search(self) -> "PeakSearch | None":
        """The result of the search, as on a rule. If a framework has trained with a copy, it is that copy's."""
        return self._outcome_of_a_copy.peak_search if self._rule is None else self._rule.peak_search

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Go first among the callbacks, and take away the rule that it added to an earlier fit."""
        if stage != "fit":
            return
        other_callbacks.put_first(trainer, self)
        if self._rule is not None:
            other_callbacks.remove(trainer, self._rule)
        self._rule = None
        self._choice = self._choice if trainer.global_step else None
        if self._wants_a_search(trainer) and _refusal(on_demand("tuning.support").check, trainer, "") is None:
            on_demand("tuning.auto").prepare(trainer)

    def _wants_a_search(self, trainer: Trainer) -> bool:
        is_auto = RuleSpec.of({"peak": self.peak}).rule.auto_peak is not None
        return is_auto and not self._stays_out(trainer) and Coordinator.of(trainer).choice.source != "rehearsal"

    def _stays_out(self, trainer: Trainer) -> bool:
        return any(spec.rule.sets_rate and spec.origin != "companion" for _, spec in specs_in(trainer))

    def _say_why_it_stays_out(self) -> None:
        say("AutoLR adds nothing, since this fit has a rule on the rate already.")

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Choose, and add the callbacks."""
        if self._stays_out(trainer) or any(spec.rule.sets_rate for _, spec in specs_in(trainer)):
            self._say_why_it_stays_out()
            return
        if (reason := _reason_to_add_nothing(trainer)) is not None:
            self._say_that_it_adds_nothing(trainer, reason)
            return
        probe.require("AutoLR", trainer)
        loaded = internals.loaded_checkpoint(trainer)
        saved = Choice(*loaded[CHECKPOINT_KEY]["choice"]) if CHECKPOINT_KEY in loaded else self._choice
        self._choice = choice.choose(trainer, saved, replace_scheduler=self.replace_scheduler)
        try:
            self._add_rule(trainer, self._choice)
        except CannotFollow as error:
            self._say_that_it_adds_nothing(trainer, f"{error.cause} To drop it, pass replace_scheduler=True.")
            return
        self._add_recovery(trainer, loaded)
        added = [repr(self._rule).replace("(schedule=", "("), *["DivergenceRecovery()"] * bool(self._recovery)]
        say(f"{self._choice.reason}, so AutoLR uses callbacks=[{', '.join(added)}]")
        if self._choice.kind == "known_length" and other_callbacks.max_time(trainer) is not None:
            say("The schedule spans the Trainer's steps or epochs. If max_time is the real end, set those to -1.")

    def _say_that_it_adds_nothing(self, trainer: Trainer, reason: str) -> None:
        if isinstance(self.peak, int | float):
            warn(trainer, f"AutoLR adds nothing, so peak={self.peak:g} has no effect. {reason}")
        else:
            say(f"AutoLR adds nothing. {reason}")

    def _add_rule(self, trainer: Trainer, chosen: Choice) -> None:
        peak = self.peak
        if self._wants_a_search(trainer):
            if reason := _refusal(on_demand("tuning.support").check, trainer, 'peak="auto"'):
                say(f"AutoLR makes no search in this fit. {reason}")
                peak = None
        replaces = chosen.kind != "own" and bool(trainer.lr_scheduler_configs)
        rule = ScheduleCallback(**chosen.options(), peak=peak, replace_scheduler=replaces)
        rule._may_go_without_a_search = True
        try:
            rule._join(trainer)
        except CannotFollow:
            other_callbacks.remove(trainer, rule)
            raise
        self._rule = rule

    def _add_recovery(self, trainer: Trainer, loaded: dict[str, Any]) -> None:
        present = other_callbacks.find(trainer, DivergenceRecovery)
        self._recovery = present if present is self._recovery else None  # It may have added that to an earlier fit.
        if not self.recovery or present is not None:
            return
        if reason := _refusal(DivergenceRecovery._check, trainer):
            say(f"AutoLR leaves recovery out. {reason}")
            return
        if in_trial(trainer):  # A trial skips bad batches by itself.
            return
        self._recovery = DivergenceRecovery()
        self._recovery.setup(trainer, trainer.lightning_module, "fit")
        self._recovery.on_load_checkpoint(trainer, trainer.lightning_module, loaded)
        self.on_load_checkpoint(trainer, trainer.lightning_module, loaded)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell_the_originals(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._tell_the_originals(trainer)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Save the choice. Recovery's state goes with it, or Lightning would miss that callback at a resume."""
        if self._rule is not None and self._choice is not None:
            recovery = checkpoint["callbacks"].pop(DivergenceRecovery.state_key, None) if self._recovery else None
            checkpoint["callbacks"][self.state_key] = {}  # So Lightning tells a user who resumes without it.
            checkpoint[CHECKPOINT_KEY] = {"choice": list(self._choice), "recovery": recovery}

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get(CHECKPOINT_KEY, {}).get("recovery")
        if state and self._recovery is not None and trainer.state.fn == "fit":
            self._recovery.load_state_dict(state)


def _reason_to_add_nothing(trainer: Trainer) -> str | None:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    if not groups or kinds.is_a_placeholder(groups, trainer.lightning_module):
        return "The Trainer has no optimizer that trains this module."
    if (writer := own_writers.find(trainer)) is not None:
        return f"{writer} sets the rate by hand. To let AutoLR set it, remove that code."
    return _refusal(other_schedulers.refuse_deepspeeds_own, trainer)


def _refusal(check: Any, *arguments: Any) -> str | None:
    try:
        check(*arguments)
    except ValueError as error:
        return str(error)
    return None
