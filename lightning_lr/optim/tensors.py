"""Copies, compares and overwrites tensors of any kind: sharded, sparse, quantized or made in inference mode."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_DEEPEST = 8  # Levels of nesting that are searched for tensors.
_CHECKSUM_CHUNK = 2**18  # Elements. Summing a larger piece would need a large temporary copy.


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


def put_back(saved: Any, live: Any, *, in_place: bool) -> Any:
    """Return a saved value with each tensor on the device of its live counterpart, and if asked, in its memory."""
    if isinstance(saved, Tensor):
        if not isinstance(live, Tensor):
            return saved.clone()
        return live if in_place and overwrite(live, saved) else saved.to(live.device, copy=True)
    if isinstance(saved, dict) and isinstance(live, dict):
        twin = copy.copy(saved)
        twin.update({key: put_back(inner, live.get(key), in_place=in_place) for key, inner in saved.items()})
        return twin
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        return type(saved)(put_back(*pair, in_place=in_place) for pair in zip(saved, live, strict=True))
    device = next((tensor.device for tensor in tensors_in(live)), None)
    return mapped(saved, lambda tensor: tensor.to(device or tensor.device, copy=True))


@torch.no_grad()
def checksum(tensor: Tensor) -> list[int]:
    """Return a few numbers that change when any bit of a tensor does. It waits for the device."""
    sums = []
    for part in _plain_parts(local(tensor).detach()):
        bits = part.resolve_conj().contiguous().view(-1).view(_INTEGER_OF_SIZE.get(part.element_size(), torch.int32))
        # All chunks are widened in one buffer, since fresh memory for each would cost more than the sums.
        wide = bits.new_empty(min(len(bits), _CHECKSUM_CHUNK), dtype=torch.int64)
        chunks = torch.stack([wide[: len(chunk)].copy_(chunk).sum() for chunk in torch.split(bits, _CHECKSUM_CHUNK)])
        sums += [*part.shape, hash(tuple(chunks.tolist()))]
    return sums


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
