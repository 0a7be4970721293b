import hashlib
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_lr.optim.tensors import fingerprint

CHUNK = 2**18


@pytest.mark.parametrize("size", [0, 5, CHUNK + 3])
def test_a_fingerprint_keeps_its_value_since_checkpoints_hold_it(size):
    tensor = torch.randn(size, generator=torch.Generator().manual_seed(0))
    bits = tensor.numpy().view("int32").tolist()
    factors = struct.unpack(f"<{CHUNK}q", hashlib.shake_128(b"lightning_lr").digest(8 * CHUNK))
    chunks = [bits[start : start + CHUNK] for start in range(0, size or 1, CHUNK)]
    sums = [sum(bit * (factor | 1) for bit, factor in zip(chunk, factors, strict=False)) for chunk in chunks]
    assert fingerprint(tensor) == [size, hash(tuple((each + 2**63) % 2**64 - 2**63 for each in sums))]


@given(
    st.lists(st.lists(st.integers(-2, 2), min_size=6, max_size=6), min_size=2, max_size=2),
    st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.int8, torch.bool]),
    st.permutations(range(6)),
)
def test_two_tensors_have_the_same_fingerprint_only_if_they_are_equal(rows, dtype, order):
    first, second = torch.tensor(rows).to(dtype)
    for other in (second, first[order], first.clone()):
        assert (fingerprint(first) == fingerprint(other)) == torch.equal(first, other)


def test_whole_chunks_that_change_places_are_noticed():
    tensor = torch.cat([torch.zeros(CHUNK), torch.ones(CHUNK)])
    assert fingerprint(tensor) != fingerprint(tensor.flip(0))
