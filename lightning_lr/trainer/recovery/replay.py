"""Runs kept batches again, with the present weights or saved ones, and leaves no trace of it."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.recovery import health
from lightning_lr.trainer.recovery.batches import KeptBatch
from lightning_lr.trainer.state import random_state, training_state, trials
from lightning_lr.trainer.state.attributes import Attributes
from lightning_lr.trainer.state.training_state import SavedState, TrainingState
from lightning_lr.trainer.state.trials import overridden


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

    Creating it copies the present state, so it is made only when something has gone wrong.
    """

    def __init__(self, trainer: Trainer, state: TrainingState) -> None:
        model = trainer.lightning_module
        if is_param_in_hook_signature(model.training_step, "dataloader_iter", explicit=True):
            raise CannotReplay("training_step reads its batches from dataloader_iter")
        self._trainer, self._training_state, self._step = trainer, state, trainer.global_step
        self._present = training_state.model_only(state.take())
        schedulers = [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
        self._attributes = Attributes(model, schedulers, [each.param_groups for each in trainer.optimizers])
        if ranks.sums(trainer, [len(self._attributes.iterators)])[0]:
            raise CannotReplay("the module holds an iterator, whose position could not be put back")
        self._random_state = random_state.take(trainer.strategy.root_device)
        parameters = [*model.parameters(), *parameters_of(*trainer.optimizers)]
        self._gradients = [(each, each.requires_grad, each.grad) for each in parameters]
        self._norms: list[float] = []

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
            stack.callback(self.put_back)
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            if hasattr(torch.compiler, "set_stance"):  # Compiled code would ignore hooks, or be compiled again.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(trials.marked(trainer))
            stack.enter_context(overridden(trainer, should_stop=trainer.should_stop))
            stack.enter_context(overridden(trainer.lightning_module, log=lambda *args, **kwargs: None))
            stack.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            if saved is not None:
                self._training_state.restore(training_state.with_weights_of(saved, self._present))
            stack.enter_context(torch.enable_grad())
            yield

    def put_back(self) -> None:
        self._attributes.restore()
        self._training_state.restore(self._present)
        for parameter, requires_grad, gradient in self._gradients:
            parameter.requires_grad, parameter.grad = requires_grad, gradient
        internals.set_global_step(self._trainer, self._step)
        random_state.restore(self._random_state, self._trainer.strategy.root_device)

    def run(self, batch: KeptBatch, loss_scale: float = 1.0) -> Result:
        """Run one batch, at its own step and from its own random state."""
        trainer, model = self._trainer, self._trainer.lightning_module
        for parameter, _, _ in self._gradients:
            parameter.grad = None
        internals.set_global_step(trainer, batch.step)
        random_state.restore(batch.random_state, trainer.strategy.root_device)
        index = [batch.index] * is_param_in_hook_signature(model.training_step, "batch_idx", min_args=2)
        self._norms = []
        with overridden(
            trainer.precision_plugin,
            pre_backward=lambda loss, module: loss * loss_scale,
            post_backward=lambda loss, module: loss.detach(),
            optimizer_step=self._measure_instead_of_a_step,
        ):
            try:
                loss = health.loss_in(trainer.strategy.training_step(batch.fresh_data(), *index))
                if model.automatic_optimization and loss is not None:
                    self._backward(loss)
            except Exception as error:
                raise CannotReplay(f"training_step raised {error!r} when it was called again") from error
        return Result(None if loss is None else loss.item(), math.hypot(*self._norms) / loss_scale)

    def _backward(self, loss: Tensor) -> None:
        self._trainer.strategy.backward(loss, self._trainer.optimizers[0])
        self._norms.append(health.norm(health.gradients_of(*self._trainer.optimizers)))

    def _measure_instead_of_a_step(self, optimizer: Optimizer, closure: Callable[[], Any], **_: Any) -> Any:
        result = closure()
        self._norms.append(health.norm(health.gradients_of(optimizer)))
        return result
