"""The rates that a user means, from the run as it really went. It shares no code with the package."""

import math
from fractions import Fraction


def step_of(epochs, sizes):
    whole = min(int(epochs), len(sizes) - 1)
    return sum(sizes[:whole]) + (epochs - whole) * sizes[whole]


def epochs_at(step, sizes):
    epoch = 0
    while epoch < len(sizes) - 1 and step >= sizes[epoch]:
        step, epoch = step - sizes[epoch], epoch + 1
    return epoch + Fraction(step, sizes[epoch])


def ticks(length, by_epoch, total, sizes):
    """A length in the clock's unit, to the nearest tick, halves upwards."""
    number, unit = length
    exact = {"": number, "%": Fraction(number * total, 100), "ep": number if by_epoch else step_of(number, sizes)}[unit]
    return math.floor(exact + Fraction(1, 2))


def warmup_of(rule, total, sizes):
    """By epoch, a warmup from 0 that would round to nothing keeps its exact length."""
    (number, unit), by_epoch = rule["warmup"], rule["interval"] == "epoch"
    exact = Fraction(number * total, 100) if by_epoch and unit == "%" and not rule["start"] else 0
    return ticks(rule["warmup"], by_epoch, total, sizes) or exact


def share(rule, tick, total, sizes, step):
    by_epoch, warmup, start = rule["interval"] == "epoch", warmup_of(rule, total, sizes), rule["start"]
    if by_epoch and not start and tick < warmup:  # It rises step by step.
        tick = min(epochs_at(step, sizes), warmup)
    if tick < warmup:
        return start + (1 - start) * tick / warmup
    gone = (tick - warmup) / (total - warmup if total > warmup else 1)
    epochs_gone = tick - warmup if by_epoch else epochs_at(tick, sizes) - epochs_at(warmup, sizes)
    return {
        "Constant": 1,
        "Linear": 1 - gone,
        "Cosine": (1 + math.cos(math.pi * gone)) / 2,
        "Exponential": 0.9 ** (tick - warmup),
        "Step": 0.5 ** math.floor(epochs_gone),
    }[rule["curve"]]


def expected_rates(rule, trace, sizes, planned_epochs=None):
    """`trace` lists ("update", epoch) and ("reading", value), in order.

    `sizes` holds the updates in each epoch, the last of them as if no limit had cut it short. `planned_epochs` is
    for a run whose real number of epochs could not be known.
    """
    by_epoch, epochs = rule["interval"] == "epoch", [entry[1] for entry in trace if entry[0] == "update"]
    total = (planned_epochs or epochs[-1] + 1) if by_epoch else len(epochs)
    warmup = warmup_of(rule, total, sizes)
    rates, best, bad, scale, held_scale, epoch = [], math.inf, 0, 1.0, 1.0, -1
    for kind, *details in trace:
        if kind == "update":
            if details[0] != epoch or not by_epoch:
                epoch, held_scale = details[0], scale
            rates.append(held_scale * share(rule, epoch if by_epoch else len(rates), total, sizes, len(rates)))
        elif rule["patience"] is not None:
            (value,) = details
            # A reading counts once an update beyond the warmup has been made.
            if warmup and (epoch < warmup if by_epoch else len(rates) <= warmup):
                continue
            best, bad = (value, 0) if value < best else (best, bad + 1)
            if bad > rule["patience"]:
                scale, bad = scale / 2, 0
    return rates
