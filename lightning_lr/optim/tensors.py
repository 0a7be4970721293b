"""Copies, compares and overwrites tensors of any kind: sharded, sparse, quantized or made in inference mode."""

import copy
import dataclasses
import functools
import hashlib
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_HOME = "_lightning_lr_home"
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
    """Return the tensors within nested dicts, lists, tuples and dataclasses."""
    if isinstance(item, Tensor):
        return [item]
    return [tensor for part in _parts_of(item) for tensor in tensors_in(part, depth - 1)] if depth else []


def _parts_of(item: Any) -> Iterable[Any]:
    if isinstance(item, dict | UserDict):
        return item.values()
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    return item if isinstance(item, list | tuple) else ()


def flattened(tensors: list[Tensor]) -> Tensor:
    """Return a copy of all their elements in one row. They must have one type."""
    if len(tensors) == 1:
        return tensors[0].clone(memory_format=torch.contiguous_format).view(-1)
    return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return, no-untyped-call]


@torch.no_grad()
def on_host(item: Any) -> Any:
    """Return a copy that shares no memory with the original. Its tensors are on the CPU, and know their homes."""
    return mapped(item, lambda tensor: with_home(local(tensor).detach().to("cpu", copy=True), tensor.device))


def with_home(saved: Tensor, device: torch.device | None) -> Tensor:
    """Note on a saved tensor the device that it belongs on, or that this is not known."""
    vars(saved)[_HOME] = device
    return saved


def home_of(saved: Tensor) -> torch.device | None:
    return getattr(saved, _HOME, None)


def at_home(saved: Tensor, guess: torch.device | str) -> Tensor:
    """Return a copy of a saved tensor on its device. The guess serves for one from an older or a CPU's checkpoint."""
    return saved.to(home_of(saved) or guess, copy=True)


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
    """Return a saved value with each tensor on its device, and if asked, in the memory of its live counterpart."""

    def placed(leaf: Any, counterpart: Any) -> Any:
        if in_place and isinstance(leaf, Tensor) and isinstance(counterpart, Tensor) and overwrite(counterpart, leaf):
            return counterpart
        guess = next((tensor.device for tensor in tensors_in(counterpart)), "cpu")
        return mapped(leaf, lambda tensor: at_home(tensor, guess))

    return paired(saved, live, placed)


def like(parameter: Tensor, saved: Tensor) -> Tensor:
    """Return a saved gradient or moment of a parameter. If it has the parameter's shape, it is sharded alike."""
    if saved.is_sparse or saved.shape != local(parameter).shape or home_of(saved) not in (None, parameter.device):
        return at_home(saved, parameter.device)
    twin = torch.empty_like(parameter, dtype=saved.dtype)
    overwrite(twin, saved)
    return twin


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
