"""Measures the first step of a run or a trial, just before its update, and compares the two."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_lr.optim.tensors import fingerprint, tensors_in
from lightning_lr.trainer.adapters import internals, ranks
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.recovery import health
from lightning_lr.trainer.state import layout
from lightning_lr.trainer.state.random_state import RandomState

_EXACT = 1.0001  # The largest ratio between two figures that count as equal.
_ROUNDING = 1.05  # Compiled code and 16 bits round otherwise than a trial does.
_CHANCE = 20  # Other samples, or another dropout mask.
_HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


class FirstStep(NamedTuple):
    """What one rank has seen."""

    loss: float
    gradient_norm: float
    groups: list[list[int]]  # For each optimizer and group, the weights that have a gradient.
    draws: int | None  # Stands for the batches and the random numbers. It is None if the batches hold no tensor.

    def difference(self, trials: "FirstStep", *, is_exact: bool = False) -> str | None:
        """Return in words how this step differs from that of the trials."""
        if self.groups != trials.groups:
            return f"its groups train {self.groups} weights, and theirs {trials.groups}"
        has_same_draws = self.draws is not None and self.draws == trials.draws
        allowed = _EXACT if is_exact else _ROUNDING if has_same_draws else _CHANCE
        pairs = {"loss": (self.loss, trials.loss), "gradient's norm": (self.gradient_norm, trials.gradient_norm)}
        if allowed == _CHANCE:  # A loss may lie near 0, or on either side of it.
            del pairs["loss"]
        for name, (own, theirs) in pairs.items():
            is_comparable = allowed < _CHANCE or min(own, theirs) > 0
            if is_comparable and math.isfinite(own + theirs):
                if not math.isclose(own, theirs, rel_tol=1 - 1 / allowed, abs_tol=1e-7):
                    return f"its {name} is {own:.4g}, and theirs was {theirs:.4g}"
        return None


class FirstStepWatch:
    """Calls `on_step` just before a Trainer's first update, when all hooks have seen the gradients.

    It also notes which of the `suspects` change the model, its gradients or the batch until then.
    """

    def __init__(self, trainer: Trainer, on_step: Callable[[FirstStep], None], suspects: list[Callback]) -> None:
        self._trainer = trainer
        self._on_step = on_step
        self._losses: list[Tensor] = []
        self._batch: Any = None
        self._fingerprints: list[int] = []
        self._changed: set[int] = set()
        self._suspects = suspects
        self._patches = [self._watch_batches(), self._watch_losses(), self._watch_the_update()]
        for number, suspect in enumerate(suspects):
            hooks = [name for name in _HOOKS if not internals.is_lightnings(getattr(suspect, name))]
            self._patches.append(Patch(suspect, **{name: self._watched(number, name) for name in hooks}))

    def close(self) -> None:
        self._batch = None
        while self._patches:
            self._patches.pop().undo()

    def culprits(self) -> list[Callback]:
        """Return the suspects that have changed something on any rank. This is a collective call."""
        counts = ranks.sums(self._trainer, [number in self._changed for number in range(len(self._suspects))])
        return [suspect for suspect, count in zip(self._suspects, counts, strict=True) if count]

    def _watch_batches(self) -> Patch:
        own = self._trainer.strategy.batch_to_device

        def batch_to_device(*args: Any, **kwargs: Any) -> Any:
            self._batch = own(*args, **kwargs)
            self._fingerprints += [number for each in tensors_in(self._batch) for number in fingerprint(each)]
            return self._batch

        return Patch(self._trainer.strategy, batch_to_device=batch_to_device)

    def _watch_losses(self) -> Patch:
        own = self._trainer.precision_plugin.pre_backward

        def pre_backward(loss: Tensor, module: Any) -> Tensor:
            self._losses.append(loss.detach().float().sum())
            return own(loss, module)

        return Patch(self._trainer.precision_plugin, pre_backward=pre_backward)

    def _watch_the_update(self) -> Patch:
        module = self._trainer.lightning_module
        own = module.on_before_optimizer_step

        def on_before_optimizer_step(optimizer: Any) -> None:
            own(optimizer)
            self.close()
            self._on_step(self._measured())

        return Patch(module, on_before_optimizer_step=on_before_optimizer_step)

    def _measured(self) -> FirstStep:
        optimizers = self._trainer.optimizers
        groups = [
            [sum(each.numel() for each in group["params"] if each.grad is not None) for group in optimizer.param_groups]
            for optimizer in optimizers
        ]
        state = RandomState(self._trainer.strategy.root_device).take()
        generators = [number for each in tensors_in(state) for number in fingerprint(each)]
        others = state["python"][1], *(state["numpy"][2:3] if "numpy" in state else ())
        draws = hash((*self._fingerprints, *generators, *others)) if self._fingerprints else None
        return FirstStep(sum(map(float, self._losses)), health.norm(health.gradients_of(*optimizers)), groups, draws)

    def _watched(self, number: int, name: str) -> Callable[..., Any]:
        hook = getattr(self._suspects[number], name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            before = self._summary()
            result = hook(*args, **kwargs)
            if repr(self._summary()) != repr(before):  # As text, NaN equals NaN.
                self._changed.add(number)
            return result

        return watched

    @torch.no_grad()
    def _summary(self) -> list[Any]:
        """Return figures that change with anything that a callback may do to training."""
        model = self._trainer.lightning_module
        weights = [each for each in (*model.parameters(), *model.buffers()) if not is_lazy(each)]
        tensors = weights, [each.grad for each in weights if each.is_leaf and each.grad is not None]
        norms = []
        with contextlib.suppress(RuntimeError):  # Some kinds of tensor have no norm.
            norms = [health.norm(each for each in part if each.is_floating_point()) for part in tensors]
        hooks = [len(hooks or ()) for each in weights for hooks in internals.gradient_hooks(each)]
        modules = [(each.training, layout.scalars_in(vars(each)), _sizes_in(each)) for each in model.modules()]
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        settings = [layout.scalars_in(group) for group in groups]
        batch = [fingerprint(each) for each in tensors_in(self._batch)]
        return [norms, hooks, modules, settings, batch, [each.requires_grad for each in weights]]


def _sizes_in(module: torch.nn.Module) -> list[int]:
    """Count a module's hooks, its layers and the like."""
    return [len(each) for each in vars(module).values() if isinstance(each, dict)]
