"""Finds numbers that were probably meant for epochs and would count steps, or the reverse."""

import math
from itertools import count

from lightning_lr.control import foresight
from lightning_lr.control.controller import Controller
from lightning_lr.control.tops import MOST_STEPS, until_it_fails

SAY_THE_INTERVAL = 'If its numbers are epochs, pass interval="epoch". If they are steps, pass interval="step".'

_LONGEST_WARMUP = 10  # Epochs. A bare number up to this may well mean epochs, also in a short test run.
_FAR_BEYOND = 10  # Times the run.
_FEWEST_STEPS_MEANT = 100  # A bare number below this may well mean epochs, however short the run is.

_DEAD = 1e-2  # A share of the highest rate, at which little is learnt.
_GONE = 1e-4
_UNDERFLOWING = 1e-30
_FEWEST_DEAD_STEPS = 20
_OPEN_RUN = 200  # The steps that are looked at where the run has no known end, if two epochs are fewer.
_SMALLEST_EPOCH = 20  # Steps. In a smaller one, the two readings are too alike to tell apart.
_FEWEST_EPOCHS = 3  # With fewer, a number may match the run's by chance.
_MANY_EPOCHS = 10  # With so many, a match is no chance even where the epochs are small.
_MOST_EPOCHS_MEANT = 500  # Nobody waits more epochs than this for the first fall, unless the run has them.


def meant_for_steps(controller: Controller, steps: int | None, epochs: int | None) -> str | None:
    """Return why a schedule that counts epochs seems to be written in steps, or None if it does not."""
    if epochs is None or not controller.groups:
        return None
    findings = controller.baseline.span.findings
    longest_warmup = max(epochs, _LONGEST_WARMUP)
    warmup = max(findings.warmup_counts, default=0)
    shortest = min(findings.counts, default=0)
    if warmup > longest_warmup:
        cause = f"its warmup would take {warmup:g} epochs"
    elif shortest >= max(_FAR_BEYOND * epochs, _FEWEST_STEPS_MEANT):
        cause = f"its shortest length would be {shortest:g} epochs"
    elif controller.plan.schedule._is_replayed and _rises_beyond(controller, longest_warmup):
        cause = f"it would still be warming up after {longest_warmup} epochs"
    elif controller.plan.is_foreign and steps is not None and _would_end_with(controller, steps, epochs):
        cause = f"its fall would take {steps} epochs"
    else:
        return None
    remedy = "" if controller.plan.is_foreign else ' Or give each number its unit, as in "500 steps" or "20ep".'
    return (
        f"{controller.plan.schedule!r} counts epochs here, so {cause}, and the run has {epochs}. "
        f'If its numbers are steps, pass interval="step".{remedy}'
    )


def _rises_beyond(controller: Controller, epochs: int) -> bool:
    """Say whether the rate starts low, and rises in each of twice as many epochs."""
    rates = until_it_fails(controller.baseline.at(epoch) for epoch in count())
    highest = [max(each) for _, each in zip(range(2 * epochs + 1), rates, strict=False)]
    starts_low = len(highest) > 2 * epochs and highest[0] < max(controller.baseline.real_peaks) / 2
    return starts_low and all(highest[epoch] < highest[epoch + 1] for epoch in range(2 * epochs))


def _would_end_with(controller: Controller, steps: int, epochs: int) -> bool:
    """Say whether a curve falls steadily until the tick that is the run's last step, and no further."""
    if epochs < _FEWEST_EPOCHS or not max(_FAR_BEYOND * epochs, _FEWEST_STEPS_MEANT) <= steps <= MOST_STEPS:
        return False
    rates = until_it_fails(controller.baseline.at(round(steps * share)) for share in (0.5, 0.9, 0.97, 1, 1.03))
    if len(highest := list(map(max, rates))) < 5:
        return False
    halfway, late, later, last, beyond = highest
    return halfway > late > later > last and last <= beyond


def meant_for_epochs(controller: Controller, steps: int | None, epochs: int | None) -> str | None:
    """Return why a schedule that counts steps seems to be written in epochs, or None if it does not."""
    run = controller.plan.run
    findings = controller.baseline.span.findings
    epoch_size = run.epoch_sizes[-1][1] if run.epoch_sizes else None
    if not (findings.counts or findings.runs_users_code) or not controller.groups:
        return None
    end = max(2 * (epoch_size or 0), _OPEN_RUN) if steps is None else steps
    shares = _shares_of_the_top(controller, end, epochs or 0)
    if not shares:
        return None
    cause = None if _ends_at_zero(shares) else _dies(shares, end, epochs or 0)
    if cause is None and epochs is not None:
        cause = _is_over_at_once(controller, shares, epochs, epoch_size)
    if cause is None:
        return None
    return f"{controller.plan.schedule!r} counts steps here, so {cause}. {SAY_THE_INTERVAL}"


