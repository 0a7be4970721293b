"""Replaces the checksums of release 0.3.0. They were plain sums, and missed values that had changed places."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_lr.optim.tensors import bits_of, fingerprint

_CHUNK = 2**18


def frozen_entry(entry: dict[str, Any], live: Tensor) -> dict[str, Any]:
    """Return the entry of a frozen tensor with a fingerprint. `live` is as the same checkpoint has loaded it."""
    if "checksum" not in entry:
        return entry
    if entry["value"] is not None:
        return {"fingerprint": fingerprint(entry["value"]), "value": entry["value"]}
    is_unchanged = not is_lazy(live) and entry["checksum"] == _plain_sums(live)
    # Otherwise it had changed before it had a copy, and the old numbers match no fingerprint.
    return {"fingerprint": fingerprint(live) if is_unchanged else entry["checksum"], "value": None}


@torch.no_grad()
def _plain_sums(tensor: Tensor) -> list[int]:
    sums: list[int] = []
    for shape, bits in bits_of(tensor):
        chunks = [int(chunk.sum(dtype=torch.int64)) for chunk in torch.split(bits, _CHUNK)]
        sums += [*shape, hash(tuple(chunks))]
    return sums
