"""Decides which rule owns which values. The flags win over the module's own rule, and no value has two owners."""

import re
from difflib import SequenceMatcher
from functools import partial
from typing import NamedTuple

from lightning.pytorch import Callback, Trainer

from lightning_lr.optim.binding import Binding, group_labels
from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.binding import keeping, other_schedulers
from lightning_lr.trainer.options import RuleSpec, specs_in
from lightning_lr.trainer.reporter import say
from lightning_lr.trainer.rule import Rule

_ALIKE = 0.75  # "haed" and "head" are just that alike, and "encoder" and "decoder" are not.


class Claim(NamedTuple):
    callback: Callback
    rule: Rule
    key: str
    binding: Binding


def grant(trainer: Trainer) -> list[Claim]:
    _drop_stale_helpers(trainer)
    claims = []
    for callback, spec, merged in _with_flags_merged(specs_in(trainer)):
        rule = merged.rule
        number = named = rule.optimizer
        if spec.optimizer is not None:
            number = other_callbacks.index_of(trainer, spec.optimizer)
            named = number if len(trainer.optimizers) > 1 else None
        if rule.sets_rate:
            chosen = trainer.optimizers if number is None else trainer.optimizers[number : number + 1]
            other_schedulers.refuse_deepspeeds_own(trainer)
            configs = other_schedulers.configs_of(trainer, chosen)
            if configs and keeping.is_wanted(rule, merged.options):
                rule = keeping.kept_rule(trainer, configs, merged.options)
            else:
                other_schedulers.refuse_or_replace(trainer, configs, rule)
        is_ramped = partial(other_callbacks.is_ramped_backbone, trainer)
        binding = Binding(trainer.optimizers, rule.hyperparameter, number, rule.groups, is_ramped)
        key = callback.state_key if spec.optimizer is None else rule.state_key(named)
        claims.append(Claim(callback, rule, key, binding))
        refuse_overlap(claims)
        _check(trainer, rule, binding)
    for claim in claims:
        _refuse_misspelt_group(claim, claims)
    return claims


def _refuse_misspelt_group(claim: Claim, claims: list[Claim]) -> None:
    """Refuse to wait for a group whose name is nearly that of one which no rule sets."""
    binding = claim.binding
    owned = {s.place for c in claims if c.rule.hyperparameter == binding.hyperparameter for s in c.binding.slots}
    unowned = [
        str(group["name"])
        for number in binding.chosen
        for index, group in enumerate(binding.optimizers[number].param_groups)
        if "name" in group and (number, index) not in owned
    ]
    for wanted in map(str, binding.missing()):
        if meant := next((name for name in unowned if _is_misspelling(wanted, name)), None):
            raise ValueError(
                f"groups= names {wanted!r}, which no group has, and no rule sets the group {meant!r}. Did you mean "
                f"that? If {wanted!r} is added later, add ScheduleCallback(groups={meant!r}) too."
            )


def _is_misspelling(typed: str, name: str) -> bool:
    """Say whether two names differ by a slip. Those that differ in a number, as blocks do, are meant to."""
    typed = typed.strip().lower()
    name = name.lower()
    if re.findall(r"\d+", typed) != re.findall(r"\d+", name) or abs(len(typed) - len(name)) > 1:
        return False
    return SequenceMatcher(None, typed, name).ratio() >= _ALIKE


def _drop_stale_helpers(trainer: Trainer) -> None:
    """Remove the callbacks that `with_schedule` made for the optimizers of an earlier `configure_optimizers`."""
    helpers = [(callback, spec.optimizer) for callback, spec in specs_in(trainer) if spec.optimizer]
    stale = [callback for callback, optimizer in helpers if other_callbacks.index_of(trainer, optimizer) is None]
    for callback in stale:
        other_callbacks.remove(trainer, callback)
    if stale and len(stale) == len(helpers):
        raise ValueError("The optimizer given to with_schedule is not the Trainer's: return what it returns.")


def _with_flags_merged(specs: list[tuple[Callback, RuleSpec]]) -> list[tuple[Callback, RuleSpec, RuleSpec]]:
    """Give the flags to each rule that sets the same values as they do. That rule keeps its other options."""
    flags = next((spec for _, spec in specs if spec.origin == "flags"), None)
    overruled = [own for _, own in specs if flags and own is not flags and own.rule.overlaps(flags.rule)]
    if flags is None or not overruled:
        return [(callback, spec, spec) for callback, spec in specs]
    parts = [name for name in flags.options if name != "replace_scheduler"]
    say(f"The command line wins over the module's own {', '.join(parts)}.")
    return [
        (callback, own, RuleSpec.of(own.options | flags.options) if own in overruled else own)
        for callback, own in specs
        if own is not flags
    ]


def refuse_overlap(claims: list[Claim]) -> None:
    taken = set()
    for claim in claims:
        for slot in claim.binding.slots:
            if slot.address in taken:
                raise ValueError(
                    f"Two rules set the {claim.rule.hyperparameter} of group "
                    f"{group_labels(slot.optimizer)[slot.index]!r} of optimizer {slot.place[0]}. Give each its own "
                    "groups=, or multiply the schedules in one rule."
                )
            taken.add(slot.address)


def _check(trainer: Trainer, rule: Rule, binding: Binding) -> None:
    optimizers = [binding.optimizers[number] for number in binding.chosen]
    if rule.cooldown is not None and rule.cooldown.when == "plateau" and rule.plateau is None:
        raise ValueError('Cooldown(when="plateau") needs a plateau rule: pass plateau=Plateau(...) too.')
    if not any(optimizer.param_groups for optimizer in optimizers):
        raise ValueError("ScheduleCallback has nothing to schedule: return an optimizer from configure_optimizers.")
    # A group that is not there may yet be added, but only if some parameter is left to put into it.
    if binding.missing() and not (rule.new_group_warmup or other_callbacks.groups_may_join(trainer)):
        raise ValueError(
            f"{binding.describe_missing()} Use one of those. For a group of parameters that do not exist yet, "
            "pass new_group_warmup."
        )
