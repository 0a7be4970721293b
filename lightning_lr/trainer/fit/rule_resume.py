"""Builds the engine of one rule at the start of a fit, from the saved rule if there is one."""

from collections.abc import Container
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_lr.control.budget import Budget
from lightning_lr.control.plan import Place
from lightning_lr.control.progress import Progress
from lightning_lr.control.resize import kept_in_epochs
from lightning_lr.control.resume import describe_sizes
from lightning_lr.control.state import SavedRule
from lightning_lr.optim.engine import Engine
from lightning_lr.trainer.binding.claims import Claim
from lightning_lr.trainer.binding.ownership import GivenUp
from lightning_lr.trainer.budget.clock import BudgetClock
from lightning_lr.trainer.checkpoint import Saved, SavedLoop
from lightning_lr.trainer.fit.run_length import RunLength
from lightning_lr.trainer.messages import Warner, announce
from lightning_lr.trainer.requests.cooldowns import CooldownTrigger


class ResumedRule(NamedTuple):
    """The parts of a rule at the start of a fit. A fresh run has no `saved` rule and an empty `loop`."""

    claim: Claim
    engine: Engine
    clock: BudgetClock
    trigger: CooldownTrigger | None
    saved: SavedRule | None
    loop: SavedLoop
    leaves_cooldown: bool  # The saved run had finished a cooldown, and this run has none.


def resume_rule(
    trainer: Trainer,
    claim: Claim,
    run_length: RunLength,
    progress: Progress,
    saved: Saved | None,
    late: Container[Place],
    given_up: list[GivenUp],
    shared_budget: Budget | None,
    warn: Warner,
) -> ResumedRule:
    """Work out the plan, and compare it with the saved one. Nothing is written to the optimizers."""
    rule, (earlier, loop) = claim.rule, saved or (None, SavedLoop())
    # An epoch that had only just ended is compared with the plan later, once the rule has started.
    just_ended = loop.ahead_at is not None and not loop.epoch_batches
    past = (earlier.run.epoch_sizes, progress.epoch - just_ended) if earlier else ((), 0)
    run = run_length.measure(rule.interval, rule.total_steps, *past)
    clock = BudgetClock(trainer, rule, run, shared_budget if _may_take_a_budget(saved) else None, warn)
    progress = clock.resume(progress, saved)
    leaves_cooldown = bool(earlier and earlier.cooling and earlier.cooling.finished and not rule.cooldown)
    if earlier is not None:
        earlier.move_to(progress)
        if leaves_cooldown:
            warn("The checkpoint ends a cooldown, but this run has no Cooldown, so the schedule takes over again.")
            earlier.leave_cooldown()
        if rule.cools_on("plateau"):  # The run now ends with that cooldown.
            earlier.reopen_plateau()

    trigger = None
    if rule.cooldown is not None and (earlier is None or earlier.cooling is None):
        limits = clock.run(run_length.measure(rule.interval, None, *past))
        trigger = CooldownTrigger(trainer, rule.cooldown, limits, progress, loop, warn)
    if trigger and rule.cools_on("resume") and earlier is not None:  # A new plan must not move its start.
        trigger.begin(earlier, progress, "at the resume")
    plan = rule.plan(clock.run(run))
    if earlier is not None:
        ends_by_epochs = rule.total_steps is None and run_length.ends_by_epochs(run)
        plan = kept_in_epochs(plan, earlier, ends_by_epochs=ends_by_epochs)
    lost = [group.description for group in given_up if group.was_in(earlier)]
    engine = Engine(plan, claim.binding, progress, earlier, rule.on_change, rule.new_group_warmup, late, lost)
    if trigger and rule.cools_on("resume") and earlier is None:
        trigger.begin(engine.controller, progress, "at the resume", engine.held_values())
    if earlier is not None and engine.controller.plan.run.stretch not in (None, earlier.run.stretch):
        sizes = describe_sizes(earlier.run, plan.run)
        announce(engine.controller.record("epochs_resized", changes=[sizes]))
    return ResumedRule(claim, engine, clock, trigger, earlier, loop, leaves_cooldown)


def _may_take_a_budget(saved: Saved | None) -> bool:
    """Say whether a rule can follow another's budget. One that has run without does not know what was consumed."""
    return saved is None or saved.loop.tally is not None
