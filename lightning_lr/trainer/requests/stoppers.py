"""Watches the checks of `EarlyStopping`: a warmup uses up no patience, and a cooldown may come before the stop."""

import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping

from lightning_lr.trainer.adapters import other_callbacks, ranks
from lightning_lr.trainer.adapters.patch import Patch

_CHECKING = ("on_validation_epoch_end", "on_validation_end", "on_train_batch_end", "on_train_epoch_end")


class Stoppers:
    """Wraps the hooks, so that it works however a subclass checks. `cool_instead` says whether the run goes on."""

    def __init__(self, trainer: Trainer, is_warming_up: Callable[[], bool], cool_instead: Callable[[], bool]) -> None:
        self._trainer = trainer
        self._is_warming_up = is_warming_up
        self._cool_instead = cool_instead
        self._patches: list[Patch] = []

    def attach(self) -> None:
        for stopper in other_callbacks.find_all(self._trainer, EarlyStopping):
            hooks = {name: getattr(stopper, name) for name in _CHECKING}
            own = {name: each for name, each in hooks.items() if not each.__qualname__.startswith("Callback.")}
            wrapped = {name: functools.partial(self._check, stopper, each) for name, each in own.items()}
            self._patches.append(Patch(stopper, **wrapped))

    def detach(self) -> None:
        while self._patches:
            self._patches.pop().undo()

    def _check(self, stopper: EarlyStopping, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        was_stopping = trainer.should_stop
        is_excused = self._is_warming_up()
        if is_excused:
            stopper.wait_count = min(stopper.patience - 2, 0)
        waited = stopper.wait_count
        hook(*args, **kwargs)
        if is_excused:
            stopper.wait_count = 0
        elif trainer.should_stop and not was_stopping:  # The ranks have agreed on that, but not on the cause.
            is_out_of_patience = waited < stopper.wait_count >= stopper.patience
            has_counted = stopper.wait_count > waited or _has_just_improved(trainer, stopper)
            out_of_patience, other_causes = ranks.sums(trainer, [is_out_of_patience, not has_counted])
            if out_of_patience and not other_causes and self._cool_instead():
                trainer.should_stop = False


def _has_just_improved(trainer: Trainer, stopper: EarlyStopping) -> bool:
    reading = trainer.callback_metrics.get(stopper.monitor)
    return reading is not None and stopper.wait_count == 0 and float(reading) == float(stopper.best_score)
