"""Tells of a rule whose parameters get no gradient, so that its rate has no effect."""

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.reporter import warn

_FIRST_UPDATES = 8


class GradientWatch:
    def __init__(self, trainer: Trainer, rules: list[ActiveRule]) -> None:
        self._trainer = trainer
        # The updates so far, of each rule that has seen no gradient. DeepSpeed shows none.
        self._waiting = {} if trainer.strategy.handles_gradient_accumulation else dict.fromkeys(rules, 0)

    def before_update(self, optimizer: Optimizer) -> None:
        for rule in list(self._waiting):
            groups = [slot.group for slot in rule.engine.binding.slots if slot.optimizer is optimizer]
            trained = [each for group in groups for each in group["params"] if each.requires_grad]
            if any(each.grad is not None for each in trained):
                del self._waiting[rule]
            elif trained:
                self._waiting[rule] += 1
                if self._waiting[rule] == _FIRST_UPDATES:
                    self._tell(rule)

    def finish(self) -> None:
        for rule in [each for each, updates in self._waiting.items() if updates > 1]:
            self._tell(rule)

    def _tell(self, rule: ActiveRule) -> None:
        warn(
            self._trainer,
            f"No parameter of {', '.join(rule.engine.binding.names[:3])} got a gradient in the first "
            f"{self._waiting.pop(rule)} updates, so its rate has had no effect. If the module trains with an optimizer "
            "of its own, as Pyro's do, set the rate there.",
        )
