"""Deals with a scheduler that the module returns, or that a checkpoint was saved with."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_lr.control.adjustments.plateau_cuts import PlateauCuts
from lightning_lr.control.fields import Fields
from lightning_lr.control.history import Event
from lightning_lr.control.plateau import Readings
from lightning_lr.optim.engine import Engine
from lightning_lr.optim.scheduler import ScheduledLR
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.adapters.patch import Patch, do_nothing, silence
from lightning_lr.trainer.binding import dropped_peaks
from lightning_lr.trainer.reporter import say
from lightning_lr.trainer.rule import Rule


def configs_of(trainer: Trainer, optimizers: list[Optimizer]) -> list[Any]:
    """Return the configs of the module's schedulers for some optimizers, unless they have been dropped."""
    configs: list[Any] = trainer.lr_scheduler_configs
    indices = [other_callbacks.index_of(trainer, each.scheduler.optimizer) for each in configs]
    chosen = [
        each for each, i in zip(configs, indices, strict=True) if i is not None and trainer.optimizers[i] in optimizers
    ]
    return [each for each in chosen if vars(each.scheduler).get("step") is not do_nothing]


def refuse_deepspeeds_own(trainer: Trainer) -> None:
    deepspeed = getattr(trainer.strategy, "config", None)
    if isinstance(deepspeed, dict) and deepspeed.get("scheduler"):
        raise ValueError(
            f"The DeepSpeed config has a scheduler ({deepspeed['scheduler'].get('type')}), which would fight "
            'ScheduleCallback for the rate. Remove "scheduler" from that config.'
        )


def refuse_or_replace(trainer: Trainer, configs: list[Any], rule: Rule) -> None:
    for config in configs:
        scheduler = config.scheduler
        if not rule.replace_scheduler:
            raise ValueError(
                f"The scheduler {type(scheduler).__name__} already sets this optimizer's rate, and would fight "
                "the schedule of ScheduleCallback for it. Pass replace_scheduler=True to drop it, or leave the "
                "schedule out to keep it."
            )
        config.reduce_on_plateau = False  # Lightning would insist on its metric.
        state = scheduler.state_dict()
        peaks = dropped_peaks.peaks_of(scheduler, steps_in_run(trainer, config), rule)
        restore_peaks(scheduler.optimizer, peaks, keeps_momentum=False)
        disable(scheduler, partial(dict, state))
        say(f"The module's {type(scheduler).__name__} is dropped. The optimizer's peak is {max(peaks):.4g}.")


def steps_in_run(trainer: Trainer, config: Any) -> int | None:
    """Return how often Lightning would step a scheduler, if its limits alone tell that."""
    limit = trainer.max_epochs if config.interval == "epoch" else trainer.max_steps
    return None if limit is None or not 0 < limit < math.inf else int(limit)


def restore_peaks(optimizer: Optimizer, peaks: list[float], *, keeps_momentum: bool) -> None:
    """Put every group to its peak. A group that no rule owns would stay at the start of the dropped warmup."""
    first = optimizer.param_groups[0]
    launched = first.get("max_lr", first.get("initial_lr"))
    if launched and isinstance(optimizer.defaults.get("lr"), float):
        optimizer.defaults["lr"] *= peaks[0] / float(launched)  # A late group may take it.
    for group, peak in zip(optimizer.param_groups, peaks, strict=True):
        group["lr"] = group["lr"].fill_(peak) if isinstance(group["lr"], Tensor) else peak
        group.update({key: peak for key in ("initial_lr", "max_lr") if key in group})
        if "max_momentum" in group and not keeps_momentum:
            group.update({key: optimizer.defaults[key] for key in ("momentum", "betas") if key in optimizer.defaults})


def disable(scheduler: Any, state_dict: Callable[[], Any]) -> None:
    """Make a scheduler do nothing. It stays in place, since the module may step it and ask it for the rate."""
    rates = partial(_rates_of, scheduler.optimizer)
    silence(scheduler, "step", "step_update", "load_state_dict")
    Patch(scheduler, get_last_lr=rates, get_lr=rates, state_dict=state_dict)
    if isinstance(scheduler, ScheduledLR):
        scheduler._counter.watching = False


def _rates_of(optimizer: Optimizer) -> list[Any]:
    return [group["lr"] for group in optimizer.param_groups]


def take_over_plateau(engine: Engine, saved_schedulers: list[Any]) -> Event | None:
    """Continue a checkpoint's `ReduceLROnPlateau`. Its cuts are read off the rate that the optimizer has loaded."""
    controller = engine.controller
    held = engine.binding.read()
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
    best = float(stock["best"])
    fields = Fields(stock, "lr_schedulers")
    if math.isfinite(best) and controller.plan.plateau.mode in (None, stock.get("mode")):
        bad, resting = (fields.count(key) if key in fields else 0 for key in ("num_bad_epochs", "cooldown_counter"))
        readings = Readings(best, bad, resting, count=1, num_cuts=readings.num_cuts, mode=stock.get("mode", "min"))
    controller.set_readings(readings)
    details = {"best": readings.best, "waited": readings.num_bad_readings}
    return controller.record("plateau_taken_over", value=controller.values()[highest], **details)