def _shares_of_the_top(controller: Controller, end: int, epochs: int) -> dict[int, float]:
    """Return the rate as a share of its highest, at many steps. The early ones lie close together."""
    steps = set(range(min(2 * epochs + 1, 2 * foresight.SAMPLES)))
    steps |= {int(1.05**power) for power in range(math.ceil(math.log(end + 1, 1.05)))}
    steps |= {0, end - 1, *(end * index // foresight.SAMPLES for index in range(foresight.SAMPLES))}
    rates = {step: foresight.values_at(controller, step) for step in sorted(steps) if 0 <= step < end}
    highest = {step: max(values) for step, values in rates.items() if values}
    top = max(highest.values(), default=0)
    return {step: rate / top for step, rate in highest.items()} if top else {}


def _ends_at_zero(shares: dict[int, float]) -> bool:
    """Say whether the curve comes to an end at 0. One that shrinks until it underflows does not."""
    last_two = list(shares.values())[-2:]
    return not any(last_two) and not any(0 < share < _UNDERFLOWING for share in shares.values())


def _dies(shares: dict[int, float], end: int, epochs: int) -> str | None:
    top = _first_top(shares)
    first_fall = next((step for step, share in shares.items() if step > top and share < 1 - 1e-9), 0)
    if first_fall > max(epochs, _MOST_EPOCHS_MEANT):
        return None
    last_alive = max(step for step, share in shares.items() if share >= _DEAD)
    last_share = shares[max(shares)]
    halfway = next(share for step, share in shares.items() if step >= max(shares) / 2)
    keeps_collapsing = last_share < _GONE and last_share <= halfway / 10  # A power of the step falls more slowly.
    if not keeps_collapsing or end - last_alive <= max(end / 2, _FEWEST_DEAD_STEPS):
        return None
    return (
        f"the rate would be under {_DEAD:.0%} of its peak after step {last_alive}, and fall to {last_share:.1g} of it"
    )


def _is_over_at_once(controller: Controller, shares: dict[int, float], epochs: int, size: int | None) -> str | None:
    """Describe a curve that has made its fall after about as many steps as the run has epochs."""
    low = _first_low(shares)
    if low is None:
        return None
    has_large_epochs = size is not None and size >= _SMALLEST_EPOCH
    is_cyclic = controller.baseline.curve.tops is not None or not controller.plan.is_foreign
    rises_again = any(share > (1 + shares[low]) / 2 for step, share in shares.items() if step > low)
    if rises_again and is_cyclic and _first_top(shares) > 0:  # Cycles that begin with a rise are usual by the step.
        return None
    matches_the_epochs = abs(low - epochs) <= 1 and epochs >= _FEWEST_EPOCHS
    if _ends_at_zero(shares):  # Where the run's length is known, that is refused as idle.
        is_over = matches_the_epochs and size is None
    elif not has_large_epochs:
        is_over = matches_the_epochs and (size is None or epochs >= _MANY_EPOCHS)
    elif rises_again:
        is_over = matches_the_epochs or (low <= epochs and _first_top(shares) == 0)
    else:
        counts = controller.baseline.span.findings.counts
        counts_fit = bool(counts) and max(counts) <= epochs  # As where a floor ends the fall.
        is_over = low <= max(2 * epochs, max(shares) // 10 if counts_fit else 0)
    return f"the rate would reach its lowest at step {low}, in a run of {epochs} epochs" if is_over else None


def _first_top(shares: dict[int, float]) -> int:
    return next(step for step, share in shares.items() if share > 1 - 1e-6)


def _first_low(shares: dict[int, float]) -> int | None:
    """Return the step at which the first fall to half or less ends, for good or until a restart."""
    top = _first_top(shares)
    low = top
    for step, share in shares.items():
        if step > top and share < shares[low] * (1 - 1e-6) - 1e-12:
            low = step
        elif step > top and shares[low] <= 0.5 and share > shares[low] * (1 + 1e-6) + 1e-12:
            break
    return low if shares[low] <= 0.5 else None
