"""The run's length, as the Trainer's limits and loaders give it and as its epochs have turned out.

Ask from `on_train_start` on, not before: earlier, setting the data up would lose a stateful loader's position.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import IterableDataset

from lightning_lr.control.fields import Fields
from lightning_lr.control.progress import Progress
from lightning_lr.control.state import SavedRule
from lightning_lr.schedules.run import Run
from lightning_lr.trainer.adapters import internals, other_callbacks
from lightning_lr.trainer.checkpoint import Saved
from lightning_lr.trainer.fit.tracker import SavedPosition
from lightning_lr.trainer.workarounds import default_epochs

EpochSizes = tuple[tuple[int, int], ...]

_PATIENCES = 4  # A run often lasts a few times its patience.
_FEWEST_READINGS = 20


@dataclass(frozen=True)
class Experience:
    """Holds what is known of the size of an epoch. The fields are the saved keys."""

    declared: int | None  # The batches that the loader's length and the Trainer's limit promise.
    batches: int | None  # The batches that are really expected.
    updates_per_batch: float | None = None  # It is measured only under manual optimization.
    cut_short_at: int | None = None  # The batches of the last epoch, if a hook ended it.

    @classmethod
    def load(cls, epochs: Fields) -> "Experience":
        return cls(
            epochs.optional("declared", epochs.count, 1),
            epochs.optional("batches", epochs.count, 1),
            epochs.optional("updates_per_batch", epochs.ticks),
            epochs.optional("cut_short_at", epochs.count),
        )


class RunLength:
    """Works out the run's length in steps and epochs. Creating one, and `read_loader`, are collective calls."""

    def __init__(self, trainer: Trainer, saved: Saved | None) -> None:
        self._trainer = trainer
        self._manual = not trainer.lightning_module.automatic_optimization
        self._reloads = bool(getattr(trainer, "reload_dataloaders_every_n_epochs", 0))
        # A run that was planned over Lightning's own limit goes on as it began.
        self._spans_default_epochs = saved is not None and saved.rule.run.total_epochs == default_epochs.DEFAULT_EPOCHS
        self.experience = self._first_experience(saved)
        self.counts_batches = self._manual and not self._max_steps_may_end_the_run()
        self._extra_steps: dict[int, int] = {}
        if saved is not None:
            position = SavedPosition.load(saved.loop)
            self._keep_the_unit(saved.rule.state.progress.step, position.batches)
            self._extra_steps = self._steps_left_over(saved.rule, position.epoch_batches)

    def save(self) -> dict[str, Any]:
        return {"epochs": asdict(self.experience)}

    def _first_experience(self, saved: Saved | None) -> Experience:
        declared = self._declared_batches()
        if saved is None or "epochs" not in saved.loop:
            return Experience(declared, declared)
        earlier = Experience.load(saved.loop.section("epochs"))
        # A loader that is reloaded may still be the last epoch's, so it is compared at the first batch.
        if earlier.declared == declared or self._reloads:
            return earlier
        return Experience(declared, declared, earlier.updates_per_batch)

    def _keep_the_unit(self, step: float, batches: int) -> None:
        """Under manual optimization, go on counting what the saved run counted: batches or optimizer steps."""
        updates = self._trainer.global_step
        if not self._manual or batches == updates or self.counts_batches == (step == batches):
            return
        self.counts_batches = step == batches
        if self.experience.updates_per_batch is None and batches:
            self.experience = replace(self.experience, updates_per_batch=updates / batches)

    def _steps_left_over(self, saved: SavedRule, done: int) -> dict[int, int]:
        """Return by how many steps an epoch that is resumed after `done` batches differs from the others.

        Lightning goes on at the batch where it stopped, though the accumulation or the number of batches has changed.
        """
        if self._manual or not done or self.experience.batches is None or not saved.run.epoch_sizes:
            return {}
        progress = saved.state.progress
        usual = _size_of(progress.epoch, self._epoch_sizes())
        if usual == _size_of(progress.epoch, saved.run.epoch_sizes):
            return {}
        to_come = max(usual - done // _size_of(progress.epoch, self._accumulation()), 1)
        return {progress.epoch: int(progress.step - progress.epoch_start) + to_come - usual}

    def _max_steps_may_end_the_run(self) -> bool:
        trainer = self._trainer
        most_steps = (self.epoch_limit() or math.inf) * (self.experience.declared or math.inf) * len(trainer.optimizers)
        return 0 <= trainer.max_steps < most_steps and not other_callbacks.is_dev_run(trainer)

    def __str__(self) -> str:
        if not self._manual:
            return ""
        return "a step is a training batch" if self.counts_batches else "a step is an optimizer step, as in global_step"

    @property
    def steps_per_batch(self) -> float:
        """The steps that one batch makes, as far as that is known in advance."""
        if self._manual:
            return 1 if self.counts_batches else len(self._trainer.optimizers)
        return 1 / self._trainer.accumulate_grad_batches

    def _declared_batches(self) -> int | None:
        batches = self._trainer.num_training_batches
        # Loaders of unequal length must not give the ranks unequal rates.
        return self._trainer.strategy.broadcast(int(batches) if 0 < batches < math.inf else None)

    def read_loader(self) -> None:
        if self._reloads:
            if (declared := self._declared_batches()) != self.experience.declared:
                self.experience = Experience(declared, declared, self.experience.updates_per_batch)

    def note_epoch(self, batches: int, all_batches: int, *, cut_short: bool) -> None:
        """Expect later epochs to have this size. An epoch that a hook cut short counts only when that happens twice."""
        earlier = self.experience
        expected = earlier.batches if not batches or (cut_short and batches != earlier.cut_short_at) else batches
        updates = self._trainer.global_step / all_batches if self._manual and all_batches else None
        self.experience = Experience(earlier.declared, expected, updates, batches if cut_short else None)

    def note_overrun(self, batches: int) -> None:
        """Expect a longer epoch, because this one has reached more batches than expected."""
        guess = batches if self._trainer.is_last_batch else 2 * batches
        self.experience = replace(self.experience, batches=max(min(guess, self.experience.declared or guess), batches))

    def measure(self, interval: str, total_steps: int | None, past: EpochSizes = (), epoch: int = 0) -> Run:
        """Return the run as it is known now.

        `past` holds the sizes of the epochs before `epoch`, which cannot change.
        """
        sizes = self._epoch_sizes()
        if sizes and past:
            sizes = _joined(past, epoch, sizes)
        if sizes and (extra := self._extra_steps.get(epoch)):
            resumed = _joined(sizes, epoch, ((0, _size_of(epoch, sizes) + extra),))
            sizes = _joined(resumed, epoch + 1, sizes)
        if total_steps is not None:
            return Run.limited(total_steps, None, sizes, interval)
        return Run.limited(self._step_limit(), self.epoch_limit(), sizes, interval)

    def ends_by_epochs(self, run: Run) -> bool:
        """Say whether it is `max_epochs` that gives this run its length."""
        epochs = self.epoch_limit()
        return epochs is not None and bool(run.epoch_sizes) and run.total_steps == run.step_at(epochs)

    @property
    def may_end_sooner(self) -> bool:
        """Whether the run counts the epochs of a stream, which may run dry at any batch."""
        loaders = CombinedLoader(self._trainer.train_dataloader).flattened
        streams = [each for each in loaders if isinstance(getattr(each, "dataset", each), IterableDataset | Iterator)]
        return bool(streams) and self.epoch_limit() is not None

    def likely_steps(self, run: Run) -> int | None:
        """Guess after how many steps `EarlyStopping` ends the run, or return None if it cannot tell or is not there."""
        trainer = self._trainer
        stoppers = other_callbacks.find_all(trainer, EarlyStopping)
        return likely_steps(trainer, stoppers, self.experience.batches, self.steps_per_batch, run)

    def real_past(self, run: Run, progress: Progress) -> EpochSizes:
        """Return the run's epoch sizes, with the real size of the epoch that has just ended."""
        epoch = progress.epoch
        steps = int(progress.epoch_start)
        earlier = int(run.step_at(epoch - 1)) if run.epoch_sizes and epoch else None
        if earlier is not None and earlier <= steps:
            return _joined(run.epoch_sizes, epoch - 1, ((0, steps - earlier),))
        if not epoch:
            return ()
        even = steps // epoch  # Only their sum is known.
        return _joined(((0, even),), epoch - 1, ((0, steps - even * (epoch - 1)),))

    def _step_limit(self) -> int | None:
        limit = _whole(self._trainer.max_steps)
        updates = self.experience.updates_per_batch
        if limit is None or not self.counts_batches:
            return limit
        return math.ceil(limit / updates - 1e-9) if updates else None

    def epoch_limit(self) -> int | None:
        """Return the `max_epochs` that the user gave."""
        swa = other_callbacks.find_swa(self._trainer)
        limit = self._trainer.max_epochs if swa is None else internals.epochs_before_swa_added_one(swa)
        if default_epochs.is_default(self._trainer, limit) and not self._spans_default_epochs:
            return None
        return _whole(limit)

    def _accumulation(self) -> EpochSizes:
        """Return pairs of a first epoch and the batches in a step from then on."""
        scheduler = other_callbacks.find(self._trainer, GradientAccumulationScheduler)
        by_epoch = {0: self._trainer.accumulate_grad_batches} if scheduler is None else {0: 1, **scheduler.scheduling}
        return tuple((int(epoch), batches) for epoch, batches in sorted(by_epoch.items()))

    def _epoch_sizes(self) -> EpochSizes:
        trainer = self._trainer
        batches = self.experience.batches
        updates = self.experience.updates_per_batch
        if batches is None:
            return ()
        if self._manual:
            if self.counts_batches or (updates is None and len(trainer.optimizers) == 1):
                return ((0, batches),)
            return ((0, max(round(batches * updates), 1)),) if updates else ()
        # Lightning steps on a ragged last batch, unless the strategy accumulates or the batch is not known as the last.
        ends_unforeseen = batches < (self.experience.declared or 0)
        rounded = math.floor if trainer.strategy.handles_gradient_accumulation or ends_unforeseen else math.ceil
        return _without_repeats([(epoch, max(rounded(batches / each), 1)) for epoch, each in self._accumulation()])

    def epochs_done(self, step: int) -> int:
        """Count the finished epochs of a checkpoint without our state.

        In a validation, Lightning's count is one short.
        """
        epoch = self._trainer.current_epoch
        run = Run(epoch_sizes=self._epoch_sizes())
        return epoch + 1 if run.epoch_sizes and step == run.step_at(epoch + 1) else epoch


def likely_steps(
    trainer: Trainer, stoppers: list[EarlyStopping], batches: int | None, steps_per_batch: float, run: Run
) -> int | None:
    """Guess the length of a run from the patience of its stoppers. An epoch has so many `batches`."""
    interval = trainer.val_check_interval
    between = interval if isinstance(interval, int) else batches and batches * (interval or 1)
    if not stoppers or not between:
        return None
    every = max(between * (trainer.check_val_every_n_epoch or 1) * steps_per_batch, 1)
    readings = max(_PATIENCES * (min(each.patience for each in stoppers) + 1), _FEWEST_READINGS)
    return max(math.ceil(min(readings * every, 2**53)), other_callbacks.fewest_steps(trainer, run))


def _whole(limit: float | None) -> int | None:
    """Return a limit of the Trainer as a whole number, or None if it means that there is no limit."""
    return None if limit is None or not 0 <= limit < math.inf else math.ceil(float(limit))


def _size_of(epoch: int, sizes: EpochSizes) -> int:
    return [size for first, size in sizes if first <= epoch][-1]


def _joined(past: EpochSizes, epoch: int, future: EpochSizes) -> EpochSizes:
    current = _size_of(epoch, future)
    later = [(first, size) for first, size in future if first > epoch]
    return _without_repeats([*(pair for pair in past if pair[0] < epoch), (epoch, current), *later])


def _without_repeats(sizes: list[tuple[int, int]]) -> EpochSizes:
    return tuple(pair for index, pair in enumerate(sizes) if index == 0 or pair[1] != sizes[index - 1][1])
