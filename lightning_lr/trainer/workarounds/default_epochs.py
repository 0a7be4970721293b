"""Given no limit, Lightning sets `max_epochs` to 1000 before any hook runs, and keeps no note that it did.

Seen from Lightning 2.4 to 2.6.6.
"""

import importlib

from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.reporter import say

DEFAULT_EPOCHS = 1000


def is_default(trainer: Trainer, max_epochs: object) -> bool:
    """Say whether a limit is Lightning's own. That is the very object in its code, and a user's 1000 is another."""
    if max_epochs != DEFAULT_EPOCHS:
        return False
    package = type(trainer.fit_loop.epoch_progress).__module__.removesuffix(".progress")
    constants = importlib.import_module(f"{package}.utilities")._parse_loop_limits.__code__.co_consts
    return any(max_epochs is constant for constant in constants)


def lift(trainer: Trainer) -> None:
    """Take Lightning's own limit away, for a run that a rule will end. SWA plans by that limit, and keeps it."""
    if is_default(trainer, trainer.max_epochs) and other_callbacks.find_swa(trainer) is None:
        trainer.fit_loop.max_epochs = -1
        say("A rule ends this run, so the 1,000 epochs that Lightning has assumed are no limit.")
