"""Finds the highest rates that a scheduler would have reached, had `replace_scheduler` not dropped it."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_lr.compat import replay
from lightning_lr.control.tops import MOST_STEPS, find_tops, until_it_fails
from lightning_lr.optim.scheduler import ScheduledLR
from lightning_lr.optim.slots import Slot
from lightning_lr.schedules.base import resolve
from lightning_lr.schedules.run import Run
from lightning_lr.schedules.span import Span
from lightning_lr.trainer.rule import Rule

_JUST_MISSED = 0.02  # The steps of a warmup and a decay may pass this far below the rate that both are built on.


def peaks_of(scheduler: Any, steps_in_run: int | None, rule: Rule) -> list[float]:
    """Return the peak of each group of the scheduler's optimizer. Ask for `peak=` if that cannot be found."""
    optimizer = scheduler.optimizer
    own = [Slot(optimizer, (0, index), "lr").peak for index in range(len(optimizer.param_groups))]
    if isinstance(scheduler, ReduceLROnPlateau) and type(scheduler).step is ReduceLROnPlateau.step:
        return own
    tops = replay.declared_tops(scheduler) or _stepped_tops(scheduler, own, steps_in_run)
    if tops is None and rule.peak is None and rule.auto_peak is None:
        raise ValueError(
            f"The highest rate of the module's {type(scheduler).__name__}, which is dropped, cannot be found by "
            f"stepping it. Give the peak that you want, as in peak={max(own) or 0.001:.4g}."
        )
    if tops is None or (max(own) and _brings_its_own_scale(rule, max(tops) / max(own))):
        return own
    return [peak if 0 <= peak - top <= _JUST_MISSED * peak else top for peak, top in zip(own, tops, strict=True)]


def _stepped_tops(scheduler: Any, own: list[float], steps_in_run: int | None) -> list[float] | None:
    with _put_back(scheduler):
        rates = until_it_fails(_rates(scheduler))
        first = list(islice(rates, min(max(steps_in_run or 0, 2), MOST_STEPS)))
        tops = find_tops(chain(first, rates))
    if len(first) < 2:
        return None
    if tops is None and len(first) == steps_in_run:
        # It keeps rising. Its top within the run counts, unless it is still on its way up to the optimizer's rate.
        tops = list(map(max, *first))
        return tops if max(tops) > max(own) else None
    if tops is None or not 0 < max(tops) < math.inf:
        return None
    stands_still = tops == first[0] == first[-1]
    return None if stands_still and may_read_the_trainers_step(scheduler) and tops != own else tops


def may_read_the_trainers_step(scheduler: Any) -> bool:
    """Say whether a scheduler holds the module or the Trainer. Stepping it may then show nothing of its curve."""
    held = list(vars(scheduler).values())
    for function in getattr(scheduler, "lr_lambdas", ()):
        held.append(getattr(function, "__self__", None))
        held += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return any(hasattr(type(each), "global_step") for each in held)


def _rates(scheduler: Any) -> Iterator[list[float]]:
    interval = replay.own_interval(scheduler)
    applies_lr_scale = interval is not None or isinstance(scheduler, ScheduledLR)  # The rule will apply it again.
    for step in count(1):
        groups = scheduler.optimizer.param_groups
        yield [float(group["lr"]) / ((group.get("lr_scale") or 1) if applies_lr_scale else 1) for group in groups]
        if interval == "step" or (interval is None and hasattr(scheduler, "step_update")):
            scheduler.step_update(step)
        elif interval == "epoch":
            scheduler.step(step)
        else:
            scheduler.step()


@contextlib.contextmanager
def _put_back(scheduler: Any) -> Iterator[None]:
    """Undo what stepping does to a scheduler and to its groups."""
    attributes = dict(vars(scheduler))
    settings = [(group, dict(group)) for group in scheduler.optimizer.param_groups]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
    vars(scheduler).update(attributes)
    for group, launched in settings:
        group.update(launched)


def _brings_its_own_scale(rule: Rule, factor: float) -> bool:
    """Say whether the rule's own code scales the rate much as the dropped scheduler did, as another Noam does."""
    if math.isclose(factor, 1, rel_tol=_JUST_MISSED):
        return False
    span = Span.of(Run(interval=rule.interval))
    try:
        curve = resolve(rule.schedule, span)
    except ValueError:
        return False
    rates = until_it_fails(curve.values(tick, [1.0]) for tick in count())
    tops = find_tops(rates) if span.findings.runs_users_code else None
    if not tops or not tops[0]:
        return False
    return abs(math.log(tops[0] / factor)) < abs(math.log(tops[0]))  # It is nearer to that factor than to 1.
