"""Copies, compares and overwrites tensors of any kind: sharded, sparse, quantized or made in inference mode."""

import copy
import dataclasses
import functools
import hashlib
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_DEEPEST = 8  # Levels of nesting that are searched for tensors.
_CHUNK = 2**18  # Elements. Summing a larger piece would need a large temporary copy.


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, or the tensor itself if it is not sharded. Call it without gradients."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def mapped(item: Any, on_tensor: Callable[[Tensor], Any], on_other: Callable[[Any], Any] = copy.deepcopy) -> Any:
    """Rebuild nested dicts, lists, tuples and dataclasses, with a function applied to each value in them."""
    if isinstance(item, Tensor):
        return on_tensor(item)
    if isinstance(item, dict | UserDict):  # The copy of any other mapping may share its contents with the original.
        twin = copy.copy(item)
        for key, inner in item.items():
            twin[key] = mapped(inner, on_tensor, on_other)
        return twin
    if type(item) in (list, tuple) or (isinstance(item, tuple) and hasattr(item, "_fields")):
        parts = [mapped(inner, on_tensor, on_other) for inner in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for name in (field.name for field in dataclasses.fields(item) if hasattr(item, field.name)):
            object.__setattr__(record, name, mapped(getattr(item, name), on_tensor, on_other))
        return record
    return on_other(item)


def tensors_in(item: Any, depth: int = _DEEPEST) -> list[Tensor]:
    """Return the tensors within nested dicts, lists and tuples."""
    if isinstance(item, Tensor):
        return [item]
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part, depth - 1)] if depth else []


def flattened(tensors: list[Tensor], *, mixed: bool = False) -> Tensor:
    """Return a copy of all their elements in one row. Unless they are `mixed`, they must have one type."""
    if mixed or len(tensors) == 1:
        return torch.cat([each.reshape(-1) for each in tensors])
    return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return, no-untyped-call]


@torch.no_grad()
def on_host(item: Any) -> Any:
    """Return a copy that shares no memory with the original, and has its tensors on the CPU."""
    return mapped(item, lambda tensor: local(tensor).detach().to("cpu", copy=True))


@torch.no_grad()
def overwrite(live: Tensor, saved: Tensor) -> bool:
    """Write saved values into the memory of a tensor. Return False if they do not fit there."""
    target = local(live)
    if target.layout != torch.strided or target.is_quantized or target.shape != saved.shape:
        return False
    if any(stride == 0 and size > 1 for stride, size in zip(target.stride(), target.shape, strict=True)):
        return False  # It is expanded, so several elements share their memory.
    with torch.inference_mode(target.is_inference()):
        target.data.copy_(saved)  # Through `data`, or a backward pass that is still to come would object.
    return True


def paired(saved: Any, live: Any, function: Callable[[Any, Any], Any]) -> Any:
    """Rebuild a saved value by `function`, from each of its leaves and the live one in the same place, or None."""
    counterparts = dict(pytree.tree_flatten_with_path(live)[0])
    return pytree.tree_map_with_path(lambda path, leaf: function(leaf, counterparts.get(path)), saved)


def put_back(saved: Any, live: Any, *, in_place: bool) -> Any:
    """Return a saved value with each tensor on the device of its live counterpart, and if asked, in its memory."""

    def placed(leaf: Any, counterpart: Any) -> Any:
        if in_place and isinstance(leaf, Tensor) and isinstance(counterpart, Tensor) and overwrite(counterpart, leaf):
            return counterpart
        device = next((tensor.device for tensor in tensors_in(counterpart)), None)
        return mapped(leaf, lambda tensor: tensor.to(device or tensor.device, copy=True))

    return paired(saved, live, placed)


@torch.no_grad()
def fingerprint(tensor: Tensor) -> list[int]:
    """Return a few numbers that change when any bit of a tensor does, or its order. It waits for the device."""
    numbers: list[int] = []
    for shape, bits in bits_of(tensor):
        factors = _factors()[: len(bits)].to(bits.device)
        wide = torch.empty_like(factors)  # One buffer for all chunks, since fresh memory costs more than the sums.
        sums = [
            wide[: len(chunk)].copy_(chunk).mul_(factors[: len(chunk)]).sum() for chunk in torch.split(bits, _CHUNK)
        ]
        numbers += [*shape, hash(tuple(torch.stack(sums).tolist()))]
    return numbers


@functools.cache
def _factors() -> Tensor:
    """Return an odd 64-bit number for each place in a chunk. Checkpoints depend on these, so they never change."""
    noise = bytearray(hashlib.shake_128(b"lightning_lr").digest(8 * _CHUNK))
    return torch.frombuffer(noise, dtype=torch.int64) | 1


def bits_of(tensor: Tensor) -> Iterator[tuple[torch.Size, Tensor]]:
    """Yield the shape of each dense part of a tensor on this rank, and its memory as a row of integers."""
    for part in _plain_parts(local(tensor).detach()):
        integers = _INTEGER_OF_SIZE.get(part.element_size(), torch.int32)
        yield part.shape, part.resolve_conj().contiguous().view(-1).view(integers)


def _plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # A subclass that wraps other tensors, as quantization libraries have.
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(tensor, name))
    elif tensor.is_quantized:
        yield tensor.int_repr()
    elif tensor.layout != torch.strided:
        entries = tensor.to_sparse(layout=torch.sparse_coo).coalesce()
        yield from (entries.indices(), entries.values())
    elif not tensor.is_meta:
        yield tensor
