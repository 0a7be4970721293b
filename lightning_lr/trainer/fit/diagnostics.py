"""Tells of a run that will not do, or has not done, what its plan suggests."""

import math
from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_lr.control import describe, foresight
from lightning_lr.control.controller import Controller
from lightning_lr.control.resume import run_changes
from lightning_lr.schedules.run import converting_to_steps
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.reporter import has_told, say, warn, warn_of_length

_FAR = 0.1  # As a share of the planned length.
_UNLIKELY = 5  # Times the likely length.


def check_plan(trainer: Trainer, rule: ActiveRule) -> None:
    """Refuse a plan that cannot do what the user meant. The saved plan of a run that is under way goes on."""
    controller = rule.controller
    warmup = rule.rule.new_group_warmup
    saved = rule.earlier
    limits = rule.limits()
    is_new = (
        saved is None or saved.schedule != controller.plan.schedule.to_dict() or saved.run.interval != limits.interval
    )
    if not other_callbacks.is_dev_run(trainer) and controller.cooling is None:
        if is_new and not rule.rule.is_kept:
            rule.rule.check_numbers(controller, limits, rule.run_length.epoch_limit())
        if limits.end is not None:
            foresight.check_can_be_stepped(controller, limits.end)
    with converting_to_steps(f"new_group_warmup={warmup!r}"):
        controller.baseline.span.ticks(warmup)


def tell_of_plan(trainer: Trainer, rule: ActiveRule) -> None:
    """Tell of a change of plan, and warn of a part of the plan that will have no effect."""
    if rule.engine.change_of_plan:
        _tell_of_change(trainer, rule, rule.engine.change_of_plan)
    for warning in describe.plan_warnings(rule.controller):
        warn_of_length(trainer, warning, topic=f"plan of {rule.claim.key}")
    _check_share_of_an_unlikely_limit(trainer, rule)


def _check_share_of_an_unlikely_limit(trainer: Trainer, rule: ActiveRule) -> None:
    plan = rule.controller.plan
    total = plan.run.total_steps
    likely = rule.run_length.likely_steps(plan.run)
    if rule.earlier is not None or rule.rule.total_steps or likely is None or total is None or not plan.needs_total:
        return
    if total >= _UNLIKELY * likely and rule.rule.sets_rate:
        warn_of_length(
            trainer,
            f"The schedule spans the Trainer's limit of {total:,} steps, but EarlyStopping is likely to end the run "
            "long before, while the rate is still rising or high. For such a run, use "
            'ScheduleCallback(Constant(warmup=100), cooldown=Cooldown("20%", when="early_stop")).',
        )


def _tell_of_change(trainer: Trainer, rule: ActiveRule, message: str) -> None:
    """Warn of a change at a resume, unless the user has shown that they expect one."""
    if rule.rule.expects_change or rule.rule.cools_on("resume") or _has_only_other_epochs(rule):
        say(message)
    else:
        warn(trainer, message, topic=f"change of {rule.claim.key}")


def tell_of_lost_rule(trainer: Trainer, rules: list[ActiveRule], message: str) -> None:
    if any(rule.rule.expects_change for rule in rules):
        say(message)
    else:
        warn(trainer, message)


def _has_only_other_epochs(rule: ActiveRule) -> bool:
    """Say whether the size of an epoch is all that a resume has changed, as other devices do."""
    saved = rule.earlier
    plan = rule.controller.plan
    if saved is None or saved.run.epoch_sizes == plan.run.epoch_sizes or not rule.engine.change_of_plan:
        return False
    same_limit = saved.run.total_epochs == plan.run.total_epochs or saved.run.total_steps == plan.run.total_steps
    changes = [event["changes"] for event in rule.controller.events if event["kind"] == "plan_change"]
    return same_limit and changes[-1] == run_changes(plan, saved.run, saved.tick, total_matters=False)


def tell_of_finished_run(rule: ActiveRule) -> None:
    """Say that the checkpoint has already reached the end of the run, if it has."""
    cooling = rule.controller.cooling
    if cooling is not None and cooling.ends_the_run:
        say("The checkpoint ends a cooldown, so the run stops here. Leave the Cooldown out to train on.")
    elif rule.ending == "plateau":
        say("The checkpoint has stalled after its last cut, so the run stops here. Raise max_cuts to train on.")
    elif rule.ending:
        say("The checkpoint has spent its budget, so the run stops here. Raise the budget to train on.")


def check_resume(trainer: Trainer, rule: ActiveRule, optimizers_loaded: bool) -> None:
    """Warn if the first value of a resume jumps from the checkpoint's. Call it before that value is written."""
    controller = rule.controller
    binding = rule.engine.binding
    if rule.engine.change_of_plan or rule.leaves_cooldown or rule.guard.handed_to_swa:
        return
    progress = controller.progress
    first = controller.values()
    held = rule.engine.held_values()
    joining = [e["group"] for e in controller.events if e["kind"] == "group_joined" and e["step"] == progress.step]
    if (
        rule.earlier is not None and rule.saved_position.ahead_at is not None
    ):  # The optimizer had yet to be given these.
        held |= rule.earlier.values
    nearby = [_values_near(controller, shift) for shift in (-1, 1)]
    for group, slot, value, *neighbours in zip(controller.groups, binding.slots, first, *nearby, strict=True):
        was = held[group.place]
        move = max(abs(neighbour - value) for neighbour in neighbours)
        from_checkpoint = (optimizers_loaded or was != slot.peak) and group.name not in joining
        if from_checkpoint and abs(was - value) > move + 1e-6 * max(was, value):
            message = (
                f"At this resume, {group.name} jumps from the checkpoint's {was:.4g} to {value:.4g}, which is where "
                f"the schedule stands at step {progress.step:.0f}. To go on from {was:.4g}, change the schedule or "
                "the optimizer's rate, which is the peak."
            )
            _tell_of_change(trainer, rule, message)
            return


