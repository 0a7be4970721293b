"""The part of the state that a forward pass changes: a model's buffers and its extra state."""

import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_lr.optim.tensors import flattened, mapped, overwrite, tensors_in
from lightning_lr.trainer.state import layout


class KeptBuffers(NamedTuple):
    groups: list[tuple[list[Tensor], list[torch.Size], Tensor]]  # Buffers, their shapes, and their values in one row.
    owners: dict[int, tuple[dict[str, Any], dict[str, Any]]]  # By a module's id, its buffers and its attributes.
    extra_states: list[Any]


class Buffers:
    """Copies them on their device. That takes a few operations for any number of buffers."""

    def __init__(self, model: nn.Module) -> None:
        self._owners = [(each, layout.buffers_of(each)) for each in model.modules()]
        self._with_extra_state = [each for each in model.modules() if layout.has_extra_state(each)]
        self._all: list[Tensor | None] = []
        self._groups: list[list[Tensor]] = []  # The ordinary buffers among those, by device and type.

    def _live_groups(self) -> list[list[Tensor]]:
        live = [each for _, buffers in self._owners for each in buffers.values()]
        if len(live) != len(self._all) or not all(map(operator.is_, live, self._all)):
            groups = defaultdict(list)
            for each in live:
                if each is not None and _is_ordinary(each):
                    groups[each.device, each.dtype].append(each)
            # A lazy buffer stays the same object when it gets its value, so the next call must look again.
            self._all = [] if any(map(is_lazy, live)) else live
            self._groups = list(groups.values())
        return self._groups

    @torch.no_grad()
    def take(self) -> KeptBuffers:
        return KeptBuffers(
            [(group, [each.shape for each in group], flattened(group)) for group in self._live_groups()],
            {id(owner): (buffers.copy(), vars(owner).copy()) for owner, buffers in self._owners if buffers},
            [mapped(each.get_extra_state(), _cloned) for each in self._with_extra_state],
        )

    @torch.no_grad()
    def counts_of_new_faults(self, kept: KeptBuffers) -> list[Tensor]:
        """Return numbers whose sum says how many more values are not finite than were kept. It does not wait."""
        now = [flattened(group) for group in self._live_groups() if group[0].is_floating_point()]
        now += tensors_in([each.get_extra_state() for each in self._with_extra_state])
        before = [*(flat for _, _, flat in kept.groups), *tensors_in(kept.extra_states)]
        return [*_faults_in(now), *(-count for count in _faults_in(before))]

    def restore(self, kept: KeptBuffers) -> None:
        self._put_back(kept, only_spoiled=False)

    def mend(self, kept: KeptBuffers) -> None:
        """Put back only what a batch has spoiled."""
        self._put_back(kept, only_spoiled=True)

    @torch.no_grad()
    def _put_back(self, kept: KeptBuffers, *, only_spoiled: bool) -> None:
        values = {
            id(buffer): value.view(shape)
            for group, shapes, flat in kept.groups
            for buffer, shape, value in zip(group, shapes, torch.split(flat, [s.numel() for s in shapes]), strict=True)
        }
        for owner, buffers in self._owners:
            earlier, attributes = kept.owners.get(id(owner), ({}, {}))
            shapes = layout.shapes_in(buffers)
            for name, live in list(buffers.items()):
                is_new = earlier.get(name) is None or (earlier[name] is live and id(live) not in values)
                if _is_spoiled(name, live) or not (only_spoiled or is_new):
                    _put_back_buffer(owner, name, earlier.get(name), values)
            if shapes != layout.shapes_in(buffers):
                vars(owner).update(layout.scalars_in(attributes))
        for module, extra in zip(self._with_extra_state, kept.extra_states, strict=False):
            if not only_spoiled or _holds_nan(module.get_extra_state()):
                layout.set_extra_state(module, extra)


def _put_back_buffer(owner: nn.Module, name: str, earlier: Tensor | None, values: dict[int, Tensor]) -> None:
    buffers = layout.buffers_of(owner)
    if earlier is not None and id(earlier) in values:
        value = values[id(earlier)]
        is_right = overwrite(earlier, value) or torch.equal(earlier, value)
        buffers[name] = earlier if is_right else value.clone()
    elif earlier is buffers[name] and hasattr(owner, "reset_running_stats"):  # It was lazy until this batch.
        owner.reset_running_stats()  # type: ignore[operator]
    else:
        buffers[name] = earlier


def _is_ordinary(buffer: Tensor) -> bool:
    """Say whether a buffer can be flattened. Other kinds are constants in practice, so only their place is kept."""
    if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_quantized or buffer.is_meta:
        return False
    return buffer.element_size() > 1 or not buffer.is_floating_point()


def _is_spoiled(name: str, buffer: Tensor | None) -> bool:
    """Say whether a buffer holds NaN, or is a running statistic that overflowed. A mask holds infinities on purpose."""
    if buffer is None or not _is_ordinary(buffer):
        return False
    return bool((~buffer.isfinite() if "running" in name else buffer.isnan()).any())


def _holds_nan(extra_state: Any) -> bool:
    found: list[bool] = []
    mapped(extra_state, lambda t: found.append(bool(t.isnan().any())), lambda other: found.append(other != other))
    return any(each is True for each in found)


def _faults_in(tensors: list[Tensor]) -> list[Tensor]:
    return [(~each.isfinite()).sum() for each in tensors if each.is_floating_point() and _is_ordinary(each)]


def _cloned(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
