"""Warnings of a run that does not do what its plan suggests."""

import math

from lightning_lr.control.controller import Controller
from lightning_lr.control.resume import needs_total
from lightning_lr.trainer.messages import Warner

_FAR = 0.1  # As a share of the planned length.


def idle_epoch(epoch: int, tense: str = "will be") -> str:
    return (
        f"The rate {tense} 0 for the whole of epoch {epoch}, so nothing is learnt in it. In a warmup by epochs, "
        "give start_factor; after a schedule's end, give end_factor or a longer length."
    )


def foreseen_idle_epoch(controller: Controller) -> str | None:
    """The two common causes: a warmup by epochs from 0, and a schedule that ends before the run."""
    state, run, end = controller.state, controller.plan.run, controller.curve.length
    if state.hyperparameter != "lr" or state.cooling is not None or not any(controller.peaks):
        return None
    if run.interval == "epoch" and not any(controller.values()):
        return idle_epoch(state.epoch)
    if end is None or run.total is None or end >= run.total or any(controller.values_at(end)):
        return None
    if run.interval == "epoch":
        return idle_epoch(max(math.ceil(end), state.epoch))
    if not run.epoch_sizes:
        return None
    epoch = max(math.ceil(run.epoch_at(math.ceil(end))), state.epoch)
    return idle_epoch(epoch) if run.step_at(epoch + 1) <= run.total else None


def check_end(controller: Controller, tick: float, warn: Warner) -> None:
    state, total, length = controller.state, controller.plan.run.total, controller.curve.length
    if total is not None and needs_total(controller.plan):
        planned, off = total, abs(tick - total)
    elif length is not None:
        planned, off = math.ceil(length), length - tick
    else:
        return
    if off > max(_FAR * planned, 1):
        unit = state.run.interval
        warn.about_length(
            f"The run ends at {unit} {tick:.0f}, but the schedule was planned for {planned} {unit}s. If "
            "the run was not stopped on purpose, pass its real length as total_steps=."
        )