def _values_near(controller: Controller, shift: int) -> list[float]:
    progress = controller.progress
    a_step = progress.consumed / (progress.step or 1)
    step, epoch, consumed = (
        max(each, 0) for each in (progress.step + shift, progress.epoch + shift, progress.consumed + shift * a_step)
    )
    try:
        return controller.values(replace(progress, step=step, epoch=int(epoch), consumed=consumed))
    except Exception:  # A user's function need not work beyond the last step.
        return controller.values()


def check_lr_scales(trainer: Trainer, rules: list[ActiveRule]) -> None:
    for slot in (slot for rule in rules for slot in rule.engine.binding.slots):
        if (scale := slot.group.get("lr_scale", slot.scale)) != slot.scale:
            warn(
                trainer,
                f"The lr_scale of group {slot.index} was changed from {slot.scale:g} to {scale} during the run, which "
                "has no effect: it is read at the start. Call set_scale() on a rule for that group.",
                topic="lr_scale",
            )


def check_overrun(trainer: Trainer, rules: list[ActiveRule]) -> None:
    """Warn if a batch starts although a rule has ended the run. Lightning's minimums cause that."""
    if ending := next((rule.ending for rule in rules if rule.ending), None):
        warn_of_length(
            trainer,
            f"Training goes on at the last rate, though the {ending} has ended the run at step {trainer.global_step}. "
            f"{other_callbacks.describe_minimum(trainer)}: lower those.",
            topic="minimum",
        )


def check_other_rules_end_too(trainer: Trainer, rules: list[ActiveRule]) -> None:
    """Warn of a rule whose curve another rule's budget will cut short. Call it after the first batch."""
    ends = [rule.clock.last_step(rule.controller.progress) for rule in rules if rule.rule.budget is not None]
    first = min(filter(None, ends), default=math.inf)
    for rule in rules:
        plan = rule.controller.plan
        own = rule.clock.last_step(rule.controller.progress) if rule.meter else plan.run.total_steps
        if plan.needs_total and own is not None and own - first > max(_FAR * own, 1):
            _warn_of_other_budget(trainer, rule, f"will end the run at about step {first:.0f}")


def _warn_of_other_budget(trainer: Trainer, rule: ActiveRule, when: str) -> None:
    warn_of_length(
        trainer,
        f"The budget of another rule {when}, before the schedule of {describe.headline(rule.controller)} has ended. "
        "Give it that budget= too, or a total_steps= that the budget reaches.",
        topic=f"other budget beside {rule.claim.key}",
    )


def check_end_of_fit(trainer: Trainer, rules: list[ActiveRule]) -> None:
    ended_otherwise = any(rule.controller.cooling or rule.guard.handed_to_swa or rule.ending for rule in rules)
    for rule in rules:
        controller = rule.controller
        binding = rule.engine.binding
        cooling = controller.cooling
        plateau = controller.plan.plateau
        if cooling is not None and not cooling.finished:
            say("The run ended before its cooldown did. Resume it with a higher limit to finish.")
        elif any(other.ending == "budget" for other in rules) and not rule.ending and controller.plan.needs_total:
            total = controller.plan.run.total or 0
            if total - controller.progress.tick(controller.plan.run.interval) > max(_FAR * total, 1):
                _warn_of_other_budget(trainer, rule, f"ended the run at step {controller.progress.step:.0f}")
        elif not ended_otherwise and not trainer.should_stop and not other_callbacks.is_dev_run(trainer):
            if line := describe_other_length(controller, controller.progress.tick(controller.plan.run.interval)):
                say(line)
        if binding.missing():
            warn(trainer, f"A group never appeared, and nothing was scheduled for it: {binding.describe_missing()}")
        was_explained = trainer.should_stop or rule.rule.is_kept or has_told(trainer, f"plan of {rule.claim.key}")
        if plateau is not None and cooling is None and not controller.readings.count and not was_explained:
            warn_of_length(
                trainer,
                f"The plateau rule never got a reading of {plateau.monitor!r}. It counts only "
                "validations after the warmup: validate more often, or shorten the warmup.",
                topic=f"no reading of {plateau.monitor}",
            )


def describe_other_length(controller: Controller, last_tick: float) -> str | None:
    """Return a sentence if the run ends far from where its schedule does."""
    run = controller.plan.run
    length = controller.baseline.curve.length
    if run.total is not None and controller.plan.needs_total:
        planned = run.total
        off = abs(last_tick - run.total)
    elif length is not None:
        planned = math.ceil(length)
        off = length - last_tick
    else:
        return None
    if off <= max(_FAR * planned, 1):
        return None
    return (
        f"The run ends at {run.interval} {last_tick:.0f}, but the schedule was planned for {planned} {run.interval}s."
    )
