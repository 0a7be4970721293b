"""Runs kept batches again, with the present weights or saved ones, and leaves no trace of it."""

import contextlib
import math
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.trainer import trials
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.adapters.patch import Patch, silence
from lightning_lr.trainer.adapters.ranks import Meeting
from lightning_lr.trainer.recovery import health
from lightning_lr.trainer.recovery.batches import KeptBatch
from lightning_lr.trainer.state.attributes import Attributes
from lightning_lr.trainer.state.optimizers import OptimizerExtras
from lightning_lr.trainer.state.parts import GlobalStep, Gradients, Moment, Part
from lightning_lr.trainer.state.random_state import RandomState
from lightning_lr.trainer.state.training_state import SavedState
from lightning_lr.trainer.state.weights import for_a_replay


class CannotReplay(Exception):
    """Says why a batch cannot be run again."""


class Result(NamedTuple):
    """What a batch gave on this rank."""

    loss: float | None
    gradient_norm: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.gradient_norm) and math.isfinite(self.loss or 0)


class Replay:
    """Runs `training_step` and the backward pass without an update. All ranks must use it alike.

    Creating it copies the present state, so it is made only when something has gone wrong. `weights` are the parts
    that hold the model's tensors. The gradients of the `worthless` parameters need not be kept.
    """

    def __init__(self, trainer: Trainer, meeting: Meeting, *weights: Part, worthless: Iterable[Tensor] = ()) -> None:
        model = trainer.lightning_module
        if is_param_in_hook_signature(model.training_step, "dataloader_iter", explicit=True):
            raise CannotReplay("training_step reads its batches from dataloader_iter")
        self._trainer = trainer
        self._meeting = meeting
        self._weights = weights[0]
        self._gradients = Gradients(model, trainer.optimizers, worthless)
        self._step = GlobalStep(trainer)
        self._random_state = RandomState(trainer.strategy.root_device)
        schedulers = [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
        attributes = Attributes.of_model(model, schedulers, [each.param_groups for each in trainer.optimizers])
        extras = OptimizerExtras(trainer)
        with self._together("the present state could not be copied"):
            self.present = Moment(attributes, *weights, extras, self._gradients, self._step, self._random_state)
        if ranks.sums(trainer, [len(self.present.saved(attributes).iterators)])[0]:
            raise CannotReplay("the module holds an iterator, whose position could not be put back")
        self._norms: list[float] = []

    @contextlib.contextmanager
    def _together(self, what_failed: str) -> Iterator[None]:
        """Raise `CannotReplay` on all ranks if the block fails on any."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = f"{what_failed}: {error!r}"
            traceback.clear_frames(error.__traceback__)  # They hold the activations, and memory may have run out.
        if (failure := self._meeting.first_failure(failure)) is not None:
            raise CannotReplay(failure)

    def losses(self, batches: Sequence[KeptBatch], saved: SavedState | None = None) -> list[float]:
        """Return each batch's mean loss over the ranks. It is infinite if a loss or a gradient was not finite."""
        with self.weights(saved):
            results = [self.run(batch) for batch in batches]
        own = [(each.loss or 0.0) if each.is_finite else math.inf for each in results]
        return [total / self._trainer.world_size for total in ranks.sums(self._trainer, own)]

    @contextlib.contextmanager
    def weights(self, saved: SavedState | None = None) -> Iterator[None]:
        """Prepare for `run`, with saved weights or the present ones, and put everything back afterwards."""
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.present)
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            if hasattr(torch.compiler, "set_stance"):  # Compiled code would ignore hooks, or be compiled again.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(trials.marked(trainer))
            stack.enter_context(Patch(trainer, should_stop=trainer.should_stop))
            stack.enter_context(silence(trainer.lightning_module, "log"))
            stack.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            stack.enter_context(internals.without_gradient_sync(trainer))
            if saved is not None:
                with self._together("a snapshot could not be loaded"):
                    self._weights.restore(for_a_replay(saved["modules"], self.present.saved(self._weights)))
            stack.enter_context(torch.enable_grad())
            yield

    def run(self, batch: KeptBatch, loss_scale: float = 1.0) -> Result:
        """Run one batch, at its own step and from its own random state."""
        trainer = self._trainer
        model = self._trainer.lightning_module
        self._gradients.drop()
        self._step.restore(batch.step)
        self._random_state.restore(batch.random_state)
        index = [batch.index] if is_param_in_hook_signature(model.training_step, "batch_idx", min_args=2) else []
        self._norms = []
        measuring = Patch(
            trainer.precision_plugin,
            pre_backward=lambda loss, module: loss * loss_scale,
            post_backward=lambda loss, module: loss.detach(),
            optimizer_step=self._measure_instead_of_a_step,
        )
        with measuring, self._together("training_step failed when it was called again"):
            loss = health.loss_in(trainer.strategy.training_step(batch.fresh_data(), *index))
            if model.automatic_optimization and loss is not None:
                self._backward(loss)
            result = Result(None if loss is None else loss.item(), math.hypot(*self._norms) / loss_scale)
        return result

    def _backward(self, loss: Tensor) -> None:
        self._trainer.strategy.backward(loss, self._trainer.optimizers[0])
        self._norms.append(health.norm(health.gradients_of(*self._trainer.optimizers)))

    def _measure_instead_of_a_step(self, optimizer: Optimizer, closure: Callable[[], Any], **_: Any) -> Any:
        result = closure()
        self._norms.append(health.norm(health.gradients_of(optimizer)))
        return result
