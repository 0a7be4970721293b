"""Squeezes the epochs of a whole run into a trial, so that what happens at an epoch comes at the same share of it."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.adapters.patch import Patch

_EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")


class SqueezedEpochs:
    """Ends each epoch early, and lets the next go on in the data. `epoch_at` gives the epoch of a trial's step."""

    def __init__(self, trainer: Trainer, epoch_at: Callable[[int], int]) -> None:
        self._trainer = trainer
        self._epoch_at = epoch_at
        self._step = 0
        self._batches_read = 0  # Since the loader began.
        self._longest = 0  # The most batches that an epoch has had.
        self._cut_short: Any = None  # The fetcher of the last epoch, if that was ended early.
        self._train_epoch = trainer.fit_loop.advance
        self._begin_reading = trainer.fit_loop.epoch_loop.on_run_start
        Patch(trainer.fit_loop, advance=self._advance)
        Patch(trainer.fit_loop.epoch_loop, on_run_start=self._on_run_start)
        parts: list[Any] = [trainer.lightning_module, *other_callbacks.callbacks_of(trainer)]
        self._has_hooks = any(_has_an_epoch_hook(each) for each in parts if not is_a(each, Checkpoint))
        for part in parts:
            Patch(part, on_train_epoch_end=_forgiving(part.on_train_epoch_end))

    def after_batch(self, step: int) -> None:
        """Count a batch, after which the trial has made so many steps."""
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        is_new_step = step > self._step
        self._step = step
        self._batches_read += 1
        self._longest = max(self._longest, internals.batches_in_epoch(self._trainer))
        if progress.is_last_batch:
            self._cut_short = None
        elif is_new_step and self._epoch_at(step) > self._trainer.current_epoch:
            progress.is_last_batch = True
            self._cut_short = internals.training_fetcher(self._trainer)

    def _advance(self) -> None:
        """Train an epoch, unless no step falls into it. Its hooks run all the same."""
        empty = self._epoch_at(self._step) - self._trainer.current_epoch
        if empty <= 0:
            self._train_epoch()
        elif not self._has_hooks:
            internals.skip_epochs(self._trainer, empty - 1)

    def _on_run_start(self, fetcher: Any) -> None:
        has_enough_left = self._trainer.num_training_batches - self._batches_read >= self._longest
        if self._cut_short is not fetcher or not has_enough_left:
            self._batches_read = 0
            self._begin_reading(fetcher)
        self._cut_short = None


def _has_an_epoch_hook(part: Any) -> bool:
    hooks = [getattr(part, name) for name in _EPOCH_HOOKS]
    return any(not getattr(hook, "__qualname__", "").startswith(("Callback.", "ModelHooks.")) for hook in hooks)


def _forgiving(hook: Callable[..., None]) -> Callable[..., None]:
    def on_train_epoch_end(*args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(Exception):  # It may count on a whole epoch, or on a validation before it.
            hook(*args, **kwargs)

    return on_train_epoch_end
