"""`find_peak`: searches for the peak before a fit, and hands the result to it."""

import contextlib
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.report.checkpoints import read_states
from lightning_lr.report.peak_search import PeakSearch
from lightning_lr.schedules import checks
from lightning_lr.schedules.choices import Mode
from lightning_lr.schedules.lengths import Length
from lightning_lr.schedules.secrets import hide_in_path
from lightning_lr.trainer import checkpoint, reporter
from lightning_lr.trainer.adapters import internals
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.fit.coordinator import Coordinator
from lightning_lr.trainer.rehearsal.rehearsal import Rehearsal
from lightning_lr.trainer.reporter import say
from lightning_lr.tuning import support
from lightning_lr.tuning.run_info import run_info
from lightning_lr.tuning.searching import search_peak


def find_peak(
    trainer: Trainer,
    model: LightningModule,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: LightningDataModule | None = None,
    *,
    monitor: str | None = None,
    mode: Mode | None = None,
    cost: Length = "auto",
    low: float | None = None,
    high: float | None = None,
    apply: bool = True,
) -> PeakSearch:
    """Search for the best peak rate with short trials, each of which runs the whole schedule.

    To let the fit search by itself, give its rule `peak="auto"` instead. Every trial trains a copy of the model, from
    the same weights, batches and random state. Your own rate stays unless another is clearly better. It prints a
    table of the trials and a verdict. An `AutoPeak` of the rule gives the options that you leave out.
    If the Trainer is about to resume a run, it makes no search.

    Args:
        trainer: The Trainer that will do the run. It, or the model, must have a rule on the rate.
        model: The LightningModule. It is not changed.
        train_dataloaders: As for `fit`.
        val_dataloaders: As for `fit`. A trial ends with a validation, on a part of a large set.
        datamodule: As for `fit`.
        monitor: The logged metric that scores a trial. By default that of the plateau rule, else of `EarlyStopping`
            or `ModelCheckpoint`. Else the validation loss, else the training loss.
        mode: "min" or "max": the direction in which `monitor` is better. By default it follows from the metric.
        cost: The limit on all the work: a share of the run, steps, epochs, an amount in the unit of the rule's
            budget, or "auto" as for `AutoPeak`. A validation batch counts as a training batch.
        low: No lower peak is tried or chosen.
        high: No higher peak is tried or chosen.
        apply: Whether the next `trainer.fit` of this model uses the peak.

    Returns:
        The chosen `peak` and its `verdict`, with the `trials`, their `cost` in steps and any `warnings`.

    Raises:
        ValueError: If there is no rule on the rate, the strategy is not supported, the model or the data cannot be
            copied, or the metric is not logged.

    Example:
        >>> from lightning import Trainer
        >>> from lightning_lr import Linear, ScheduleCallback, find_peak
        >>> from lightning_lr.demo import DemoModel
        >>> model, rule = DemoModel(lr=1e-3, batches=640), ScheduleCallback(Linear(warmup="5%"))
        >>> trainer = Trainer(max_epochs=1, callbacks=[rule], enable_progress_bar=False, enable_model_summary=False)
        >>> search = find_peak(trainer, model)  # doctest: +ELLIPSIS
        peak ...
        >>> trainer.fit(model)
        >>> rule.events[0]["peak"] == search.peak
        True
    """
    options = AutoPeak(monitor, mode, cost, low=low, high=high)
    checks.flag("apply", apply)
    if not is_a(trainer, Trainer) or not is_a(internals.uncompiled(model), LightningModule):
        raise TypeError("find_peak takes the Trainer, then the model: find_peak(trainer, model, train, val).")
    _check(trainer)
    reporter.forget(trainer)
    if trainer.strategy.launcher is not None:  # By the real Trainer, which must be able to stop them later.
        trainer.strategy.launcher.launch(lambda: None, trainer=trainer)
    rehearsal = Rehearsal(trainer, model, train_dataloaders, val_dataloaders, datamodule)
    path = internals.checkpoint_to_resume(trainer)
    if path is not None and (saved := _instead_of_a_search(rehearsal, path)) is not None:
        return saved
    searched = search_peak(rehearsal, options, apply=apply)
    if apply:
        Coordinator.of(trainer).choice = searched.choice
    return searched.search


def _check(trainer: Trainer) -> None:
    support.check(trainer, "find_peak")
    if internals.forks_or_spawns(trainer.strategy):
        raise ValueError(
            f"find_peak does not work under this {type(trainer.strategy).__name__}, which starts its processes only "
            'within fit. Give the rule peak="auto" instead.'
        )
    if trainer.global_step or trainer.state.status == "running":
        raise ValueError("find_peak plans a whole run, and this Trainer has begun one: search with a new Trainer.")


def _instead_of_a_search(rehearsal: Rehearsal, path: Any) -> PeakSearch | None:
    """Return the search that a checkpoint holds, or a result without trials if it has made updates without one."""
    states = []
    with contextlib.suppress(OSError, ValueError):
        states = list(map(checkpoint.decode, read_states(path).values()))
    search = next(filter(None, (each.search for each in states)), None)
    if search is None and not any(each.rule.state.progress.step for each in states):
        return None  # If the checkpoint has made updates all the same, the fit will see that.
    note = f"The next fit resumes from {hide_in_path(path)} and keeps its peak, so find_peak makes no search."
    say(note)
    if search is not None:
        return PeakSearch(**vars(search))
    with rehearsal:
        run = run_info(rehearsal)
    stays = run.peak, run.peak
    return PeakSearch(*stays, [], run.cost, run.steps, "score", "min", [note], verdict="unstable", good_range=stays)
