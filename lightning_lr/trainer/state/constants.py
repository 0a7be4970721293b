"""Finds the large buffers that do not change, such as attention masks, so that no step has to copy them."""

from collections.abc import Iterable

from torch import Tensor

from lightning_lr.optim.tensors import bits_of, fingerprint, on_host

LARGE = 4096  # Elements. Watching a smaller buffer costs more than copying it.


class Constants:
    """Keeps one copy of each on the host. At first it takes every large buffer for a constant."""

    def __init__(self) -> None:
        self.values: dict[Tensor, Tensor] = {}
        self._writes: dict[Tensor, object] = {}  # Of the constants.
        self._seen: dict[Tensor, object] | None = None  # Of all large buffers, at the last review.

    def review(self, buffers: Iterable[Tensor]) -> None:
        """Take those for constants that look as they did at the last review. It waits for the device.

        A write through `data` is not counted by torch, so this also compares the sum of the bits, and a sample.
        """
        seen: dict[Tensor, object] = {each: _looks_of(each) for each in buffers if each.numel() > LARGE}
        still = [each for each in seen if self._seen is None or self._seen.get(each) == seen[each]]
        self.values = {each: self.values[each] if each in self.values else on_host(each) for each in still}
        self._writes = {each: _writes_to(each) for each in still}
        self._seen = seen

    def release_written(self) -> dict[Tensor, Tensor]:
        """Give up the constants that have been written to, and return their earlier values. It does not wait."""
        written = [each for each, then in self._writes.items() if _writes_to(each) != then]
        for each in written:
            del self._writes[each]
        return {each: self.values.pop(each) for each in written}

    def forget(self) -> None:
        """Trust no copy, since the weights have been replaced."""
        self.values = {}
        self._writes = {}
        self._seen = {}


def _writes_to(buffer: Tensor) -> tuple[int, int]:
    return buffer.data_ptr(), 0 if buffer.is_inference() else buffer._version


def _looks_of(buffer: Tensor) -> object:
    stride = buffer.numel() // LARGE | 1  # An even one would meet the same few columns in every row.
    sums = [int(bits.sum(dtype=bits.dtype)) for _, bits in bits_of(buffer)]
    return _writes_to(buffer), sums, fingerprint(buffer.detach().flatten()[::stride])
