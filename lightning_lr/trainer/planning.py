"""The start of a fit: from a rule, the Trainer and any saved state to a controller."""

from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_lr.control.controller import Controller, Plan
from lightning_lr.control.resume import goal_of, resume
from lightning_lr.control.state import Group, State
from lightning_lr.optim.binding import Binding
from lightning_lr.schedules.run import Span, laying_out
from lightning_lr.trainer import internals, neighbours, run_length
from lightning_lr.trainer.cooldowns import CooldownStarter
from lightning_lr.trainer.messages import Warner
from lightning_lr.trainer.rule import Rule
from lightning_lr.trainer.saved import LoopState


class Start(NamedTuple):
    controller: Controller
    loop: LoopState
    starter: CooldownStarter | None
    summary: str


def plan_fit(
    trainer: Trainer, rule: Rule, binding: Binding, saved: tuple[State, LoopState] | None, warn: Warner
) -> Start:
    state, loop = saved or (None, LoopState(batches=internals.batches_processed(trainer)))
    step = loop.batches if run_length.counts_batches(trainer) else trainer.global_step
    past = ((), 0) if state is None else (state.run.epoch_sizes, state.epoch)
    plan = Plan(rule.schedule, rule.plateau, run_length.measure(trainer, rule.interval, rule.total_steps, *past))
    if state is not None and state.cooling is not None and state.cooling.finished and rule.cooldown is None:
        warn("The checkpoint ends a cooldown, and this run has none: the schedule takes over again.")
        state.cooling = None

    if state is not None and rule.plateau is not None and rule.on_change != "keep":
        loop.metric_seen &= goal_of(state.plateau)[0] == goal_of(rule.plateau.to_dict())[0]

    starter, cooldown_plan = None, []
    if rule.cooldown is not None and (state is None or state.cooling is None):
        starter = CooldownStarter(trainer, rule.cooldown, run_length.measure(trainer, rule.interval, None, *past), warn)
        cooldown_plan = [starter.check(step)]
    branch = starter if rule.cooldown is not None and rule.cooldown.when == "resume" else None

    if state is None:
        state = plan.new_state(rule.hyperparameter, binding.records())
        state.step = state.epoch_start = step
        state.epoch = run_length.epochs_done(trainer, plan.run, step)
        controller = Controller(plan, state)
        if branch:
            branch.begin(state, binding.read(), "at the resume")
    else:
        if branch:
            branch.begin(state, [group.value for group in state.groups], "at the resume")
        controller, change = resume(plan, _launched_groups(binding, state, loop), state, rule.on_change)
        if change:
            warn(change)
    controller.advance(step)

    with laying_out(f"new_group_warmup={rule.new_group_warmup!r}"):
        Span.of(plan.run).ticks(rule.new_group_warmup)
    for note in controller.notes:
        warn.about_length(note)
    plateau = [] if controller.plan.plateau is None else [repr(controller.plan.plateau)]
    resumed = [f"resumed at step {step}"] if step else []
    return Start(controller, loop, starter, "; ".join([_headline(controller), *plateau, *cooldown_plan, *resumed]))


def _launched_groups(binding: Binding, state: State, loop: LoopState) -> list[Group]:
    """A group that joined during the run was not launched with any rate, so its saved peak stands."""
    late = {(group.optimizer, group.index) for group in loop.late_groups}
    joined = {group.place: group for group in state.groups if group.place in late}
    return [joined.get(group.place, group) for group in binding.records()]


def _headline(controller: Controller) -> str:
    state, peaks = controller.state, controller.peaks
    if not peaks:
        return f"{state.hyperparameter}, waiting for its groups, over {controller.summary()}"
    if len(peaks) == 1:
        return f"{state.groups[0].name} (peak {peaks[0]:.4g}) over {controller.summary()}"
    spread = f"{len(peaks)} groups, peaks {min(peaks):.4g} to {max(peaks):.4g}"
    return f"{state.hyperparameter} ({spread}) over {controller.summary()}"


def check_rule(trainer: Trainer, rule: Rule, binding: Binding) -> None:
    if rule.cooldown is not None and rule.cooldown.when == "plateau" and rule.plateau is None:
        raise ValueError('Cooldown(when="plateau") starts in place of a cut: pass plateau=Plateau(...) too.')
    if rule.sets_rate:
        neighbours.refuse_other_schedulers(trainer, [trainer.optimizers[number] for number in binding.chosen])
    if not any(binding.optimizers[number].param_groups for number in binding.chosen):
        raise ValueError("ScheduleCallback has nothing to schedule: return an optimizer from configure_optimizers.")
    # A group that is not there may yet be added, but only if some parameter is left to put into it.
    if binding.missing() and not (rule.new_group_warmup or neighbours.groups_may_join(trainer)):
        raise ValueError(
            f"{binding.describe_missing()} Use one of those. For a group of parameters that do not exist yet, "
            "pass new_group_warmup."
        )
