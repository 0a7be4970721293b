"""The second device catches each kind of mix-up when it is planted."""

import pytest
import torch
import torch.distributed as dist

from lightning_lr import ScheduleCallback
from lightning_lr.optim import tensors
from tests.harness import fit, on
from tests.second_device import device, ranks, test_fuzz, trainers
from tests.trainer.recovery.runs import Network


def ones(*shape, **options):
    return torch.ones(*shape, device=device.NAME, **options)


def test_operands_on_two_devices():
    with pytest.raises(RuntimeError, match="two devices"):
        ones(2) + torch.ones(2)


def test_a_wait_in_a_hook_is_blamed_on_its_line():
    reader = on("on_train_batch_end", lambda trainer: trainer.lightning_module.mask[0].item())
    with device.watch() as seen:
        fit(ScheduleCallback(), reader, model=Network(), val=None, max_steps=3, **trainers.options())
    assert sum("test_controls" in place for place in seen.waits) == 3


def test_float64():
    with device.watch(refuse_float64=True), pytest.raises(TypeError, match="float64"):
        ones(2).double()


def test_bytes():
    before = device.live_bytes()
    with device.watch() as seen:
        ones(1000).cpu()
    assert (seen.peak_bytes - before, seen.bytes_to_host, device.live_bytes()) == (4000, 4000, before)


def test_a_generator_that_is_not_put_back():
    with torch.random.fork_rng(devices=[]):
        first = torch.rand(2, device=device.NAME).tolist()
    assert torch.rand(2, device=device.NAME).tolist() != first


def test_a_host_tensor_in_a_collective_call():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        ranks.on_ranks(2, lambda rank: dist.all_reduce(torch.ones(1)))


def test_ranks_in_different_collective_calls():
    with pytest.raises(RuntimeError, match="different collectives"):
        ranks.on_ranks(2, lambda rank: dist.all_reduce(ones(1 + rank)))


def test_the_fuzz_finds_a_restore_that_forgets_the_device(monkeypatch):
    monkeypatch.setattr(tensors, "home_of", lambda saved: None)
    case = test_fuzz.draw(0, 1) | {"extra_state": True, "spoiled": {5}}
    with pytest.raises(RuntimeError, match="same device"):
        test_fuzz.fresh_and_resumed(case, "device", lambda run: [run(0, trainers.options())])
