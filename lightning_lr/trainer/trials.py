"""Tells a module whether its hooks are running for the real training, or for a trial or a replay."""

from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.adapters.patch import Patch

_MARK = "_lightning_lr_in_trial"


def in_trial(trainer: Trainer) -> bool:
    """Say whether the Trainer is running a trial of the peak search, or a replay by `DivergenceRecovery`.

    Both call your module's hooks for work that is thrown away. Use it to leave out what cannot be undone, such as
    writing a file or sending a message.

    Args:
        trainer: The Trainer that a hook was given, or `self.trainer` in a module.

    Returns:
        True within a trial or a replay, and False in the real run.

    Raises:
        TypeError: If it is given something other than a Trainer.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import in_trial
        >>> in_trial(Trainer())
        False
    """
    if not is_a(trainer, Trainer):
        raise TypeError(f"in_trial takes the Trainer, and got {type(trainer).__name__}: call in_trial(self.trainer).")
    return _MARK in vars(trainer)


def marked(trainer: Trainer) -> Patch:
    """Make `in_trial` True for a while."""
    return Patch(trainer, **{_MARK: True})
