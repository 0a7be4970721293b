"""Warns of a plateau rule that cannot do what its user meant."""

import re
from collections.abc import Callable

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping

from lightning_lr.control.plateau import Plateau
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.messages import Warner

_HIGH_IS_GOOD = re.compile(
    r"acc|accuracy|f1|auc|auroc|precision|recall|m?iou|dice|map|bleu|rouge.?|psnr|ssim|r2|reward"
)
_LOW_IS_GOOD = re.compile(r"loss|err|error|r?mse|mae|mape|nll|ppl|perplexity|wer|cer|fid")
_NEGLIGIBLE_THRESHOLD = 1e-4


def check_mode(trainer: Trainer, monitor: str, mode: str, warn: Callable[[str], object]) -> None:
    """Warn of a mode that goes against the metric. Call it once the metric has been logged."""
    warn_of_mode(monitor, mode, declared_direction(trainer, monitor), warn)


def declared_direction(trainer: Trainer, monitor: str) -> bool | None:
    """Return the `higher_is_better` of a logged torchmetrics object."""
    return getattr(internals.logged_metric(trainer, monitor), "higher_is_better", None)


def direction(monitor: str, declared: bool | None) -> tuple[bool | None, str]:
    """Return whether higher is better for a metric, if that is known, and how it is known."""
    return (_by_name(monitor), "its name") if declared is None else (declared, "torchmetrics")


def warn_of_mode(monitor: str, mode: str, declared: bool | None, warn: Callable[[str], object]) -> bool:
    """Warn of a mode that goes against the metric, and say whether it did."""
    higher, source = direction(monitor, declared)
    if is_wrong := higher is not None and higher != (mode == "max"):
        warn(
            f"The mode for {monitor!r} is {mode!r}, but by {source} {'higher' if higher else 'lower'} is better. "
            f"Pass mode={'max' if higher else 'min'!r}, unless you mean it."
        )
    return is_wrong


def _by_name(monitor: str) -> bool | None:
    words = re.findall(r"[a-z]+\d?", monitor.lower())
    if {"neg", "negative", "minus"} & set(words):
        return None
    if any(map(_LOW_IS_GOOD.fullmatch, words)):
        return False
    return any(map(_HIGH_IS_GOOD.fullmatch, words)) or None


def check_early_stopping(trainer: Trainer, plateau: Plateau, cools: bool, warn: Warner) -> None:
    """Warn if `EarlyStopping` would end the run before the first cut is used."""
    starts_with_cooldown = cools and not plateau.max_cuts  # That holds `EarlyStopping` back, if they come together.
    needed = plateau.patience + (1 if starts_with_cooldown else 2)
    held_back = trainer.min_steps or (trainer.min_epochs or 0) > needed
    if plateau.window > 1 or held_back or (plateau.max_cuts == 0 and not cools):
        return
    for stopper in other_callbacks.find_all(trainer, EarlyStopping):
        margin = abs(stopper.min_delta) if plateau.threshold_mode == "abs" else 0
        as_strict = plateau.threshold <= max(margin, _NEGLIGIBLE_THRESHOLD)
        as_often = trainer.val_check_interval == 1.0 or not internals.stops_at_epoch_ends(stopper)
        same_goal = (stopper.monitor, stopper.mode) == (plateau.monitor, plateau.mode)
        if same_goal and as_strict and as_often and stopper.patience < needed:
            warn(
                f"EarlyStopping(patience={stopper.patience}) ends the run before Plateau(patience={plateau.patience}) "
                f"has any effect, since both watch {plateau.monitor!r}. Give EarlyStopping a patience of at least "
                f"{needed}, or replace it with Plateau's max_cuts."
            )
