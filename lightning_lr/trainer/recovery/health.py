"""Measures the loss, the gradients and the weights, in a few operations and with one wait for the device."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_lr.optim.snapshot import parameters_of
from lightning_lr.optim.tensors import flattened, local
from lightning_lr.trainer.adapters import ranks

_SMALL = 4096  # Elements. One copy of many such tensors costs less than a norm of each.


def loss_in(outputs: Any) -> Tensor | None:
    """Return the loss among the outputs of `training_step`, if there is one."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if isinstance(loss, int | float):
        return torch.tensor(loss)
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def training_loss(trainer: Trainer, outputs: Any) -> float | None:
    """Return a batch's loss as `training_step` gave it. Lightning has divided it by the accumulation."""
    return None if (loss := loss_in(outputs)) is None else float(loss) * trainer.accumulate_grad_batches


def mean_loss(trainer: Trainer, losses: list[Tensor]) -> float | None:
    """Return the mean of a step's losses over all ranks. This is a collective call."""
    total, count = ranks.sums(trainer, [sum(map(float, losses)), len(losses)])
    return total / count * trainer.accumulate_grad_batches if count else None


@torch.no_grad()
def norms(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return a few norms whose own norm is that of this rank's parts of the tensors. It does not wait."""
    large = []
    small = defaultdict(list)
    for each in tensors:
        if type(each) not in (Tensor, nn.Parameter) or each.is_sparse:
            large.append(local(each.coalesce().values() if each.is_sparse else each))
        elif each.numel() > _SMALL:
            large.append(each)
        else:
            small[each.device, each.dtype].append(each)
    large += [flattened(group) for group in small.values()]
    narrow = [each for each in large if each.element_size() < 4]  # Their norm may not fit their own type.
    wide = [each for each in large if each.element_size() >= 4]
    return [*_norms_of(wide), *_norms_of(narrow, dtype=torch.float32)]


def _norms_of(tensors: list[Tensor], **options: Any) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, 2, **options)) if tensors else []


def norm(tensors: Iterable[Tensor]) -> float:
    """Return the norm of this rank's parts of the tensors. It waits for the device."""
    return math.hypot(*map(float, norms(tensors)))


def gradients_of(*optimizers: Optimizer) -> list[Tensor]:
    return [gradient for each in parameters_of(*optimizers) if (gradient := each.grad) is not None]


@torch.no_grad()
def totals(trainer: Trainer, dtype: torch.dtype, squared: list[Tensor], added: Sequence[list[Tensor]]) -> list[float]:
    """Sum the squares of `squared`, and the numbers in each list of `added`, over all ranks.

    It is the only wait for the device, and the only collective call, of a healthy step.
    """
    device = trainer.strategy.root_device
    lists = squared, *added
    parts = [_as(local(each), dtype, device) for numbers in lists for each in numbers]
    sizes = [sum(each.numel() for each in numbers) for numbers in lists]
    row = flattened(parts) if parts else torch.zeros(0, dtype=dtype, device=device)
    if trainer.world_size == 1:  # The host adds a few numbers faster than a kernel is started.
        values = iter(row.tolist())
        first, *others = (list(islice(values, size)) for size in sizes)
        return [sum(each * each for each in first), *map(sum, others)]
    squares, *rows = row.split(sizes)  # type: ignore[no-untyped-call]
    own = torch.stack([squares.square().sum(), *(each.sum() for each in rows)])
    torch.distributed.all_reduce(own)  # The strategy's `reduce` would put a barrier before it.
    return list(own.tolist())


def _as(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if tensor.dtype == dtype and tensor.device == device:
        return tensor
    return tensor.to(dtype).to(device, non_blocking=tensor.is_cpu)


class WatchedWeights:
    """Watches the trained parameters. One that is not finite at the start, as a mask may be, is left out."""

    def __init__(self, trainer: Trainer) -> None:
        trainable = [each for each in trainer.lightning_module.parameters() if each.requires_grad and not is_lazy(each)]
        self._trainer = trainer
        is_double = any(each.dtype in (torch.float64, torch.complex128) for each in trainable)
        self.dtype = torch.float64 if is_double else torch.float32  # For sums. Not every device has float64.
        self._unwatched = {each for each in trainable if not math.isfinite(norm([each]))}

    @property
    def began_with_nan(self) -> bool:
        return math.isnan(norm(self._unwatched))

    def tensors(self) -> list[Tensor]:
        held = parameters_of(*self._trainer.optimizers)
        trained = [each for each in held if each.requires_grad and not is_lazy(each)]
        return [each for each in trained if each not in self._unwatched] if self._unwatched else trained

    def are_finite(self, *, on_all_ranks: bool) -> bool:
        own = norm(self.tensors())
        return math.isfinite(ranks.sums(self._trainer, [own])[0] if on_all_ranks else own)

    def first_spoiled(self) -> str | None:
        """Return the name of the first parameter that is not finite."""
        watched = set(self.tensors())
        named = self._trainer.lightning_module.named_parameters()
        return next((name for name, each in named if each in watched and not math.isfinite(norm([each]))), None)


class NonFiniteWatch(TorchFunctionMode):
    """Notes whether any function of torch gives NaN or plus infinity within its `with` block. It waits each time."""

    has_seen_one = False
    last_number: Tensor | None = None  # The last single number with a graph. It is the loss, if a guard drops that.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.grad_fn is not None:
            self.has_seen_one = self.has_seen_one or any_bad([result])
            self.last_number = result.detach() if result.ndim == 0 else self.last_number
        return result


@torch.no_grad()
def any_bad(tensors: list[Tensor]) -> bool:
    """Say whether a tensor holds NaN or plus infinity. A mask holds minus infinity on purpose."""
    dense = [local(each) for each in tensors if each.is_floating_point() and each.layout == torch.strided]
    return any(bool((each.isnan() | each.isposinf()).any()) for each in dense)
