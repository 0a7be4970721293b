"""Keeps frozen and lazy weights out of the snapshots, and yet lets them go back if they change."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_lr.optim.tensors import fingerprint, local, on_host
from lightning_lr.upgrades import checksums

Entry = dict[str, Any]
"""The "fingerprint" of a tensor at some moment, and its "value" on the host or None.

Snapshots share an entry while the tensor stays the same, so a value that is filled in later reaches them all.
"""

_COPIED_IN_ADVANCE = 2  # Times the size of the trained weights. That covers a teacher as large as its student.


class FrozenWeights:
    """Knows the frozen tensors of one module by their fingerprints, and copies only those that may change."""

    def __init__(self) -> None:
        self._latest: dict[str, Entry] = {}
        self._first_known: dict[str, Tensor] = {}  # Of those that changed before they had a copy.
        self._waiting: dict[str, Tensor] = {}  # The tensors whose latest entry has no value.

    def entries(self, frozen: dict[str, Tensor], trained: Iterable[Tensor]) -> dict[str, Entry]:
        """Return an entry for the present value of each frozen or lazy tensor."""
        if not self._latest:
            self._latest = {
                name: {"fingerprint": _fingerprint(tensor), "value": None} for name, tensor in frozen.items()
            }
            self._waiting = dict(frozen)
            self._copy_likely_teachers(list(trained))
            return dict(self._latest)
        for name, tensor in frozen.items():
            latest = self._latest.get(name)
            now = _fingerprint(tensor)
            if latest is None or latest["fingerprint"] != now:
                self._latest[name] = {"fingerprint": now, "value": None if now is None else on_host(tensor)}
                if self._waiting.pop(name, None) is not None:
                    self._first_known[name] = self._latest[name]["value"]
        return {name: self._latest[name] for name in frozen}

    def _copy_likely_teachers(self, trained: list[Tensor]) -> None:
        shapes = {each.shape for each in trained}
        room = _COPIED_IN_ADVANCE * sum(map(_size, trained))
        ready = {name: tensor for name, tensor in self._waiting.items() if not is_lazy(tensor)}
        for name in sorted(ready, key=lambda name: (ready[name].shape not in shapes, _size(ready[name]))):
            if (room := room - _size(ready[name])) >= 0:
                self._copy(name)

    def _copy(self, name: str) -> None:
        tensor = self._waiting[name]
        entry = self._latest[name]
        if entry["fingerprint"] in (None, now := _fingerprint(tensor)):
            entry.update(fingerprint=now, value=on_host(self._waiting.pop(name)))

    def readiness(self) -> list[bool]:
        """Return flags that change when a tensor without a copy is unfrozen, or gets its first value."""
        return [tensor.requires_grad and not is_lazy(tensor) for tensor in self._waiting.values()]

    def copy_before_training(self, names: set[str]) -> None:
        """Copy the tensors that are about to be trained for the first time."""
        for name in names & self._waiting.keys():
            self._copy(name)

    def share(self, entries: dict[str, Entry], live: dict[str, Tensor]) -> None:
        """Join the entries of a loaded snapshot with ours, where they stand for the same value."""
        for name in entries.keys() & live.keys():
            entries[name] = checksums.frozen_entry(entries[name], live[name])
            if name in self._latest and self._latest[name]["fingerprint"] == entries[name]["fingerprint"]:
                entries[name] = self._latest[name]

    def value_for(self, name: str, entry: Entry, tensor: Tensor) -> tuple[Tensor | None, bool]:
        """Return the value to put back, or None to leave the tensor alone, and whether that result is exact."""
        if entry["fingerprint"] is None:  # It was lazy, and had no value to go back to.
            return self._first_known.get(name), True
        if entry["fingerprint"] == _fingerprint(tensor):
            return None, True
        return (self._first_known.get(name), False) if entry["value"] is None else (entry["value"], True)


def without_unchanged_values(entries: dict[str, Entry], live: dict[str, Tensor]) -> dict[str, Entry]:
    """Return entries for a checkpoint, which already holds every value that has not changed."""
    unchanged = [
        name for name in entries.keys() & live.keys() if entries[name].get("fingerprint") == _fingerprint(live[name])
    ]
    return entries | {name: entries[name] | {"value": None} for name in unchanged}


def _fingerprint(tensor: Tensor) -> list[int] | None:
    return None if is_lazy(tensor) else fingerprint(tensor)


def _size(tensor: Tensor) -> int:
    return local(tensor.detach()).numel() * tensor.element_size()
