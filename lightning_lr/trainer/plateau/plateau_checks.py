"""Finds what a Trainer knows of a metric's direction, and refuses a plateau rule that could never act."""

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_lr.control.direction import Direction, infer_direction
from lightning_lr.control.plateau import Plateau
from lightning_lr.trainer.adapters import internals, other_callbacks, ranks
from lightning_lr.trainer.reporter import warn

_NEGLIGIBLE_THRESHOLD = 1e-4


def watched_metrics(callbacks: list[Callback]) -> dict[str, list[str]]:
    """Return the metrics that Lightning's callbacks judge the run by, with their modes. The most telling is first."""
    stoppers = [each for each in callbacks if other_callbacks.is_a(each, EarlyStopping)]
    savers = [each for each in callbacks if other_callbacks.is_a(each, ModelCheckpoint)]
    watchers: list[EarlyStopping | ModelCheckpoint] = [*stoppers, *filter(other_callbacks.is_ranked, savers)]
    watched: dict[str, list[str]] = {}
    for watcher in watchers:
        watched.setdefault(str(watcher.monitor), []).append(watcher.mode)
    return watched


def declared_direction(trainer: Trainer, monitor: str) -> bool | None:
    """Return the `higher_is_better` of a logged torchmetrics object."""
    return getattr(internals.logged_metric(trainer, monitor), "higher_is_better", None)


def direction_in(trainer: Trainer, monitor: str) -> Direction | None:
    """Return the direction of a metric that has been logged. This is a collective call."""
    declared = declared_direction(trainer, monitor)
    higher, lower = ranks.sums(trainer, [declared is True, declared is False])
    watched = watched_metrics(other_callbacks.callbacks_of(trainer))
    return infer_direction(monitor, higher > 0 if higher or lower else None, watched.get(monitor, ()))


def check_early_stopping(trainer: Trainer, plateau: Plateau, cools: bool, *, is_under_way: bool) -> None:
    """Refuse an `EarlyStopping` that would end the run before the first cut is used.

    A run that is under way is only warned.
    """
    starts_with_cooldown = cools and not plateau.max_cuts  # That holds `EarlyStopping` back, if they come together.
    needed = plateau.patience + (1 if starts_with_cooldown else 2)
    held_back = trainer.min_steps or (trainer.min_epochs or 0) > needed
    if plateau.window > 1 or held_back or (plateau.max_cuts == 0 and not cools):
        return
    for stopper in other_callbacks.find_all(trainer, EarlyStopping):
        margin = abs(stopper.min_delta) if plateau.threshold_mode == "abs" else 0
        as_strict = plateau.threshold <= max(margin, _NEGLIGIBLE_THRESHOLD)
        as_often = trainer.val_check_interval == 1.0 or not internals.stops_at_epoch_ends(stopper)
        same_metric = str(stopper.monitor).removesuffix("_epoch") == plateau.monitor.removesuffix("_epoch")
        same_goal = same_metric and plateau.mode in (None, stopper.mode)
        if same_goal and as_strict and as_often and stopper.patience < needed:
            message = (
                f"EarlyStopping(patience={stopper.patience}) ends the run before Plateau(patience={plateau.patience}) "
                f"has any effect, since both watch {plateau.monitor!r}. Give EarlyStopping a patience of at least "
                f"{needed}, lower that of Plateau, or replace EarlyStopping with Plateau's max_cuts."
            )
            if not is_under_way:
                raise ValueError(message)
            warn(trainer, message, topic=f"no reading of {plateau.monitor}")
