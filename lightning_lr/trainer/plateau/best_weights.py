"""Keeps the best training state of each `Plateau(restore_best=True)`, and puts it back at the right moment."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_lr.optim import snapshot
from lightning_lr.trainer.state import training_state
from lightning_lr.trainer.state.training_state import SavedState, TrainingState
from lightning_lr.upgrades import states

KEY = "lightning_lr_best"


@dataclass
class Best:
    """The training state that earned a reading. It has one shard, or one for each rank, of which we keep our own."""

    monitor: str
    reading: float | None
    shards: list[Any]
    is_due: bool = False  # A stall has asked for it, and it is not back yet.

    def own(self, trainer: Trainer) -> SavedState:
        saved: SavedState = self.shards[trainer.global_rank % len(self.shards)]
        return saved


class BestWeights:
    """Holds one `Best` for each rule, by the rule's key. It outlives a fit, for later checkpoints and a second fit."""

    def __init__(self, loaded: dict[str, Any] | None = None) -> None:
        entries = training_state.from_checkpoint((loaded or {}).get(KEY) or {})
        self._kept: dict[str, Best] = {key: _decode(key, entry) for key, entry in entries.items()}
        self._unclaimed = list(self._kept.values())  # A rule's key may have changed since the checkpoint.
        self._latest: tuple[int, list[Any]] | None = None  # Rules that improve after the same batch share a copy.
        self.restores = 0

    def keep(self, trainer: Trainer, state: TrainingState, key: str, best: Best, batches: int) -> None:
        """Keep the present training state as a rule's best, after that many batches."""
        self._kept.pop(key, None)  # First, so that the host never holds two.
        self._unclaimed = []
        if self._latest is None or self._latest[0] != batches:
            self._latest = None
            self._latest = batches, _only_own(trainer, [state.take()] * _shard_count(trainer))
        best.shards = self._latest[1]
        self._kept[key] = best

    def take_up(self, trainer: Trainer, state: TrainingState, key: str, monitor: str, reading: float | None) -> bool:
        """Find the best of a rule that is resumed. Say whether it is here, and fits these ranks."""
        own = self._kept.pop(key, None)
        fitting = (
            each for each in (own, *self._unclaimed) if each and (each.monitor, each.reading) == (monitor, reading)
        )
        best = own if own and own.is_due else next(fitting, None)  # A new plan does not call a restore off.
        if best is None or len(best.shards) != _shard_count(trainer):
            return False
        self._kept = {other: each for other, each in self._kept.items() if other != monitor}
        self._kept[key] = Best(monitor, reading, _only_own(trainer, best.shards), best.is_due)
        best.is_due = False
        state.adopt(best.own(trainer))
        return True

    def ask_to_restore(self, key: str) -> bool:
        """Mark a rule's best as due. Return False if it has none, or another rule's different best is due already."""
        best = self._kept.get(key)
        if best is None or any(other.is_due and other.shards is not best.shards for other in self._kept.values()):
            return False
        best.is_due = True
        return True

    def restore_if_due(self, trainer: Trainer, state: TrainingState, keys: list[str]) -> bool:
        due = [best for key in keys if (best := self._kept.get(key)) is not None and best.is_due]
        if due:
            state.restore(due[0].own(trainer))
            self._latest = None
            self.restores += 1
        for best in self._kept.values():
            best.is_due = False
        return bool(due)

    def save(self, trainer: Trainer, key: str, checkpoint: dict[str, Any]) -> None:
        """Add a rule's best to a checkpoint. For a sharded model this is a collective call, as saving it is."""
        if (best := self._kept.get(key)) is None:
            return
        own = training_state.for_checkpoint(best.own(trainer), trainer)
        shards = [own] if len(best.shards) == 1 else _gathered(trainer, own)
        entry = {"monitor": best.monitor, "reading": best.reading, "states": shards, "is_due": best.is_due}
        checkpoint.setdefault(KEY, {})[key] = entry


def _decode(key: str, entry: dict[str, Any]) -> Best:
    entry = states.best(key, entry)
    return Best(entry["monitor"], entry["reading"], entry["states"], entry["is_due"])


def _shard_count(trainer: Trainer) -> int:
    return trainer.world_size if snapshot.differs_by_rank(trainer.lightning_module, trainer.optimizers) else 1


def _only_own(trainer: Trainer, shards: list[Any]) -> list[Any]:
    return [each if rank == trainer.global_rank % len(shards) else None for rank, each in enumerate(shards)]


def _gathered(trainer: Trainer, own: Any, depth: int = 4) -> list[Any]:
    """Collect each rank's state on rank zero. It goes tensor by tensor, as what is sent passes through the device."""
    if depth and isinstance(own, dict):  # Down to each tensor's name, all ranks have the same keys.
        parts = {key: _gathered(trainer, inner, depth - 1) for key, inner in own.items()}
        return [{key: part[rank] for key, part in parts.items()} for rank in range(trainer.world_size)]
    everyone: list[Any] = [None] * trainer.world_size
    torch.distributed.gather_object(own, everyone if trainer.is_global_zero else None)
    return everyone
