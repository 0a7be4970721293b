"""Tells of a rule whose parameters get no gradient, so that its rate has no effect."""

from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_lr.trainer.fit.active_rule import ActiveRule
from lightning_lr.trainer.reporter import say, warn

_FIRST_UPDATES = 8


class GradientWatch:
    def __init__(self, trainer: Trainer, rules: list[ActiveRule]) -> None:
        self._trainer = trainer
        # The updates so far, of each rule that has seen no gradient. DeepSpeed shows none.
        self._waiting = {} if trainer.strategy.handles_gradient_accumulation else dict.fromkeys(rules, 0)
        self._versions: dict[Tensor, int] = {}  # Of the module's weights, at the first update without a gradient.

    def before_update(self, optimizer: Optimizer) -> None:
        for rule in list(self._waiting):
            groups = [slot.group for slot in rule.engine.binding.slots if slot.optimizer is optimizer]
            trained = [each for group in groups for each in group["params"] if each.requires_grad]
            if any(each.grad is not None for each in trained):
                del self._waiting[rule]
            elif trained:
                self._waiting[rule] += 1
                weights = self._trainer.lightning_module.parameters()
                self._versions = self._versions or {each: each._version for each in weights if not is_lazy(each)}
                if self._waiting[rule] == _FIRST_UPDATES:
                    self._tell(rule)

    def finish(self) -> None:
        for rule in [each for each, updates in self._waiting.items() if updates > 1]:
            self._tell(rule)

    def _tell(self, rule: ActiveRule) -> None:
        binding = rule.engine.binding
        names = ", ".join(binding.names[:3])
        updates = self._waiting.pop(rule)
        if not self._trains_in_another_way([each for slot in binding.slots for each in slot.group["params"]]):
            say(f"No parameter of {names} got a gradient in the first {updates} updates, so nothing has been trained.")
            return
        warn(
            self._trainer,
            f"No parameter of {names} got a gradient in the first {updates} updates, so its rate has had no effect. "
            "If the module trains with an optimizer of its own, as Pyro's do, set the rate there.",
        )

    def _trains_in_another_way(self, own: list[Tensor]) -> bool:
        """Say whether the rule holds only a placeholder, or other weights are moving."""
        others = self._versions.keys() - own
        are_moving = any(each.grad is not None or each._version != self._versions[each] for each in others)
        return are_moving or sum(each.numel() for each in own) == 1
