import pytest
import torch

from lightning_lr import Constant, Product, ScheduleCallback, ScheduledLR
from lightning_lr.compat import paddle
from tests.harness import Toy, checkpoint_at, close, current, fit, plain_optimizer, rates, used


class Harmonic(paddle.LearningRateDecay):
    def step(self):
        return 0.6 / self.step_num


class Halving(paddle._LearningRateEpochDecay):
    def get_lr(self):
        return self.base_lr / 2**self.epoch_num


def test_calling_returns_a_tensor_and_moves_on():
    decay = Harmonic(begin=1, step=2, dtype="float64")
    first = decay()
    assert (first.shape, first.dtype, first.item(), decay().item()) == ((1,), torch.float64, 0.6, 0.6 / 3)
    assert decay.state_dict() == {"step_num": 5}


def test_epochs_move_only_when_told():
    decay = Halving(1.0)
    assert [decay().item(), decay().item(), decay.epoch() or decay().item(), decay.epoch(3) or decay().item()] == [
        1,
        1,
        0.5,
        0.125,
    ]
    other = Halving(1.0)
    other.set_dict(decay.state_dict())
    assert other.state_dict() == {"epoch_num": 3, "learning_rate": 0.125}


def test_bad_input():
    with pytest.raises(TypeError, match="learning_rate"):
        Halving("0.1")
    with pytest.raises(ValueError, match="learning_rate"):
        Halving(-0.1)
    decay = Halving(1.0)
    with pytest.raises(RuntimeError, match="learning_rate"):
        decay.set_state_dict({"epoch_num": 5})
    assert decay.epoch_num == 0
    with pytest.warns(UserWarning, match="spare"):
        decay.load_state_dict({"epoch_num": 5, "learning_rate": 0.5, "spare": 1})


def test_through_the_callback_it_sets_the_first_group_and_resumes():
    decay = Harmonic(begin=1)
    path = checkpoint_at(1, ScheduleCallback(decay), model=Toy((2.0, 1.0)), max_steps=3)
    optimizer = fit(ScheduleCallback(Harmonic(begin=1)), model=Toy((2.0, 1.0)), max_steps=3, ckpt=path).optimizers[0]
    assert used(optimizer, 0) + used(optimizer, 1) == close([0.3, 0.2, 0.15, 0.1])
    assert decay.step_num == 1


def test_an_epoch_decay_counts_epochs():
    assert rates(ScheduleCallback(Halving(0.5)), batches=2, max_epochs=2) == [0.5, 0.5, 0.25, 0.25]


def test_wherever_a_schedule_goes():
    assert Product([Harmonic(begin=1), Constant(warmup=2)]).values(3, peak=7) == close([0, 0.15, 0.2])
    assert current(ScheduledLR(plain_optimizer(5.0), Halving(0.5)).optimizer) == close([0.5])


def test_a_key_that_is_not_set_is_skipped():
    class Lazy(Harmonic):
        def _state_keys(self):
            self.keys = ["step_num", "best"]

    decay = Lazy(begin=1)
    decay.set_state_dict(Lazy(begin=4).state_dict())
    assert decay.state_dict() == {"step_num": 4}
