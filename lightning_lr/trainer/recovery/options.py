"""The checked arguments of `DivergenceRecovery`."""

from typing import NamedTuple


class RecoveryOptions(NamedTuple):
    factor: float
    max_rewinds: int
    skip_outliers: bool
    snapshot_every: int | None
    rewind_on_loss: bool | None
    save_bad_steps: str | None
