"""The README's comparison. The row about two ranks is in trainer/test_devices.py, which has the processes."""

import pytest
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim.lr_scheduler import CosineAnnealingLR

from lightning_lr import Cosine, Linear, Plateau, ScheduleCallback
from tests.harness import Stock, Toy, checkpoint_at, close, needs_lightning, on, rates

pytestmark = needs_lightning("2.6")


def halving():
    return ScheduleCallback(plateau=Plateau(factor=0.5, patience=0))


def cosine(peak, length):
    return Stock(lambda optimizer: {"scheduler": CosineAnnealingLR(optimizer, length), "interval": "step"}, [peak])


def test_a_plateau_resumed_from_the_default_checkpoint():
    def fresh_and_resumed(folder, rules, model):
        options = {"batches": 1, "max_epochs": 5}
        fresh = rates(*rules(), ModelCheckpoint(folder, "{step}", save_top_k=-1), model=model(), **options)
        return fresh[2:], rates(*rules(), model=model(), ckpt=f"{folder}/step=2.ckpt", **options)

    assert fresh_and_resumed("ours", lambda: [halving()], Toy) == ([0.5, 0.25, 0.125], [0.5, 0.25, 0.125])
    fresh, resumed = fresh_and_resumed("stock", list, Stock)
    assert fresh == [0.5, 0.25, 0.125]
    assert resumed[-1] > fresh[-1]


def test_a_plateau_that_validates_every_second_epoch():
    options = {"batches": 1, "max_epochs": 6, "check_val_every_n_epoch": 2}
    assert rates(halving(), **options) == [1, 1, 1, 1, 0.5, 0.5]
    with pytest.raises(MisconfigurationException, match="val_loss"):
        rates(model=Stock(), **options)


def test_the_length_under_changing_accumulation():
    estimates = []
    ask = on("on_train_start", lambda trainer: estimates.append(trainer.estimated_stepping_batches))
    values = rates(ScheduleCallback(Linear()), GradientAccumulationScheduler({1: 4}), ask, max_epochs=2)
    assert (estimates, values) == ([8], close([1, 0.8, 0.6, 0.4, 0.2]))


def test_a_lower_rate_at_a_resume():
    path = checkpoint_at(2, model=cosine(1.0, 4), folder="stock", max_steps=4)
    assert rates(model=cosine(0.1, 4), max_steps=4, ckpt=path)[0] == close(0.5)
    path = checkpoint_at(2, ScheduleCallback(Cosine()), max_steps=4)
    with pytest.warns(UserWarning, match="peak"):
        assert rates(ScheduleCallback(Cosine()), model=Toy([0.1]), max_steps=4, ckpt=path)[0] == close(0.05)


def test_an_extended_cosine():
    stock = rates(
        model=cosine(1.0, 8), max_steps=8, ckpt=checkpoint_at(3, model=cosine(1.0, 4), folder="stock", max_steps=4)
    )
    assert stock[1] == close(0)
    assert stock[-1] > 0.8
    with pytest.warns(UserWarning, match="length"):
        ours = rates(
            ScheduleCallback(Cosine()), max_steps=8, ckpt=checkpoint_at(3, ScheduleCallback(Cosine()), max_steps=4)
        )
    assert ours == sorted(ours, reverse=True)
    assert ours[1] == close(0.5)
