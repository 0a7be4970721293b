"""Each use of Lightning's private attributes, pinned against its public behaviour."""

import contextlib
import pickle

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_lr import Linear, ScheduleCallback
from lightning_lr.trainer.adapters import checkpoint_files, internals, listening
from tests.harness import (
    Toy,
    at_step,
    checkpoint_at,
    every_step,
    fit,
    on,
    stop,
    trainer_with,
)


def at_each(hook, read, *callbacks, **options):
    seen = []
    fit(*callbacks, on(hook, lambda trainer: seen.append(read(trainer))), **options)
    return seen


def test_listen_to_logging():
    logged, reads, patches = [], [], []

    def listen(trainer):
        def around(metrics):
            if trainer.training and internals.is_logging_a_batch(trainer):
                logged.append((internals.logged_step(trainer), *metrics))
            return contextlib.nullcontext()

        patches.append(listening.to_logging(trainer, lambda: reads.append(1), around))

    options = {"batches": 8, "max_epochs": 1, "accumulate_grad_batches": 2, "log_every_n_steps": 2}
    trainer = fit(on("on_train_start", listen), logger=CSVLogger("csv"), **options)
    assert logged == [(1, "train_loss"), (3, "train_loss")]
    assert (trainer.callback_metrics["val_loss"], reads) == (1, [1])
    patches[0].undo()
    assert (trainer.callback_metrics["val_loss"], reads) == (1, [1])


def test_a_trainer_can_be_pickled_during_the_fit():
    """As for a loader's spawned workers, where its collate function is a method of the datamodule."""

    class Plain(Toy):
        __reduce__ = lambda self: (Toy, ())  # noqa: E731

        def configure_optimizers(self):
            return torch.optim.SGD(self.groups())

        def on_train_start(self):
            copies.append(pickle.loads(pickle.dumps(self.trainer._logger_connector)))

    copies = []
    fit(ScheduleCallback(Linear()), model=Plain(), batches=range(2), val=None, max_steps=2)
    assert type(copies[0]) is type(trainer_with()._logger_connector)


def test_metric_stores():
    trainer = trainer_with()
    metrics, bar = internals.metric_stores(trainer)
    metrics["a"], bar["b"] = 1, 2
    assert (trainer.callback_metrics, trainer.progress_bar_metrics) == ({"a": 1}, {"b": 2})


def test_batches_processed():
    assert at_each("on_before_optimizer_step", internals.batches_processed, max_steps=2) == [0, 1]
    assert at_each("on_train_batch_end", internals.batches_processed, max_steps=2) == [1, 2]


def test_batches_in_epoch():
    assert at_each("on_train_batch_start", internals.batches_in_epoch, batches=2, max_epochs=2) == [1, 2] * 2


def test_loaded_checkpoint():
    path = checkpoint_at(1, max_steps=2)
    assert at_each("on_fit_start", lambda t: internals.loaded_checkpoint(t)["global_step"], max_steps=2, ckpt=path) == [
        1
    ]


def test_validation_is_scheduled():
    seen = at_each(
        "on_train_batch_end", internals.validation_is_scheduled, at_step(3, stop), max_epochs=1, val_check_interval=2
    )
    assert seen == [False, True, False]


def test_run_validation_disturbs_nothing():
    def aside(trainer):
        before = trainer.fit_loop.state_dict()
        internals.run_validation(trainer, [], 7)
        unchanged = before == trainer.fit_loop.state_dict()
        return unchanged, trainer.training, trainer.lightning_module.training, trainer.callback_metrics["val_loss"]

    model = Toy(metric=lambda module: float(module.current_epoch))
    assert at_each("on_train_start", aside, model=model, max_steps=1) == [(True, True, True, 7)]


def test_epochs_before_swa_added_one():
    model, swa = Toy(), StochasticWeightAveraging(0.1)
    model.norm = torch.nn.BatchNorm1d(1)
    assert at_each(
        "on_train_start",
        lambda t: (internals.epochs_before_swa_added_one(swa), t.max_epochs),
        swa,
        model=model,
        max_epochs=2,
    ) == [(2, 3)]


def test_last_saved_step():
    saver = every_step()
    fit(saver, max_steps=3)
    assert checkpoint_files.last_saved_step(saver) == 3


def test_how_the_data_is_split():
    trainers = [
        trainer_with(),
        trainer_with(strategy="ddp", devices=2, num_nodes=3),
        trainer_with(strategy="ddp", devices=2, use_distributed_sampler=False),
        trainer_with(strategy=ModelParallelStrategy(), devices=2),
    ]
    assert list(map(internals.data_parallel_size, trainers)) == [1, 6, 2, 1]
    assert list(map(internals.uses_distributed_sampler, trainers)) == [False, True, False, True]
