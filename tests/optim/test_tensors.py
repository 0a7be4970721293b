import pytest
import torch

from lightning_lr.optim.tensors import checksum


@pytest.mark.parametrize("size", [0, 5, 2**18, 2**19 + 3])
def test_a_checksum_keeps_its_value_since_checkpoints_hold_it(size):
    tensor = torch.randn(size, generator=torch.Generator().manual_seed(0))
    bits = tensor.numpy().view("int32").tolist()
    sums = [sum(bits[start : start + 2**18]) for start in range(0, size or 1, 2**18)]
    assert checksum(tensor) == [size, hash(tuple(sums))]
