"""`Cast`: the model and the callbacks that rehearsals copy, and which of their hooks a copy runs."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_lr.trainer.adapters import other_callbacks, ranks
from lightning_lr.trainer.adapters.patch import Patch, silence
from lightning_lr.trainer.options import RuleOptions, specs_in
from lightning_lr.trainer.rehearsal import callback_choice, data_state, model_copy, stand_ins, tensor_copy
from lightning_lr.trainer.rehearsal.original import Original

_AT_THE_END = ("on_train_end", "on_fit_end", "teardown", "on_exception")  # These may save the final weights.
_ALREADY_RUN = ("prepare_data", "setup", "configure_model")  # By the fit that is running.


class Cast:
    """Makes the copies for each rehearsal. Within a fit, they leave out the hooks that the fit has been through."""

    def __init__(self, trainer: Trainer, model: LightningModule) -> None:
        self._trainer = trainer
        self._model = model
        self._is_within_fit = trainer.state.status == "running"
        from_module = [callback for callback, spec in specs_in(trainer) if spec.origin in ("mixin", "helper")]
        self._callbacks = [each for each in other_callbacks.callbacks_of(trainer) if each not in from_module]
        self._shown_to_change: list[Callback] = []
        self._of_the_module: list[Callback] = []
        is_overridden = stand_ins.package_of(trainer).utilities.model_helpers.is_overridden
        self._doubts_fit_start = self._is_within_fit and is_overridden("on_fit_start", model)
        self._silenced = [*_AT_THE_END, *(_ALREADY_RUN if self._is_within_fit else ())]
        changing = list(filter(callback_choice.changes_training, self._callbacks))
        self.data = [*model_copy.data_in(model, changing), *data_state.named_by_loader_hooks(model)]

    @property
    def all_callbacks(self) -> list[Callback]:
        """Those of the Trainer, and those that the module has been seen to add."""
        return [*other_callbacks.callbacks_of(self._trainer), *self._of_the_module]

    def changes_training(self, callback: Callback) -> bool:
        return callback_choice.changes_training(callback) or any(each is callback for each in self._shown_to_change)

    def left_out_in_doubt(self) -> list[Callback]:
        in_doubt = filter(callback_choice.is_in_doubt, self._callbacks)
        return [each for each in in_doubt if not self.changes_training(each)]

    def set_aside(self) -> Callable[[list[Callback]], None]:
        """Make later copies from the present state, since the real run is about to begin.

        Returns:
            A function that lets some more of the real callbacks take part.
        """
        kept = [each for each in self._callbacks if self.changes_training(each) or callback_choice.is_in_doubt(each)]
        self._model, self._callbacks = model_copy.of_model(self._model, kept, self._data_with(kept))
        twins = dict(zip(map(id, kept), self._callbacks, strict=True))
        return lambda callbacks: self._shown_to_change.extend(twins[id(each)] for each in callbacks)

    def _data_with(self, callbacks: list[Callback]) -> list[Any]:
        self.data += model_copy.data_in([each for each in callbacks if callback_choice.is_in_doubt(each)])
        return self.data

    def copy(self, takes_part: Callable[[Callback], bool]) -> tuple[Any, list[Callback]]:
        model, callbacks = model_copy.of_model(self._model, list(filter(takes_part, self._callbacks)), self.data)
        silence(model, *self._silenced)
        self._choose_own_callbacks(model, takes_part)
        for callback in callbacks:
            if isinstance(callback, RuleOptions) and callback._spec.origin == "companion":  # Here it comes in time.
                callback._spec = dataclasses.replace(callback._spec, origin="callback")
            _leave_out_hooks(callback, ("setup", "on_fit_start") if self._is_within_fit else ())
        if self._is_within_fit:
            _let_hooks_be_registered_again(model)
        if self._doubts_fit_start:
            self._doubts_fit_start = False
            self._try_fit_start(model)
        return model, callbacks

    def _choose_own_callbacks(self, model: Any, takes_part: Callable[[Callback], bool]) -> None:
        hook = model.configure_callbacks

        def configure_callbacks() -> list[Callback]:
            returned = hook()
            if self._is_within_fit:  # The Trainer has them already.
                return []
            own = list(returned) if isinstance(returned, Sequence) else [returned] * (returned is not None)
            self._of_the_module = [each for each in own if not takes_part(each)]
            chosen = list(filter(takes_part, own))
            for callback in chosen:
                _leave_out_hooks(callback, ())
            return chosen

        Patch(model, configure_callbacks=configure_callbacks)

    def _try_fit_start(self, model: Any) -> None:
        """Find out if the module's `on_fit_start` can be repeated. If it cannot, later copies go without it.

        The running fit has called it. A second call gives a trial its own folders and optimizers, but it may also
        scale the weights or add a hook again.
        """
        hook = model.on_fit_start

        def on_fit_start() -> None:
            before = Original(model)
            is_repeatable = False
            with contextlib.suppress(Exception):  # It worked the first time, so only the repeat is at fault.
                hook()
                is_repeatable = not before.has_changed()
            if ranks.sums(self._trainer, [not is_repeatable])[0]:
                self._silenced.append("on_fit_start")

        Patch(model, on_fit_start=on_fit_start)


def _leave_out_hooks(callback: Callback, already_run: tuple[str, ...]) -> None:
    if not isinstance(callback, RuleOptions):
        silence(callback, *_AT_THE_END, *already_run)


def _let_hooks_be_registered_again(model: Any) -> None:
    """Keep `configure_optimizers`, which the real fit has called too, from doubling the gradient hooks."""
    hook = model.configure_optimizers

    def configure_optimizers() -> Any:
        try:
            with tensor_copy.without_doubled_hooks(model):
                return hook()
        except Exception as error:
            raise ValueError(
                f"Each trial calls configure_optimizers again, on a copy of the model, and that raised {error!r}. Let "
                "it use nothing up, or give the peak as a number."
            ) from error

    Patch(model, configure_optimizers=configure_optimizers)
