"""Finds where a fault began: the batch, the rank and the first module that it showed in."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_lr.optim.sharding import unwrapped
from lightning_lr.optim.tensors import tensors_in
from lightning_lr.trainer.adapters import ranks
from lightning_lr.trainer.recovery import health
from lightning_lr.trainer.recovery.batches import KeptBatch
from lightning_lr.trainer.recovery.replay import Replay
from lightning_lr.trainer.state.training_state import SavedState

_CLEAR_GROWTH = 10  # Whatever follows a module that has grown so much grows too, so the first such module is named.
_LEAST_GROWTH = 3  # Any two batches may differ by less.
_KINDS = ("output", "gradient", "weights' gradient")  # In the order in which a fault passes through them.

Trace = dict[tuple[str, str], float]
"""The norm of each kind of value in each module, in the order in which they were computed."""


class Evidence(NamedTuple):
    """Says where a fault began. Its fields become those of the event."""

    epoch: int
    batch_idx: int
    rank: int
    module: str | None = None
    symptom: str | None = None  # What was seen in that module.

    @classmethod
    def at(
        cls, trainer: Trainer, batch: KeptBatch, module: str | None = None, symptom: str | None = None
    ) -> "Evidence":
        return cls(batch.epoch, batch.index, trainer.global_rank, module, symptom)


def of_batches(
    trainer: Trainer, replay: Replay, suspects: Sequence[KeptBatch], sound: KeptBatch | None, loss_scale: float
) -> Evidence:
    """Find the bad batch among those of one step, by comparing each with a sound one. This is a collective call."""
    usual = {} if sound is None else _trace(trainer, replay, sound, None, loss_scale)
    findings = [_finding(trainer, each, _trace(trainer, replay, each, None, loss_scale), usual) for each in suspects]
    return _gravest(trainer, findings)


def of_weights(trainer: Trainer, replay: Replay, batch: KeptBatch, saved: SavedState, loss_scale: float) -> Evidence:
    """Find where the present weights go wrong, by comparing them with saved ones. This is a collective call."""
    usual, now = (_trace(trainer, replay, batch, weights, loss_scale) for weights in (saved, None))
    return _gravest(trainer, [_finding(trainer, batch, now, usual)])


def _gravest(trainer: Trainer, own: list[tuple[tuple[float, ...], Evidence]]) -> Evidence:
    findings = [each for of_rank in ranks.gather(trainer, own) for each in of_rank]
    return max(findings, key=lambda finding: finding[0])[1]


def _finding(trainer: Trainer, batch: KeptBatch, now: Trace, usual: Trace) -> tuple[tuple[float, ...], Evidence]:
    """Return how grave a trace is, and what it shows. A value that is never finite, such as a mask, is no fault."""
    now = {key: norm for key, norm in now.items() if math.isfinite(usual.get(key, 0))}
    for (name, kind), norm in now.items():
        if not math.isfinite(norm):
            return (2, -_KINDS.index(kind)), Evidence.at(trainer, batch, name, f"its {kind} was not finite")
    growths = {key: norm / usual[key] for key, norm in now.items() if usual.get(key)}
    # A weight's gradient follows from the other kinds, so those say more.
    growths = {key: each for key, each in growths.items() if key[1] != _KINDS[-1]} or growths
    if (most := max(growths.values(), default=0)) < _LEAST_GROWTH:
        return (0, 0), Evidence.at(trainer, batch)
    (name, kind), growth = next(item for item in growths.items() if item[1] >= min(most, _CLEAR_GROWTH))
    return (1, most), Evidence.at(trainer, batch, name, f"its {kind} had grown {growth:.3g} times")


def _trace(trainer: Trainer, replay: Replay, batch: KeptBatch, saved: SavedState | None, loss_scale: float) -> Trace:
    trace: Trace = {}
    with replay.weights(None if saved is None else replay.whole(saved)), _recording(trainer.lightning_module, trace):
        replay.run(batch, loss_scale)
        for name, parameter in trainer.lightning_module.named_parameters():
            if parameter.grad is not None:
                _note(trace, (owner_of(name), _KINDS[2]), parameter.grad)
    return trace


def owner_of(parameter_name: str) -> str:
    """Return the name of a parameter's module, or its own name if it belongs to the LightningModule itself."""
    return unwrapped(parameter_name.rpartition(".")[0]) or parameter_name


@contextlib.contextmanager
def _recording(model: nn.Module, trace: Trace) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if unwrapped(name) and not isinstance(module, torch.jit.ScriptModule):  # That takes no hooks.
                stack.enter_context(module.register_forward_hook(functools.partial(_on_output, trace, unwrapped(name))))
        yield


def _on_output(trace: Trace, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
    for tensor in tensors_in(output):
        if tensor.is_floating_point():
            _note(trace, (name, _KINDS[0]), tensor)
        if tensor.requires_grad and not tensor.is_leaf:
            tensor.register_hook(functools.partial(_note, trace, (name, _KINDS[1])))  # type: ignore[no-untyped-call]


def _note(trace: Trace, key: tuple[str, str], tensor: Tensor | None) -> None:
    if tensor is not None:
        trace[key] = math.hypot(trace.get(key, 0), health.norm([tensor.detach()]))
