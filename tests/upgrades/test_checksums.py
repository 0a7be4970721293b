import torch

from lightning_lr.optim.tensors import fingerprint
from lightning_lr.upgrades.checksums import frozen_entry

ONE = 0x3F800000  # The bits of 1.0.
SAVED = torch.tensor([1.0, 1, 0, 0])
OLD = {"checksum": [4, hash((2 * ONE,))], "value": None}


def test_a_tensor_that_the_checkpoint_holds_counts_as_unchanged():
    assert frozen_entry(OLD, SAVED) == {"fingerprint": fingerprint(SAVED), "value": None}


def test_one_that_had_changed_does_not():
    assert frozen_entry(OLD, SAVED * 2)["fingerprint"] != fingerprint(SAVED * 2)


def test_a_saved_value_decides_though_the_sums_are_equal():
    assert frozen_entry(OLD | {"value": SAVED}, SAVED.flip(0))["fingerprint"] == fingerprint(SAVED)
