"""Makes the schedulers that a module returns the curve and the plateau rule of a rule that has no schedule."""

import dataclasses
import functools
from itertools import count, islice
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_lr.compat import factories, replay
from lightning_lr.compat.base import Translation
from lightning_lr.control.cooldown import Cooldown
from lightning_lr.control.plateau import Plateau
from lightning_lr.control.tops import find_tops, until_it_fails
from lightning_lr.optim.slots import Slot
from lightning_lr.schedules.decays import Constant
from lightning_lr.schedules.lengths import parse
from lightning_lr.trainer.adapters.patch import Patch
from lightning_lr.trainer.binding import other_schedulers, step_hook
from lightning_lr.trainer.binding.kept_schedulers import CannotFollow, KeptSchedulers
from lightning_lr.trainer.options import RuleSpec
from lightning_lr.trainer.rule import Rule

_KEPT = "_lightning_lr_kept"
_NEVER = 10**15
_JUST_MISSED = 0.02


def is_wanted(rule: Rule, options: dict[str, Any]) -> bool:
    return rule.sets_rate and "schedule" not in options and not rule.replace_scheduler


def check(trainer: Trainer, configs: list[Any]) -> None:
    """Refuse schedulers whose steps do not follow from the progress of the run."""
    module = trainer.lightning_module
    first = configs[0].scheduler
    plateaus = [each.scheduler for each in configs if _is_plateau(each)]
    if not module.automatic_optimization:
        raise CannotFollow(first, "under manual optimization the module steps it whenever it likes")
    if len(plateaus) > 1:
        raise CannotFollow(first, "there are several that read a metric")
    for scheduler in plateaus:
        is_torchs = isinstance(scheduler, ReduceLROnPlateau) and type(scheduler).step is ReduceLROnPlateau.step
        if not is_torchs:
            raise CannotFollow(scheduler, "it reads a metric in its own way")
        if len(set(scheduler.min_lrs)) > 1:
            raise CannotFollow(scheduler, "its groups differ in min_lr")
    step_hook.check(trainer, [each.scheduler for each in configs], plateaus)


def kept_rule(trainer: Trainer, configs: list[Any], options: dict[str, Any]) -> Rule:
    """Take the schedulers over, and return the rule that follows them."""
    first = configs[0].scheduler
    if "groups" in options or "budget" in options:
        raise CannotFollow(first, "it sets all groups by steps or epochs, which groups= or budget= would change")
    if _KEPT not in vars(first):  # A finder may have made the fit start again.
        check(trainer, configs)
        if "plateau" in options and any(map(_is_plateau, configs)):
            raise CannotFollow(first, "the module has a plateau rule too")
        Patch(first, **{_KEPT: _taken_over(trainer, configs)})
    translation, timing = vars(first)[_KEPT]
    named = {"plateau": Plateau(timing.monitor, strict=timing.strict)} if timing else {}
    rule = RuleSpec.of(options | named | {"schedule": translation}).rule
    if rule.cooldown is not None and "interval" not in options and not parse(rule.cooldown.length).unit:
        in_steps: Any = rule.cooldown._arguments | {
            "length": f"{rule.cooldown.length} steps"
        }  # Whatever the scheduler counts.
        rule = dataclasses.replace(rule, cooldown=Cooldown(**in_steps))
    return dataclasses.replace(rule, is_kept=True, plateau_timing=timing and (timing.interval, timing.frequency))


def _is_plateau(config: Any) -> bool:
    return config.reduce_on_plateau or "Plateau" in type(config.scheduler).__name__


def _taken_over(trainer: Trainer, configs: list[Any]) -> tuple[Translation, Any]:
    curves = [each for each in configs if not _is_plateau(each)]
    timing = next((dataclasses.replace(each, scheduler=None) for each in configs if _is_plateau(each)), None)
    plateau = next(
        (factories.plateau_of(each.scheduler, names_mode=True) for each in configs if _is_plateau(each)), None
    )
    translation = Translation(Constant(), plateau, interval="step")
    kept = None
    if curves:
        optimizer = curves[0].scheduler.optimizer
        kept = KeptSchedulers(trainer, curves)
        kept.tops = _tops_of(trainer, kept, curves, optimizer)
        other_schedulers.restore_peaks(optimizer, kept.tops, keeps_momentum=True)
        translation = Translation(replay._Scheduler(kept), plateau, interval=kept.interval)
    for config in configs:
        _retire(config, kept if config in curves else None, curves.index(config) if config in curves else 0)
    return translation, timing


def _tops_of(trainer: Trainer, kept: KeptSchedulers, configs: list[Any], optimizer: Optimizer) -> list[float]:
    """Return each group's highest rate, without its `lr_scale`. If that cannot be found, the optimizer's own serves."""
    slots = [Slot(optimizer, (0, index), "lr") for index in range(len(optimizer.param_groups))]
    own = [slot.peak for slot in slots]
    follower = kept(replay.StandIn([{"lr": peak} for peak in own]))

    def rates() -> Any:
        for _ in count():
            yield [group["lr"] for group in follower.optimizer.param_groups]
            follower.step()

    limit = other_schedulers.steps_in_run(trainer, configs[0])
    declared = replay.declared_tops(configs[0].scheduler)
    tops = declared or find_tops(islice(until_it_fails(rates()), limit and limit + 1)) or own
    if replay.own_interval(configs[0].scheduler) is not None:  # timm has applied it.
        tops = own if tops is own else [top / (slot.scale or 1) for top, slot in zip(tops, slots, strict=True)]
    return [
        peak if not top or 0 <= peak - top <= _JUST_MISSED * peak else top for peak, top in zip(own, tops, strict=True)
    ]


def _retire(config: Any, kept: KeptSchedulers | None, index: int) -> None:
    """Keep Lightning from stepping a scheduler. A checkpoint gets the state of its copy, as stock Lightning expects."""
    scheduler = config.scheduler
    launched = scheduler.state_dict()

    def state_dict() -> Any:
        return launched if kept is None else kept.state_of(index)

    other_schedulers.disable(scheduler, state_dict)
    refuse = functools.partial(_refuse_a_step, scheduler)
    Patch(scheduler, step=refuse, step_update=refuse)
    config.frequency = _NEVER


def _refuse_a_step(scheduler: Any, *args: Any, **kwargs: Any) -> None:
    raise CannotFollow(scheduler, "the module steps it outside lr_scheduler_step")
