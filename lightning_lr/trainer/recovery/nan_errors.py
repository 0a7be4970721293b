"""Turns an error that NaN has caused in `training_step` into a bad step. Any other error goes through."""

import functools
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lr.optim import snapshot
from lightning_lr.optim.tensors import tensors_in
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.recovery.health import WatchedWeights, any_bad

_FROM_BAD_NUMBERS = (ValueError, RuntimeError, AssertionError, ArithmeticError)


class _NoGradient(RuntimeError):
    """Holds what `training_step` has returned."""


class NanErrors:
    """Lets such a step give a loss of NaN, so that all ranks see a bad gradient. `on_error` is told of it."""

    def __init__(self, trainer: Trainer, weights: WatchedWeights, on_error: Callable[[str], None]) -> None:
        self._trainer = trainer
        self._weights = weights
        self._on_error = on_error
        self._meeting = ranks.Meeting(trainer) if trainer.world_size > 1 else None
        self._errors = Counter[int]()
        self._sound_batch: Any = None
        self._usual_calls: int | None = None  # The collective calls of the last `training_step` that worked.
        module = trainer.lightning_module
        self._own = module.training_step

        @functools.wraps(self._own)
        def training_step(*args: Any, **kwargs: Any) -> Any:
            return self._run(*args, **kwargs)

        # Lightning looks through one wrapper for the signature.
        training_step.__wrapped__ = getattr(self._own, "__wrapped__", self._own)
        self.patch = Patch(module, training_step=training_step)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        before = self._collective_calls()
        try:
            outputs = self._own(*args, **kwargs)
            self._check_that_it_has_a_gradient(outputs)
        except Exception as error:
            if not self._comes_from_nan(error, args[:1]) or not self._all_can_go_on(before):
                if isinstance(error, _NoGradient):
                    return error.args[0]
                raise
            what = "gave no gradient" if isinstance(error, _NoGradient) else f"raised {type(error).__name__}"
            self._on_error(f"training_step {what} on values that were not finite")
            return self._loss_of_nan()
        self._sound_batch = args[:1]
        self._usual_calls = self._calls_since(before)
        return outputs

    def _check_that_it_has_a_gradient(self, outputs: Any) -> None:
        """Fail here, and not in the backward pass, if a guard has put a plain number in place of the loss."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        is_needed = torch.is_grad_enabled() and self._trainer.lightning_module.automatic_optimization
        if is_needed and isinstance(loss, Tensor) and not loss.requires_grad:
            raise _NoGradient(outputs)

    def _collective_calls(self) -> int | None:
        return None if self._meeting is None else internals.count_of_collective_calls()

    def _calls_since(self, before: int | None) -> int | None:
        now = self._collective_calls()
        return None if now is None or before is None else now - before

    def _comes_from_nan(self, error: Exception, batch: Any) -> bool:
        may_be_numeric = isinstance(error, _FROM_BAD_NUMBERS) or type(error) is Exception
        if not may_be_numeric or isinstance(error, torch.cuda.OutOfMemoryError | NotImplementedError):
            return False
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        held = [each for frame in frames for each in tensors_in(list(frame.f_locals.values()), 3)]
        try:
            is_bad_batch = any_bad(tensors_in(batch)) and not any_bad(tensors_in(self._sound_batch))
            activations = [each for each in held if each.grad_fn is not None]
            return is_bad_batch or any_bad(activations) or not self._weights.are_finite(on_all_ranks=False)
        except RuntimeError:  # The device has failed.
            return False

    def _all_can_go_on(self, calls_before: int | None) -> bool:
        """Say whether no other rank waits for this one in a collective call that the error has cut off."""
        trainer = self._trainer
        if snapshot.is_sharded(trainer.lightning_module):
            return False
        if self._meeting is None:
            return True
        has_missed_none = self._usual_calls is not None and self._calls_since(calls_before) == self._usual_calls
        if has_missed_none and trainer.lightning_module.automatic_optimization:
            return True
        batches = internals.batches_processed(trainer)
        self._errors[batches] += 1  # A replay may meet it again.
        return self._meeting.all_come(f"error/{batches}/{self._errors[batches]}")

    def _loss_of_nan(self) -> Tensor | None:
        module = self._trainer.lightning_module
        if not module.automatic_optimization:
            return None
        trained = [each for each in module.parameters() if each.requires_grad and not torch.nn.parameter.is_lazy(each)]
        return torch.stack([each.sum().real.float() for each in trained]).sum() * torch.nan
