"""The part of the state that a forward pass changes: a model's buffers and its extra state."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_lr.optim.tensors import flattened, mapped, overwrite, tensors_in, with_home
from lightning_lr.trainer.state import layout
from lightning_lr.trainer.state.constants import Constants

_LONGEST_ROW = 2**16  # Elements. It bounds the memory that a check needs.


class Row(NamedTuple):
    """Some buffers, and their values in one row."""

    buffers: list[Tensor]
    shapes: list[torch.Size]
    values: Tensor

    @classmethod
    def of(cls, buffers: list[Tensor]) -> "Row":
        return cls(buffers, [each.shape for each in buffers], flattened(buffers))

    def by_id(self) -> dict[int, Tensor]:
        parts = torch.split(self.values, [shape.numel() for shape in self.shapes])
        return {id(each): part.view(shape) for each, shape, part in zip(self.buffers, self.shapes, parts, strict=True)}


class KeptBuffers(NamedTuple):
    rows: list[Row]
    owners: dict[int, tuple[dict[str, Any], dict[str, Any]]]  # By a module's id, its buffers and its attributes.
    extra_states: list[Any]


class Buffers:
    """Copies those that may change, on their device. That takes a few operations for any number of small ones."""

    def __init__(self, model: nn.Module) -> None:
        self._owners = [(each, layout.buffers_of(each)) for each in model.modules()]
        self._with_extra_state = [each for each in model.modules() if layout.has_extra_state(each)]
        self._constants = Constants()
        self._all: list[Tensor | None] | None = None
        self._groups: list[list[Tensor]] = []  # The ordinary buffers among those that are no constants, row by row.

    def _live(self) -> list[Tensor | None]:
        return [each for _, buffers in self._owners for each in buffers.values()]

    def stamps(self) -> list[int]:
        """Return numbers that change when a buffer is added, replaced, or written to by anything that torch counts."""
        return [
            id(each) + (0 if each is None or is_lazy(each) or each.is_inference() else each._version)
            for each in self._live()
        ]

    def constants(self) -> dict[Tensor, Tensor]:
        """Find out which large buffers stay the same, and return their values on the host. It waits for the device."""
        self._constants.review(_ordinary(self._live()))
        self._all = None
        return dict(self._constants.values)

    def forget_constants(self) -> None:
        self._constants.forget()
        self._all = None

    def _release_written(self) -> dict[Tensor, Tensor]:
        if written := self._constants.release_written():
            self._all = None
        return written

    def _live_groups(self) -> list[list[Tensor]]:
        live = self._live()
        if self._all is None or len(live) != len(self._all) or not all(map(operator.is_, live, self._all)):
            self._groups = _grouped(each for each in _ordinary(live) if each not in self._constants.values)
            # A lazy buffer stays the same object when it gets its value, so the next call must look again.
            self._all = None if any(each is not None and is_lazy(each) for each in live) else live
        return self._groups

    @torch.no_grad()
    def take(self) -> KeptBuffers:
        self._release_written()
        return KeptBuffers(
            [Row.of(group) for group in self._live_groups()],
            {id(owner): (buffers.copy(), vars(owner).copy()) for owner, buffers in self._owners if buffers},
            [mapped(each.get_extra_state(), _cloned) for each in self._with_extra_state],
        )

    def _add_written(self, kept: KeptBuffers) -> None:
        """Add the earlier values of the buffers that were constants until this step."""
        for buffer, value in self._release_written().items():
            kept.rows.append(Row([buffer], [value.shape], value.flatten()))

    @torch.no_grad()
    def counts_of_new_faults(self, kept: KeptBuffers) -> list[Tensor]:
        """Return numbers whose sum is above 0 if more values are not finite than were kept. It does not wait."""
        self._add_written(kept)
        floating = [group for group in self._live_groups() if group[0].is_floating_point()]
        now = _faults_in(group[0] if len(group) == 1 else flattened(group) for group in floating)
        now += _faults_in(tensors_in([each.get_extra_state() for each in self._with_extra_state]))
        before = _faults_in([*(row.values for row in kept.rows), *tensors_in(kept.extra_states)])
        return [*now, *(-count for count in before)]

    def restore(self, kept: KeptBuffers) -> None:
        self._put_back(kept, only_spoiled=False)

    def mend(self, kept: KeptBuffers) -> None:
        """Put back only what a batch has spoiled."""
        self._put_back(kept, only_spoiled=True)

    @torch.no_grad()
    def _put_back(self, kept: KeptBuffers, *, only_spoiled: bool) -> None:
        self._add_written(kept)
        values = {key: value for row in kept.rows for key, value in row.by_id().items()}
        for owner, buffers in self._owners:
            earlier, attributes = kept.owners.get(id(owner), ({}, {}))
            shapes = layout.shapes_in(buffers)
            for name, live in list(buffers.items()):
                is_new = earlier.get(name) is None or (earlier[name] is live and id(live) not in values)
                if live is earlier.get(name) and live in self._constants.values:
                    _mend_constant(live, self._constants.values[live])
                elif _is_spoiled(name, live) or not (only_spoiled or is_new):
                    _put_back_buffer(owner, name, earlier.get(name), values)
            if shapes != layout.shapes_in(buffers):
                vars(owner).update(layout.scalars_in(attributes))
        for module, extra in zip(self._with_extra_state, kept.extra_states, strict=False):
            if not only_spoiled or _holds_nan(module.get_extra_state()):
                layout.set_extra_state(module, extra)


def _mend_constant(buffer: Tensor, known: Tensor) -> None:
    """Replace only NaN. Healthy steps may have written through `data` since the copy was made."""
    if buffer.is_floating_point() and buffer.sum().isnan() and (spoiled := buffer.isnan().cpu()).any():
        overwrite(buffer, torch.where(spoiled, known, buffer.cpu()))


def _put_back_buffer(owner: nn.Module, name: str, earlier: Tensor | None, values: Mapping[int, Tensor]) -> None:
    buffers = layout.buffers_of(owner)
    if earlier is not None and id(earlier) in values:
        value = values[id(earlier)]
        is_right = overwrite(earlier, value) or torch.equal(earlier, value.to(earlier.device))
        buffers[name] = earlier if is_right else value.to(earlier.device, copy=True)
    elif earlier is buffers[name] and hasattr(owner, "reset_running_stats"):  # It was lazy until this batch.
        owner.reset_running_stats()  # type: ignore[operator]
    else:
        buffers[name] = earlier


def _ordinary(buffers: Iterable[Tensor | None]) -> list[Tensor]:
    return list(dict.fromkeys(each for each in buffers if each is not None and _is_ordinary(each)))


def _grouped(buffers: Iterable[Tensor]) -> list[list[Tensor]]:
    """Return groups of one device and type. A group of several is no longer than a row may be."""
    groups: list[list[Tensor]] = []
    unfilled: dict[object, tuple[list[Tensor], int]] = {}
    for each in buffers:
        group, size = unfilled.get((each.device, each.dtype), ([], 0))
        if not group or size + each.numel() > _LONGEST_ROW:
            group, size = [], 0
            groups.append(group)
        group.append(each)
        unfilled[each.device, each.dtype] = group, size + each.numel()
    return groups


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


def _faults_in(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [_faults(each) for each in tensors if each.is_floating_point() and _is_ordinary(each)]


def _faults(tensor: Tensor) -> Tensor:
    """Count the values that are not finite. Of a large tensor only the extremes count, which need no copy."""
    if tensor.numel() <= _LONGEST_ROW:
        return (~tensor.isfinite()).sum()
    extremes = torch.stack([tensor.amin(), tensor.amax()])
    return extremes.isinf().sum() + 2 * extremes.isnan().sum()


def _cloned(tensor: Tensor) -> Tensor:
    return with_home(tensor.detach().clone(), tensor.device)
