"""Each use of Lightning's private attributes, pinned against its public behaviour."""

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_lr.trainer import internals
from tests.harness import Toy, at_step, checkpoint_at, every_step, fit, needs_lightning, on, stop, trainer_with


def at_each(hook, read, *callbacks, **options):
    seen = []
    fit(*callbacks, on(hook, lambda trainer: seen.append(read(trainer))), **options)
    return seen


def test_logging_step():
    options = {"batches": 8, "max_epochs": 1, "accumulate_grad_batches": 2, "log_every_n_steps": 2}
    assert at_each("on_train_batch_end", internals.logging_step, **options) == [
        None,
        None,
        None,
        1,
        None,
        None,
        None,
        3,
    ]


def test_metric_stores():
    trainer = trainer_with()
    metrics, bar = internals.metric_stores(trainer)
    metrics["a"], bar["b"] = 1, 2
    assert (trainer.callback_metrics, trainer.progress_bar_metrics) == ({"a": 1}, {"b": 2})


def test_batches_processed():
    assert at_each("on_before_optimizer_step", internals.batches_processed, max_steps=2) == [0, 1]
    assert at_each("on_train_batch_end", internals.batches_processed, max_steps=2) == [1, 2]


def test_is_first_batch():
    assert at_each("on_train_batch_start", internals.is_first_batch, batches=2, max_epochs=2) == [True, False] * 2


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
        before = trainer.fit_loop.state_dict(), torch.get_rng_state().tolist()
        internals.run_validation(trainer, [], 7)
        unchanged = before == (trainer.fit_loop.state_dict(), torch.get_rng_state().tolist())
        return unchanged, trainer.training, trainer.lightning_module.training, trainer.callback_metrics["val_loss"]

    model = Toy(metric=lambda module: float(module.current_epoch))
    assert at_each("on_train_start", aside, model=model, max_steps=1) == [(True, True, True, 7)]


@pytest.mark.parametrize("step", [2, 4])
def test_count_saved_batch(step):
    path = checkpoint_at(step, max_epochs=2)
    assert fit(on("on_train_start", internals.count_saved_batch), max_epochs=2, ckpt=path).global_step == 8


@needs_lightning("2.5")
def test_mend_epoch_counters():
    def run(*callbacks, ckpt):
        return fit(on("on_train_batch_start", internals.mend_epoch_counters), *callbacks, max_epochs=5, ckpt=ckpt)

    run(every_step("again"), ckpt=checkpoint_at(4, max_epochs=5))
    assert run(ckpt="again/step=12.ckpt").global_step == 20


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
    assert internals.last_saved_step(saver) == 3


def test_how_the_data_is_split():
    trainers = [
        trainer_with(),
        trainer_with(strategy="ddp", devices=2, num_nodes=3),
        trainer_with(strategy="ddp", devices=2, use_distributed_sampler=False),
        trainer_with(strategy=ModelParallelStrategy(), devices=2),
    ]
    assert list(map(internals.data_parallel_size, trainers)) == [1, 6, 2, 1]
    assert list(map(internals.uses_distributed_sampler, trainers)) == [False, True, False, True]
