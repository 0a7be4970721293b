"""Counts and reports skipped updates, and stops a run whose data stays bad."""

import math

from lightning.pytorch import Trainer

from lightning_lr.control.history import where
from lightning_lr.trainer.fit.fit import Fit
from lightning_lr.trainer.recovery.evidence import Evidence
from lightning_lr.trainer.reporter import announce, warn

MOST_IN_A_ROW = 500

_ANNOUNCED = 5  # After those, the 10th, the 100th and so on.
_WARNED_AT = (25, 100, 250)  # Skips in a row.


def record(fit: Fit, count: int, reason: str | None, evidence: Evidence) -> None:
    """Record the skip with that number in every rule on the rate."""
    rules = [rule.controller for rule in fit.rules_on_rate]
    for controller in rules:
        controller.count_skip(count)
    events = [controller.record("skip", count=count, reason=reason, **evidence._asdict()) for controller in rules]
    if count <= _ANNOUNCED or math.log10(count).is_integer():
        announce(events[0])
    fit.log.refresh()


def check_streak(trainer: Trainer, in_a_row: int, evidence: Evidence) -> None:
    """Warn of a long row of skips that the weights are not to blame for, and stop the run at the limit."""
    if in_a_row >= MOST_IN_A_ROW:
        raise RuntimeError(
            f"The data is bad: {in_a_row} updates in a row had to be skipped, which is the limit."
            f"{where(evidence._asdict())} The weights are those from before these batches, and the rate was not "
            "lowered for them. Check the data and the loss. DivergenceRecovery(save_bad_steps=folder) writes the first "
            "bad batches."
        )
    if in_a_row in _WARNED_AT:
        warn(
            trainer,
            f"The model has learnt nothing for {in_a_row} steps, because every batch was bad."
            f"{where(evidence._asdict())} Check the data. The run stops after {MOST_IN_A_ROW - in_a_row} more in a "
            "row. If the loss has grown on purpose, pass skip_outliers=False.",
        )
