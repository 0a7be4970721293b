"""What the rules of one fit have in common."""

from collections.abc import Container
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_lr.control.budget import Budget
from lightning_lr.control.plan import Place
from lightning_lr.trainer.binding.ownership import GivenUp
from lightning_lr.trainer.fit.run_length import RunLength
from lightning_lr.trainer.fit.tracker import LoopTracker
from lightning_lr.trainer.plateau.best_weights import BestWeights
from lightning_lr.trainer.state.training_state import TrainingState


class Shared(NamedTuple):
    trainer: Trainer
    tracker: LoopTracker
    run_length: RunLength
    training_state: TrainingState
    best_weights: BestWeights
    late: Container[Place]  # The groups that were added after the launch, in this run or the saved one.
    given_up: list[GivenUp]
    budget: Budget | None  # The only one among the rules. A rule with no length of its own follows it.
