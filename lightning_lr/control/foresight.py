"""Looks at the values that a rule will give, to find the stretches in which nothing would be learnt."""

import functools
import math

from lightning_lr.control.controller import Controller
from lightning_lr.control.progress import Progress
from lightning_lr.control.tops import MOST_STEPS
from lightning_lr.schedules.run import Run

SAMPLES = 1000
MOST_IDLE = 0.1  # The share of a run's updates that may have a rate of 0.

_START_HIGHER = 'Let it start above 0, as with start_factor, or use interval="step".'
_END_LATER = (
    'Give it the length of the run, in which bare numbers are steps unless interval="epoch", or end it above 0.'
)


def values_at(controller: Controller, position: float) -> list[float] | None:
    """Return the values at a position in the run's unit. Return None where a user's function fails."""
    plan = controller.plan
    if plan.schedule._is_replayed and plan.run.interval == "step":
        position = min(position, controller.progress.step + MOST_STEPS)
    baseline = controller.baseline
    if baseline.interval != plan.run.interval:  # Until a warmup in steps has ended, a budget's curve starts at a step.
        position += baseline.origin - baseline.span.start
    try:
        return controller.values(Progress.at_position(plan.run, position))
    except Exception:  # If the run gets there, it fails again.
        return None


def is_idle_at(controller: Controller, position: float) -> bool:
    """Say whether every group's rate is 0 there, or the scheduler is past the last step that it was made for."""
    plan = controller.plan
    length = controller.baseline.curve.length
    if plan.schedule._is_replayed and length is not None and position >= plan.run.position(length):
        return True
    values = values_at(controller, position)
    return values is not None and not any(values)


def sample_positions(controller: Controller, end: float) -> list[float]:
    """Return evenly spaced positions in what is left of the run."""
    run = controller.plan.run
    start = controller.progress.tick(run.unit)
    positions = [start + (end - start) * index / SAMPLES for index in range(SAMPLES)]
    return positions if run.budget is not None else [math.floor(position) for position in positions]


def idle_samples(controller: Controller, end: float) -> list[bool]:
    """Say of each sample whether it lies in an idle stretch. The one update at which a rise starts is none."""
    run = controller.plan.run
    is_idle = functools.cache(functools.partial(is_idle_at, controller))
    a_step = {"step": 1, "epoch": 0}.get(run.unit, end / SAMPLES)  # What a step takes of a budget is not known.

    def lies_in_a_stretch(position: float) -> bool:
        return is_idle(position) and ((position >= a_step and is_idle(position - a_step)) or is_idle(position + a_step))

    return list(map(lies_in_a_stretch, sample_positions(controller, end)))


def judge_idle(controller: Controller, end: float, idle: list[bool], *, goes_on: bool = False) -> str | None:
    """Refuse idle samples that make up too much of a run. Return a warning if they make up an epoch.

    `goes_on` says that the run is resumed with the length that it had, so that its past counts too.
    """
    plan = controller.plan
    run = controller.plan.run
    left = end - controller.progress.tick(run.unit)
    amount = left * sum(idle) / SAMPLES
    if amount <= 0 or (run.unit == "step" and round(amount) <= 1):
        return None
    first = sample_positions(controller, end)[idle.index(True)]
    cause = (
        f"{plan.schedule!r} is at 0 or past its end for {amount:.0f} of this run's {end:.0f} {run.unit}s, from "
        f"{run.unit} {first:.0f}."
    )
    remedy = _START_HIGHER if first == 0 else _END_LATER
    an_epoch = _epoch_length(run)
    starts_foreign_warmup = plan.is_foreign and run.interval == "epoch" and first == 0 and amount < 1.5 * an_epoch
    if amount > (MOST_IDLE + 1e-9) * (end if goes_on else left) and not starts_foreign_warmup:
        raise ValueError(f"Too many updates would learn nothing: {cause} {remedy}")
    return f"A whole epoch will learn nothing: {cause} {remedy}" if round(amount) >= an_epoch else None


def _epoch_length(run: Run) -> float:
    """Return the length of an epoch in the run's unit, or infinity if that is not known."""
    if run.unit == "epoch":
        return 1
    return run.epoch_sizes[-1][1] if run.unit == "step" and run.epoch_sizes else math.inf


def check_can_be_stepped(controller: Controller, end: float) -> None:
    """Refuse another library's scheduler that fails before the end of the run."""
    plan = controller.plan
    if not plan.schedule._is_replayed or not controller.groups or controller.progress.tick(plan.run.unit) >= end:
        return
    controller.values()  # One that cannot even start says so in its own words.
    last = min(end - 1, controller.progress.step + MOST_STEPS) if plan.run.interval == "step" else end - 1
    try:
        controller.values(Progress.at_position(plan.run, last))
    except Exception as error:
        raise ValueError(
            f"The scheduler {plan.schedule!r} fails within the run's {end:.0f} {plan.run.unit}s, with {error!r}. "
            "Make it as long as the run."
        ) from error


def stays_idle(controller: Controller, position: float) -> bool:
    """Say whether the rate is 0 from a position on, for good, after it has been above 0."""
    if not is_idle_at(controller, position) or not is_idle_at(controller, position + 1):
        return False
    length = controller.baseline.curve.length
    span = max(position, SAMPLES) if length is None else controller.plan.run.position(length) - position
    ahead = sorted({position + math.ceil(max(span, 0) * index / SAMPLES) for index in range(SAMPLES + 1)})
    behind = sorted({math.floor(position * index / SAMPLES) for index in range(SAMPLES)})
    return all(is_idle_at(controller, each) for each in ahead) and not all(is_idle_at(controller, e) for e in behind)
