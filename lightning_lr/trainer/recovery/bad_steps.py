"""Writes the first few bad batches to files, so that a fault can be reproduced."""

import copy
import posixpath

import fsspec
import torch
from lightning.pytorch import Trainer

from lightning_lr.optim.tensors import mapped
from lightning_lr.trainer.recovery.batches import KeptBatch
from lightning_lr.trainer.recovery.evidence import Evidence
from lightning_lr.trainer.recovery.options import RecoveryOptions
from lightning_lr.trainer.reporter import say, warn_on_this_rank
from lightning_lr.trainer.state import random_state

FILES_WRITTEN = 5  # For skips, and as many for rewinds.


def write(
    trainer: Trainer, options: RecoveryOptions, kind: str, count: int, batch: KeptBatch | None, evidence: Evidence
) -> None:
    """Write a batch on the rank that had it. A failure is a warning, since it must not end the run being saved."""
    folder = options.save_bad_steps
    if folder is None or batch is None or count > FILES_WRITTEN or evidence.rank != trainer.global_rank:
        return
    path = posixpath.join(folder, f"{kind}-step={batch.step}-rank={evidence.rank}.pt")
    contents = evidence._asdict() | {
        "global_step": batch.step,
        "batch": mapped(batch.fresh_data(), lambda tensor: tensor.cpu(), copy.copy),
        "random_state": random_state.as_plain_values(batch.random_state),
    }
    try:
        with fsspec.open(path, "wb") as file:
            torch.save(contents, file)
    except Exception as error:
        warn_on_this_rank(f"The bad batch could not be written to {path}: {error}")
    else:
        say(f"Wrote the batch to {path}")
