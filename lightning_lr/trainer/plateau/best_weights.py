"""The snapshots of `Plateau(restore_best=True)`, and their place in a checkpoint."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy

from lightning_lr.optim import snapshot
from lightning_lr.trainer.adapters import other_callbacks

KEY = "lightning_lr_best"


class BestWeights:
    """For each monitor, its best "reading" and the "shards" of that moment's snapshot: one, or one for each rank."""

    def __init__(self, loaded: dict[str, Any] | None = None) -> None:
        self._kept: dict[str, dict[str, Any]] = snapshot.on_host((loaded or {}).get(KEY) or {})

    @staticmethod
    def check_strategy(trainer: Trainer) -> None:
        other_callbacks.refuse_hidden_state(trainer, "Plateau(restore_best=True)")
        if other_callbacks.is_a(trainer.strategy, FSDPStrategy):
            raise ValueError(
                "Plateau(restore_best=True) does not work under FSDPStrategy, which keeps a copy of the weights after "
                "a validation. Use ModelParallelStrategy with fully_shard, or leave restore_best out."
            )

    def keep(self, trainer: Trainer, monitor: str, reading: float | None) -> None:
        self._kept.pop(monitor, None)  # First, so that the host never holds two.
        module, optimizers = trainer.lightning_module, trainer.optimizers
        own, sharded = snapshot.take(module, optimizers), snapshot.differs_by_rank(module, optimizers)
        shards = [own if rank == trainer.global_rank else None for rank in range(trainer.world_size)]
        self._kept[monitor] = {"reading": reading, "shards": shards if sharded else [own]}

    def take_up(self, trainer: Trainer, monitor: str, reading: float | None) -> bool:
        """Call when training starts. Says whether that reading's snapshot is here, and fits these ranks."""
        kept = self._kept.pop(monitor, None)
        ranks = trainer.world_size if snapshot.differs_by_rank(trainer.lightning_module, trainer.optimizers) else 1
        if kept is None or kept["reading"] != reading or len(kept["shards"]) != ranks:
            return False
        shards = [each if rank == trainer.global_rank % ranks else None for rank, each in enumerate(kept["shards"])]
        self._kept[monitor] = {"reading": reading, "shards": shards}
        return True

    def restore(self, trainer: Trainer, monitor: str) -> bool:
        if monitor in self._kept:
            snapshot.restore(self._own(trainer, monitor), trainer.lightning_module, trainer.optimizers)
        return monitor in self._kept

    def _own(self, trainer: Trainer, monitor: str) -> snapshot.Snapshot:
        shards: list[snapshot.Snapshot] = self._kept[monitor]["shards"]
        return shards[trainer.global_rank % len(shards)]

    def save(self, trainer: Trainer, monitor: str, checkpoint: dict[str, Any]) -> None:
        """For a sharded model it is a collective call, as the rest of its checkpoint is."""
        if (kept := self._kept.get(monitor)) is None:
            return
        if len(kept["shards"]) > 1:
            kept = kept | {"shards": _gathered(trainer, self._own(trainer, monitor))}
        checkpoint.setdefault(KEY, {})[monitor] = kept


def _gathered(trainer: Trainer, own: snapshot.Snapshot) -> list[snapshot.Snapshot]:
    """On rank zero. It goes tensor by tensor, since what is sent passes through the device."""
    shards: list[snapshot.Snapshot] = [{} for _ in range(trainer.world_size)]
    for name, entry in own.items():
        entries: list[Any] = [None] * trainer.world_size
        torch.distributed.gather_object(entry, entries if trainer.is_global_zero else None)
        for shard, each in zip(shards, entries, strict=True):
            shard[name] = each
    return shards
