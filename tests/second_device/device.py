"""A second device that lives in host memory, so that CI with no GPU can catch device mix-ups.

Its tensors are plain `torch.Tensor`s on torch's PrivateUse1 key, with the device `second:0`. They are no subclass, so
code that asks `type(x) is Tensor` takes the branch that it takes on a GPU. Every kernel is the CPU's, run on the same
bytes. No compiler is needed. As CUDA does, it

- refuses operands on two devices, except for 0-dim host tensors and host indices;
- has a random generator of its own;
- makes the host wait on `.item()`, `.tolist()` and blocking copies, which `watch()` counts and blames on a line;
- delivers a `non_blocking` copy to the host only at the next wait.

It also counts its live bytes, and can refuse float64 as MPS does. It has no streams, graphs or pinned memory.

`install()` cannot be undone, and makes `torch.accelerator` report this device. So these tests have their own process.
"""

import contextlib
import os
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

NAME = "second"
aten = torch.ops.aten

_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_WAITING_OPS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount"}
_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
_TORCH, _STANDARD_LIBRARY = (os.path.dirname(each.__file__) + os.sep for each in (torch, os))
_libraries: list[Any] = []
_generator = torch.Generator()
_unfinished: list[tuple[Tensor, Tensor]] = []
watches: list["Watch"] = []
_live_bytes = 0


# What a test can look at.


@dataclass
class Watch:
    """What happened on the device. Each place is the innermost `file:line` outside torch and the standard library."""

    refuses_float64: bool = False
    waits: list[str] = field(default_factory=list)
    float64: list[str] = field(default_factory=list)
    collectives: list[str] = field(default_factory=list)
    bytes_to_host: int = 0
    peak_bytes: int = 0


@contextlib.contextmanager
def watch(*, refuse_float64: bool = False) -> Iterator[Watch]:
    watches.append(own := Watch(refuse_float64, peak_bytes=_live_bytes))
    try:
        yield own
    finally:
        watches[:] = [each for each in watches if each is not own]


def live_bytes() -> int:
    return _live_bytes


def _place() -> str:
    frame = sys._getframe()
    while frame.f_back:
        name = frame.f_code.co_filename
        is_library = name.startswith(_TORCH) or (name.startswith(_STANDARD_LIBRARY) and "-packages" not in name)
        if name != __file__ and not is_library:
            break
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"


def wait() -> None:
    while _unfinished:
        target, values = _unfinished.pop(0)
        target.copy_(values)
    for each in watches:
        each.waits.append(_place())


# Memory. A storage of the device points into a host storage, which it keeps alive.


class _Block:
    def __init__(self, host: torch.UntypedStorage) -> None:
        global _live_bytes
        self.host, self.size = host, host.nbytes()
        _live_bytes += self.size
        for each in watches:
            each.peak_bytes = max(each.peak_bytes, _live_bytes)

    def __del__(self) -> None:
        global _live_bytes
        _live_bytes -= self.size


def _storage_over(host: torch.UntypedStorage) -> torch.UntypedStorage:
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage._block = _Block(host)
    return storage


def _point(tensor: Tensor, host: Tensor) -> Tensor:
    """Make a tensor of the device use the bytes of a host tensor."""
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, _storage_over(host.untyped_storage()), *layout)
    return tensor


def _adopt(host: Tensor) -> Tensor:
    for each in watches if host.dtype in (torch.float64, torch.complex128) else ():
        each.float64.append(_place())
        if each.refuses_float64:
            raise TypeError(f"Cannot convert a tensor to float64: the device {NAME}, like MPS, does not support it.")
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def is_ours(item: Any) -> bool:
    return isinstance(item, Tensor) and item.device.type == NAME


def on_host(tensor: Tensor) -> Tensor:
    """Return a host tensor over the same bytes."""
    if not is_ours(tensor):
        return tensor
    storage = tensor.untyped_storage()._block.host
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


# Kernels.


def _empty(size: Any, *, dtype: Any = None, memory_format: Any = None, **_: Any) -> Tensor:
    return _adopt(torch.empty(size, dtype=dtype, device="cpu", memory_format=memory_format or torch.contiguous_format))


