"""Puts a Trainer on the second device, or on the CPU for comparison."""

import importlib
from typing import Any

import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from tests.second_device.device import NAME, install
from tests.second_device.ranks import BACKEND


def environment(package: str = "lightning.pytorch") -> Any:
    """Return Lightning's default cluster environment, for the rank that this thread is."""
    rank = dist.get_rank()

    class OfThread(importlib.import_module(f"{package}.plugins.environments").LightningEnvironment):
        creates_processes_externally = True

        def local_rank(self) -> int:
            return rank

    return OfThread()


def options(ddp: dict | None = None, precision: str | None = None, package: str = "lightning.pytorch") -> dict:
    """Return the arguments that put a Trainer on the device. Within `on_ranks`, give `DDPStrategy`'s as `ddp`."""
    device, pl = install(), importlib.import_module(package)

    class SecondAccelerator(pl.accelerators.Accelerator):
        setup_device = teardown = lambda self, *args: None
        parse_devices = staticmethod(lambda devices: devices if isinstance(devices, int) else len(devices))
        get_parallel_devices = staticmethod(lambda devices: [device] * devices)
        auto_device_count = staticmethod(lambda: 1)
        is_available = staticmethod(lambda: True)
        name = staticmethod(lambda: NAME)

    class SecondDDP(pl.strategies.DDPStrategy):
        def determine_ddp_device_ids(self) -> None:  # With ids, Lightning would open a CUDA stream.
            return None

        def _register_ddp_hooks(self) -> None:  # Lightning registers these on CUDA only.
            if self._ddp_comm_hook is not None:
                self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)

    plugins = [pl.plugins.MixedPrecision(precision, NAME)] if precision else []
    own = {"accelerator": SecondAccelerator(), "plugins": plugins}
    if ddp is None:
        return own | {"strategy": pl.strategies.SingleDeviceStrategy(device), "devices": 1}
    strategy = SecondDDP(cluster_environment=environment(package), process_group_backend=BACKEND, **ddp)
    return own | {"strategy": strategy, "devices": dist.get_world_size()}


def on_cpu_ranks(**ddp: Any) -> dict:
    """Return the arguments for DDP on the CPU, within `on_ranks(..., backend="gloo")`."""
    return {"strategy": DDPStrategy(cluster_environment=environment(), **ddp), "devices": dist.get_world_size()}
