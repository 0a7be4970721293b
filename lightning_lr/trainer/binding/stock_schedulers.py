"""Deals with a scheduler that the module returns, or that a checkpoint was saved with."""

import contextlib
import math
import warnings
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler

from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.fields import Fields
from lightning_lr.control.history import Event
from lightning_lr.control.plateau import Readings
from lightning_lr.optim.engine import Engine
from lightning_lr.optim.scheduler import ScheduledLR
from lightning_lr.optim.slots import Slot
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.messages import Warner, say
from lightning_lr.trainer.rule import Rule

_STEPS_TRIED = 20_000


def refuse_or_replace(trainer: Trainer, optimizers: list[Optimizer], rule: Rule) -> None:
    replace = rule.replace_scheduler
    deepspeed = getattr(trainer.strategy, "config", None)
    if isinstance(deepspeed, dict) and deepspeed.get("scheduler"):
        raise ValueError(
            f"The DeepSpeed config has a scheduler ({deepspeed['scheduler'].get('type')}), which would fight "
            'ScheduleCallback for the rate. Remove "scheduler" from that config.'
        )
    for config in trainer.lr_scheduler_configs:
        scheduler: Any = config.scheduler
        index = other_callbacks.index_of(trainer, scheduler.optimizer)
        if index is None or trainer.optimizers[index] not in optimizers:
            continue
        config.reduce_on_plateau &= not replace  # Lightning would insist on its metric.
        if vars(scheduler).get("step") is _do_nothing:
            continue
        if not replace:
            raise ValueError(
                f"The scheduler {type(scheduler).__name__} already sets this optimizer's rate, and would fight "
                "ScheduleCallback for it. Pass replace_scheduler=True to drop it, or return only the optimizer from "
                "configure_optimizers."
            )
        state = scheduler.state_dict()
        top = _highest_rate(scheduler, trainer.max_steps) if rule.peak is None else None
        peak = max(_restore_peaks(scheduler))
        _disable(scheduler, state)
        if top is not None and not peak / 2 <= top <= 1.01 * peak:
            Warner(trainer)(
                f"The dropped {type(scheduler).__name__} would have reached a rate of {top:.4g}, but the peak is now "
                f"the optimizer's own {peak:.4g}. To train at its rate, pass peak={top:.4g}."
            )
        say(f"The module's {type(scheduler).__name__} is dropped. The optimizer's peak is {peak:.4g}.")


def _highest_rate(scheduler: Any, max_steps: int) -> float | None:
    """Step a scheduler that is about to be dropped, to find its highest rate. Return None if that stays unknown."""
    groups = scheduler.optimizer.param_groups
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ScheduledLR):
        return None
    attributes, settings, rates = dict(vars(scheduler)), [dict(group) for group in groups], []
    with contextlib.suppress(Exception), warnings.catch_warnings():  # It may need a metric, or have an end.
        warnings.simplefilter("ignore")
        top = 0.0
        for _ in range(_STEPS_TRIED):
            rates.append(max(float(group["lr"]) for group in groups))
            if rates[-1] < (top := max(top, rates[-1])) / 2:
                break
            scheduler.step()
    vars(scheduler).update(attributes)
    for group, launched in zip(groups, settings, strict=True):
        group.update(launched)
    if len(rates) < 2 or not any(rates):
        return None
    if rates[-1] <= rates[-2]:
        return max(rates)
    # It is still rising, so its top is unknown. What it reaches within the run counts only if that is above its base.
    top = max(rates[: max_steps or 1])
    return top if top > max(float(group.get("initial_lr", 0)) for group in groups) else None


def _restore_peaks(scheduler: Any) -> list[float]:
    """Put every group back to its peak. A group that no rule owns would stay at the start of the dropped warmup."""
    optimizer, peaks = scheduler.optimizer, []
    for index, group in enumerate(optimizer.param_groups):
        if isinstance(scheduler, CyclicLR):
            group["initial_lr"] = scheduler.max_lrs[index]
        peaks.append(Slot(optimizer, (0, index), "lr").peak)
        group["lr"] = group["lr"].fill_(peaks[-1]) if isinstance(group["lr"], Tensor) else peaks[-1]
        if "max_momentum" in group:
            group.update({key: optimizer.defaults[key] for key in ("momentum", "betas") if key in optimizer.defaults})
    return peaks


def _disable(scheduler: Any, state: dict[str, Any]) -> None:
    """Make a scheduler do nothing. It stays in place, since the module may step it and ask it for the rate."""
    rates = partial(_rates_of, scheduler.optimizer)
    vars(scheduler).update(dict.fromkeys(("step", "step_update", "load_state_dict"), _do_nothing))
    vars(scheduler).update(get_last_lr=rates, get_lr=rates, state_dict=partial(dict, state))
    if isinstance(scheduler, ScheduledLR):
        scheduler._counter.watching = False


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _rates_of(optimizer: Optimizer) -> list[Any]:
    return [group["lr"] for group in optimizer.param_groups]


def take_over_plateau(engine: Engine, saved_schedulers: list[Any]) -> Event | None:
    """Continue a checkpoint's `ReduceLROnPlateau`. Its cuts are read off the rate that the optimizer has loaded."""
    controller, held = engine.controller, engine.binding.read()
    found = [
        state for state in saved_schedulers if isinstance(state, dict) and {"best", "num_bad_epochs"} <= state.keys()
    ]
    if controller.plan.plateau is None or not found or not held:
        return None
    stock = next((state for state in found if held[0] in state.get("_last_lr", ())), found[0])
    uncut = controller.values()
    highest = uncut.index(max(uncut))
    scale = held[highest] / uncut[highest] if 0 < held[highest] < uncut[highest] * (1 - 1e-6) else 1.0
    controller.adjust(PlateauCuts(scale))
    readings = Readings(num_cuts=round(math.log(scale, controller.plan.plateau.factor)))
    best, fields = float(stock["best"]), Fields(stock, "lr_schedulers")
    if math.isfinite(best) and stock.get("mode") == controller.plan.plateau.mode:
        bad, resting = (fields.count(key) if key in fields else 0 for key in ("num_bad_epochs", "cooldown_counter"))
        readings = Readings(best, bad, resting, count=1, num_cuts=readings.num_cuts)
    controller.set_readings(readings)
    details = {"best": readings.best, "waited": readings.num_bad_readings}
    return controller.record("plateau_taken_over", value=controller.values()[highest], **details)