def _empty_strided(size: Any, stride: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    return _adopt(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _copy_from(source: Any, target: Tensor, non_blocking: bool = False) -> Tensor:
    source = torch.as_tensor(source)
    if not is_ours(target):
        for each in watches:
            each.bytes_to_host += target.numel() * target.element_size()
        if non_blocking:
            _unfinished.append((target.detach(), on_host(source).clone()))
            return target.fill_(torch.nan if target.is_floating_point() else 113)
    if is_ours(source) != is_ours(target) and not non_blocking:
        wait()
    on_host(target).copy_(on_host(source))
    return target


def _to_copy(tensor: Tensor, *, non_blocking: bool = False, **given: Any) -> Tensor:
    """torch's own would ask for pinned memory, which this device does not have."""
    given = {"memory_format": torch.preserve_format} | {k: v for k, v in given.items() if v is not None}
    return torch.empty_like(tensor, **given | {"pin_memory": False}).copy_(tensor, non_blocking)


def _resize(tensor: Tensor, size: Any, *, memory_format: Any = None) -> Tensor:
    if tuple(size) == tensor.shape:
        return tensor
    return _point(tensor, on_host(tensor).clone().resize_(size, memory_format=memory_format))


def _set_storage(tensor: Tensor, storage: Any) -> Tensor:
    size = (storage.nbytes() // tensor.element_size(),)
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, storage, 0, size, (1,))


def _refuse_mixed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name, schema = op._schema.name.partition("::")[2], op._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    for argument in schema:
        if name in _TAKE_HOST_INDICES and argument.name == "indices":
            continue
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        value = given.get(argument.name)
        for each in tree_leaves(value):
            # A kernel takes a 0-dim host tensor as a number, but cannot write to it or find it in a list.
            if isinstance(each, Tensor) and not is_ours(each) and (each.ndim or is_written or each is not value):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but found at least two devices, {NAME}:0 and "
                    f"{each.device}! (argument {argument.name} of {op})"
                )


@contextlib.contextmanager
def _own_generator() -> Iterator[None]:
    of_host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


def _run_on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op.is_view or op is aten.set_.source_Storage_storage_offset or op is aten.set_.source_Tensor:
        return op.redispatch(_CPU_KEY, *args, **kwargs)  # These touch no values.
    _refuse_mixed(op, args, kwargs)
    if op._schema.name.partition("::")[2] in _WAITING_OPS:
        wait()
    pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def down(item: Any) -> Any:
        if isinstance(item, torch.device):
            return torch.device("cpu")
        if not is_ours(item):
            return item
        return pairs.setdefault(id(item), (item, on_host(item)))[1]

    host_args, host_kwargs = tree_map(down, (args, kwargs))
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        result = op(*host_args, **host_kwargs)
    for ours, host in pairs.values():
        if ours.shape != host.shape:  # An `out=` argument that was resized.
            _point(ours, host)
    originals = {id(host): ours for ours, host in pairs.values()}

    def up(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        return originals[id(item)] if id(item) in originals else _adopt(item)

    return tree_map(up, result)


def _autocast_linear(*args: Any) -> Tensor:
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return torch.nn.functional.linear(*(None if each is None else each.to(dtype) for each in args))


def _device_module() -> types.ModuleType:
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        _is_in_bad_fork=lambda: False,
        synchronize=lambda device=None: wait(),
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


def install() -> torch.device:
    """Add the device to this process, and return it."""
    if _libraries:
        return torch.device(NAME, 0)
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module())
    torch.autograd.set_multithreading_enabled(False)  # The device guard is Python's, so backward stays on this thread.
    _libraries.extend([own := torch.library.Library("aten", "IMPL"), rest := torch.library.Library("_", "IMPL")])
    kernels = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "_copy_from": _copy_from}
    kernels |= {"_to_copy": _to_copy, "resize_": _resize, "set_.source_Storage": _set_storage}
    for name, kernel in kernels.items():
        own.impl(name, kernel, "PrivateUse1")
    for op in (aten.convolution.default, aten.convolution_backward.default):  # torch has no generic path for these.
        own.impl(op, lambda *args, op=op: _run_on_host(op, *args), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # So that `module.to()` keeps its parameters, as on CUDA.
        own.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout and not a.is_meta, key)
    rest.fallback(_run_on_host, "PrivateUse1")
    rest.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    own.impl("linear", _autocast_linear, "AutocastPrivateUse1")

    clone = torch.UntypedStorage.clone  # `deepcopy` needs it, and Python cannot give torch an allocator.
    torch.UntypedStorage.clone = lambda s: _storage_over(s._block.host.clone()) if s.device.type == NAME else clone(s)
    torch.serialization.register_package(
        5, lambda storage: None, lambda storage, place: _storage_over(storage) if place.startswith(NAME) else None
    )
    return torch.device(NAME, 0)
