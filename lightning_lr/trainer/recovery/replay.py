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

from lightning_lr.optim import snapshot
from lightning_lr.optim.tensors import on_host
from lightning_lr.trainer import trials
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.adapters.patch import Patch, do_nothing, silence
from lightning_lr.trainer.adapters.ranks import Meeting
from lightning_lr.trainer.recovery import health
from lightning_lr.trainer.recovery.batches import KeptBatch
from lightning_lr.trainer.recovery.health import NonFiniteWatch
from lightning_lr.trainer.state.attributes import Attributes
from lightning_lr.trainer.state.optimizers import OptimizerExtras
from lightning_lr.trainer.state.parts import GlobalStep, Gradients, Moment, Part
from lightning_lr.trainer.state.random_state import RandomState
from lightning_lr.trainer.state.training_state import SavedState
from lightning_lr.trainer.state.weights import SavedWeights, for_a_replay, part_of_the_way, values_of

_ALONG_THE_WAY = (0.1, 0.3, 0.5, 0.7, 0.9)


class CannotReplay(Exception):
    """Says why a batch cannot be run again."""


class Result(NamedTuple):
    """What a batch gave on this rank."""

    loss: float | None
    gradient_norm: float
    was_guarded: bool = False  # It gave no gradient, after values that were not finite.

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.gradient_norm) and math.isfinite(self.loss or 0) and not self.was_guarded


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
        self._on_gradients: Callable[[], None] = do_nothing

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

    def losses(self, batches: Sequence[KeptBatch], weights: SavedWeights | None = None) -> list[float]:
        """Return each batch's mean loss over the ranks. It is infinite if a loss or a gradient was not finite."""
        with self.weights(weights):
            results = [self._run_past_guards(batch) for batch in batches]
        own = [(each.loss or 0.0) if each.is_finite else math.inf for each in results]
        return [total / self._trainer.world_size for total in ranks.sums(self._trainer, own)]

    def _run_past_guards(self, batch: KeptBatch) -> Result:
        result = self.run(batch)
        if not ranks.sums(self._trainer, [result.gradient_norm == 0])[0]:
            return result
        with NonFiniteWatch() as watch:
            result = self.run(batch)
        if result.loss is None and watch.last_number is not None:
            result = result._replace(loss=float(watch.last_number.real))
        return result._replace(was_guarded=result.gradient_norm == 0 and watch.has_seen_one)

    def whole(self, saved: SavedState) -> SavedWeights:
        """Return a snapshot's model."""
        return for_a_replay(saved["modules"], self.present.saved(self._weights))

    def before_the_updates(self, saved: SavedState, share: float = 0.0) -> SavedWeights:
        """Return the present model with only that share of the optimizers' work since a snapshot.

        A target network, a mask or a teacher stays as it is now.
        """
        return part_of_the_way(saved["modules"], self.present.saved(self._weights), self._trained(), share)

    def _trained(self) -> dict[str, Tensor]:
        held = {each for each in snapshot.parameters_of(*self._trainer.optimizers) if each.requires_grad}
        tensors = snapshot.named_tensors(self._trainer.lightning_module, self._trainer.optimizers)
        return {name: tensor for name, tensor in tensors.items() if tensor in held}

    def rise_by_gradients(self, batches: Sequence[KeptBatch], saved: SavedState) -> float:
        """Return by how much the loss has risen since a snapshot, as the gradients on the way tell it."""
        trained = self._trained()
        ends = values_of(saved["modules"], self.present.saved(self._weights), trained)
        slopes: list[float] = []

        def note_slope() -> None:
            gradients = {name: trained[name].grad for name in ends}
            on_the_host = {name: on_host(each).to_dense() for name, each in gradients.items() if each is not None}
            slopes.extend(
                float((each * (ends[name][1] - ends[name][0])).sum().real) for name, each in on_the_host.items()
            )

        for share in _ALONG_THE_WAY:
            with self.weights(self.before_the_updates(saved, share)):
                for batch in batches:
                    self.run(batch, on_gradients=note_slope)
        return ranks.sums(self._trainer, [sum(slopes)])[0] / len(_ALONG_THE_WAY) / len(batches)

    @contextlib.contextmanager
    def weights(self, saved: SavedWeights | None = None) -> Iterator[None]:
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
                    self._weights.restore(saved)
            stack.enter_context(torch.enable_grad())
            yield

    def run(self, batch: KeptBatch, loss_scale: float = 1.0, on_gradients: Callable[[], None] = do_nothing) -> Result:
        """Run one batch, at its own step and from its own random state."""
        trainer = self._trainer
        model = self._trainer.lightning_module
        self._gradients.drop()
        self._step.restore(batch.step)
        self._random_state.restore(batch.random_state)
        index = [batch.index] if is_param_in_hook_signature(model.training_step, "batch_idx", min_args=2) else []
        self._norms = []
        self._on_gradients = on_gradients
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
        self._on_gradients()

    def _measure_instead_of_a_step(self, optimizer: Optimizer, closure: Callable[[], Any], **_: Any) -> Any:
        result = closure()
        self._norms.append(health.norm(health.gradients_of(optimizer)))
        self._on_gradients()
        return result
