"""The run's length, as the Trainer's limits and loaders give it. Ask from `on_train_start` on, not before:
earlier, setting the data up would lose a stateful loader's position."""

import math

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lightning_lr.schedules.run import Run
from lightning_lr.trainer import internals, other_callbacks

EpochSizes = tuple[tuple[int, int], ...]


def counts_batches(trainer: Trainer) -> bool:
    """Under manual optimization a step is a batch, unless `max_steps` is what will end the run."""
    if trainer.lightning_module.automatic_optimization:
        return False
    most_steps = (_epoch_limit(trainer) or math.inf) * trainer.num_training_batches * len(trainer.optimizers)
    return trainer.max_steps == -1 or trainer.max_steps >= most_steps or other_callbacks.is_dev_run(trainer)


def measure(trainer: Trainer, interval: str, total_steps: int | None, past: EpochSizes = (), epoch: int = 0) -> Run:
    """`past` holds the sizes of the epochs before `epoch`, which a resume on other devices cannot change."""
    sizes = _epoch_sizes(trainer)
    if sizes and past:
        current = [size for first, size in sizes if first <= epoch][-1]
        later = [(first, size) for first, size in sizes if first > epoch]
        sizes = _without_repeats([*(pair for pair in past if pair[0] < epoch), (epoch, current), *later])
    if total_steps is not None:
        run = Run.limited(total_steps, None, sizes, interval)
    else:
        max_steps = None if trainer.max_steps == -1 or counts_batches(trainer) else trainer.max_steps
        run = Run.limited(max_steps, _epoch_limit(trainer), sizes, interval)
    return trainer.strategy.broadcast(run)  # Loaders of unequal length must not give the ranks unequal rates.


def _epoch_limit(trainer: Trainer) -> int | None:
    swa = other_callbacks.find_swa(trainer)
    epochs = trainer.max_epochs if swa is None else internals.epochs_before_swa_added_one(swa)
    return None if epochs == -1 else epochs


def _epoch_sizes(trainer: Trainer) -> EpochSizes:
    batches = trainer.num_training_batches
    if batches == math.inf or batches == 0:
        return ()
    if not trainer.lightning_module.automatic_optimization:
        return ((0, int(batches)),) if counts_batches(trainer) or len(trainer.optimizers) == 1 else ()
    scheduler = other_callbacks.find(trainer, GradientAccumulationScheduler)
    accumulation = {0: trainer.accumulate_grad_batches} if scheduler is None else {0: 1, **scheduler.scheduling}
    # Lightning steps on a ragged last batch; a strategy that accumulates by itself does not.
    rounded = math.floor if trainer.strategy.handles_gradient_accumulation else math.ceil
    return _without_repeats([(epoch, max(rounded(batches / each), 1)) for epoch, each in sorted(accumulation.items())])


def _without_repeats(sizes: list[tuple[int, int]]) -> EpochSizes:
    return tuple(pair for index, pair in enumerate(sizes) if index == 0 or pair[1] != sizes[index - 1][1])


def epochs_done(trainer: Trainer, step: int) -> int:
    """For a checkpoint without our own count. Lightning's is one short if it was saved in a validation."""
    epoch, run = trainer.current_epoch, Run(epoch_sizes=_epoch_sizes(trainer))
    return epoch + 1 if run.epoch_sizes and step == run.step_at(epoch + 1) else epoch
