"""Ranks on the second device. They are threads of this process, joined by real gloo over loopback.

They share the global random generators, so give them models and data that draw no random numbers.
"""

import contextlib
import datetime
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import _replace_dunder_methods
from lightning.pytorch.trainer.connectors import data_connector
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tests.second_device.device import NAME, install, is_ours, on_host, wait, watches

BACKEND = "secondccl"
_LOADER_LOCK = threading.RLock()


class DeviceOnlyGroup(dist.ProcessGroup):
    """Runs collectives over gloo, and refuses host tensors as NCCL does."""

    def __init__(self, store: Any, rank: int, size: int, timeout: Any) -> None:
        super().__init__(rank, size)
        settings = dist.ProcessGroupGloo._Options()
        settings._devices, settings._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], timeout
        self._gloo, self._name = dist.ProcessGroupGloo(store, rank, size, settings), ""
        self._store, self._calls, self._timeout = store, 0, timeout

    _device_types = property(lambda self: [torch.device(NAME)])  # Where torch puts pickled objects.
    group_name = property(lambda self: self._name)

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getBackendName(self) -> str:
        return BACKEND

    def _run(self, name: str, *args: Any, **kwargs: Any) -> Any:
        args = (*args, *kwargs.values())
        if any(isinstance(each, Tensor) and not is_ours(each) for each in tree_leaves(args)):
            raise RuntimeError(f"No backend type associated with device type cpu (in {name})")
        for each in watches if self.rank() == 0 else ():
            each.collectives.append(name)
        sent = [(*each.shape, each.dtype) for each in tree_leaves(args) if is_ours(each)]
        self._refuse_mismatch(f"{name}{sent[-1:]}")
        getattr(self._gloo, name)(*tree_map(on_host, args)).wait()
        future: Any = torch.futures.Future()
        future.set_result(args[0] if args and isinstance(args[0], list) else [])
        return torch._C._distributed_c10d._create_work_from_future(future)

    def _refuse_mismatch(self, call: str) -> None:
        """Raise if the ranks make different calls. NCCL would hang, or add up unrelated numbers."""
        self._calls += 1
        self._store.set(f"call/{self._calls}/{self.rank()}", call)
        keys = [f"call/{self._calls}/{rank}" for rank in range(self.size())]
        self._store.wait(keys, self._timeout)
        if len(set(calls := [self._store.get(key).decode() for key in keys])) > 1:
            raise RuntimeError(f"The ranks are in different collectives: {calls}")

    def barrier(self, opts: Any = None) -> Any:
        wait()
        return self._run("barrier")


for _name in ("allreduce", "broadcast", "allgather", "gather", "scatter", "reduce"):
    setattr(DeviceOnlyGroup, _name, lambda self, *args, _name=_name, **kwargs: self._run(_name, *args, **kwargs))


@contextlib.contextmanager
def _one_rank_at_a_time(*args: Any) -> Iterator[None]:
    """Lightning patches the class `DataLoader` while it asks for a loader, which two threads cannot do at once."""
    with _LOADER_LOCK, _replace_dunder_methods(*args):
        yield


@mock.patch.object(data_connector, "_replace_dunder_methods", _one_rank_at_a_time)
def on_ranks(size: int, function: Callable[[int], Any], backend: str = BACKEND, seconds: float = 20) -> list[Any]:
    """Call `function(rank)` in one thread for each rank. Return the results, or raise the first error."""
    from torch.testing._internal.distributed.multi_threaded_pg import ThreadLocalWorld

    install()
    if not hasattr(dist.Backend, BACKEND.upper()):
        dist.Backend.register_backend(BACKEND, DeviceOnlyGroup, devices=[NAME])
    c10d, store, results, errors = dist.distributed_c10d, dist.HashStore(), [None] * size, []

    def run(rank: int) -> None:
        torch.autograd.set_multithreading_enabled(False)
        try:
            timeout = datetime.timedelta(seconds=seconds)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
            results[rank] = function(rank)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    world, c10d._world, hook = c10d._world, ThreadLocalWorld(), sys.excepthook
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    try:
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
    finally:
        torch._C._distributed_c10d._set_thread_isolation_mode(False)
        c10d._world, sys.excepthook = world, hook
    if errors:
        raise errors[0]
    return results
