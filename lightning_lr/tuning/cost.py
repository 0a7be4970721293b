"""Converts the cost that a user allows into steps."""

import dataclasses
import math

from lightning_lr.control.auto_peak import share_of
from lightning_lr.schedules.base import plain_run
from lightning_lr.schedules.lengths import BUDGET_UNITS, Length, parse
from lightning_lr.schedules.run import UnknownLengthError
from lightning_lr.schedules.span import Span
from lightning_lr.tuning.run_info import RunInfo
from lightning_lr.tuning.rungs import Limits

_AUTO_STEPS = 4000
_LEAST_SHARE = 0.25  # Of the run. It also serves to guess the length of a run from a cost in steps.
_LONGEST_TRIAL, _LONGEST_SHARE = 10_000, 1 / 50  # Under "auto", whichever is more.
_LONGEST_TRIALS_PER_COST = 5
_SHARE_FOR_STEPS = 0.6  # Of the time. The rest is for starting the trials.


def limits_for(cost: Length, run: RunInfo, seconds: float | None) -> Limits:
    """Return what a search may spend in those seconds. It goes by the run's likely length, and not by its limit."""
    run = dataclasses.replace(run, steps=run.likely_steps or run.steps)
    longest = run.steps or math.inf
    if cost != "auto":
        allowed = _in_steps(cost, run)
    elif run.steps is None:
        allowed = _AUTO_STEPS
    else:
        longest = min(longest, max(_LONGEST_TRIAL, _LONGEST_SHARE * run.steps))
        allowed = math.floor(min(max(_AUTO_STEPS, _LEAST_SHARE * run.steps), run.steps))
        allowed = min(allowed, max(_AUTO_STEPS, math.floor(_LONGEST_TRIALS_PER_COST * longest)))
    if seconds is not None and run.seconds_per_step:
        allowed = min(allowed, math.floor(_SHARE_FOR_STEPS * seconds / run.seconds_per_step) + run.cost)
    run_steps = run.steps or round(allowed / _LEAST_SHARE)
    passes = run.steps / run.steps_per_epoch if run.steps and run.steps_per_epoch and not run.likely_steps else 0
    val_batches = tuple(run.val_batches)
    longest = int(min(longest, run_steps))
    return Limits(allowed - run.cost, run_steps, longest, run.steps_per_batch, val_batches, passes, run.validations)


def _in_steps(cost: Length, run: RunInfo) -> int:
    if (share := share_of(cost)) is not None:
        if run.steps is None:
            raise _unknown_length(cost)
        return math.floor(round(share * run.steps, 6))
    size = parse(cost).size
    unit = BUDGET_UNITS.get(parse(cost).unit)
    if unit is not None:
        if not run.per_step.get(unit):
            raise ValueError(
                f'cost={cost!r} is not valid without a budget in {unit}s: give a share of the run ("25%"), steps or '
                "epochs."
            )
        return math.floor(float(size) / run.per_step[unit])
    try:
        return math.floor(Span.of(plain_run(run.steps, run.steps_per_epoch)).exact_ticks(cost))
    except UnknownLengthError:
        raise _unknown_length(cost) from None


def _unknown_length(cost: Length) -> ValueError:
    return ValueError(
        f"cost={cost!r} cannot be converted to steps, since the length of this run is not known. Give it in steps, "
        "such as cost=2000."
    )
