"""The rule that the command line makes, and how it wins over the module's own."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_lr.trainer.callback import ScheduleCallback, schedule_callbacks
from lightning_lr.trainer.messages import say


class FromFlags(ScheduleCallback):
    """A class of its own, so that Lightning does not drop it when `configure_callbacks` returns a rule."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self._given = {name: self._options[name] for name in given}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for callback in schedule_callbacks(trainer):
            if callback is not self and callback._made_by is None:
                self.overrule(callback)
        super().setup(trainer, pl_module, stage)

    def overrule(self, own: ScheduleCallback) -> None:
        """If that rule sets the same values, it takes the flags and keeps the rest, and this one steps aside."""
        a, b = self._rule, own._rule
        same_optimizer = None in (a.optimizer, b.optimizer) or a.optimizer == b.optimizer
        same_groups = a.groups is None or b.groups is None or bool(set(a.groups) & set(b.groups))
        if a.hyperparameter == b.hyperparameter and same_optimizer and same_groups:
            say(f"The command line wins over the module's own {', '.join(self._given)}.")
            own._configure(own._options | self._given)
            self._dormant = True
