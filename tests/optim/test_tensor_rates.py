import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lr import Constant, Cosine, Linear, Plateau, ScheduleCallback, ScheduledLR
from tests.harness import SGD, Toy, checkpoint_at, fit, on, trainer_with, used, within
from tests.harness import loader as batches

EXPECTED = [0, 0.5, 1, 1, 1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5]


class TensorRate(Toy):
    def __init__(self):
        super().__init__()
        self.rate = torch.tensor(1.0)

    def configure_optimizers(self):
        return SGD([{"params": [weight], "lr_scale": 0.5**i} for i, weight in enumerate(self.weights)], lr=self.rate)


def plan():
    return ScheduleCallback(Constant(warmup=2), plateau=Plateau(factor=0.5, patience=0))


def watched(model, **options):
    seen = []
    watcher = on("on_before_optimizer_step", lambda t: seen.append([g["lr"] for g in t.optimizers[0].param_groups]))
    optimizer = fit(plan(), watcher, model=model, max_epochs=3, **options).optimizers[0]
    assert seen[0][0] is model.rate
    assert len({id(rate) for rates in seen for rate in rates}) == 3  # One tensor each, from start to end.
    return optimizer


def test_a_shared_tensor_becomes_one_for_each_group_and_is_filled_in_place():
    optimizer = watched(TensorRate())
    assert [used(optimizer, i) for i in range(3)] == [[rate / 2**i for rate in EXPECTED] for i in range(3)]
    assert optimizer.defaults["lr"] == 1


@pytest.mark.parametrize("floats", [False, True])
def test_it_stays_a_tensor_through_a_resume(floats):
    first = TensorRate()
    first.rate = 1.0 if floats else first.rate
    optimizer = watched(TensorRate(), ckpt=checkpoint_at(6, plan(), model=first, max_epochs=3))
    assert used(optimizer, 1) == [rate / 2 for rate in EXPECTED[6:]]


def test_a_tensor_used_for_a_second_run_still_has_its_peak():
    model = TensorRate()
    assert [used(watched(model)) for _ in range(2)] == [EXPECTED] * 2


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.split(".")[0])
        return function(*args, **(kwargs or {}))


def test_many_tensors_take_two_operations():
    groups = [{"params": [torch.zeros(1)], "lr_scale": i + 1} for i in range(50)]
    optimizer = torch.optim.SGD(groups, lr=torch.tensor(1.0))
    scheduler = ScheduledLR(optimizer, Linear(), total_steps=4)
    with Operations() as operations:
        scheduler.step()
        scheduler.get_last_lr()
    assert operations.names == ["_foreach_zero_", "_foreach_add_"]
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.75 * (i + 1) for i in range(50)]


def test_an_ordinary_step_reads_no_tensor_back():
    operations = Operations()
    callback = within(lambda trainer: operations, ScheduleCallback(Cosine(warmup=2)))
    trainer = trainer_with(callback, max_epochs=2, logger=True, log_every_n_steps=1)
    trainer.fit(TensorRate(), batches(4))
    assert "_foreach_add_" in operations.names
    assert "_local_scalar_dense" not in operations.names


def compilations(optimizer_class, rate, schedule):
    torch._dynamo.reset()
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.ones(2)
    optimizer, counter = optimizer_class([weight], lr=rate), CompileCounter()
    scheduler = schedule and ScheduledLR(optimizer, schedule, total_steps=6)
    step = torch.compile(lambda: optimizer.step(), backend=counter)
    for _ in range(6):
        step()
        if scheduler:
            scheduler.step()
    return counter.frame_count, weight[0].item()


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.slow
def test_a_compiled_step_compiles_no_more_often_than_at_a_constant_rate(optimizer_class):
    constant, _ = compilations(optimizer_class, torch.tensor(1.0), None)
    scheduled, weight = compilations(optimizer_class, torch.tensor(1.0), Linear())
    assert 0 < scheduled <= constant
    assert weight == pytest.approx(-3.5, rel=1e-4)  # 6/6 + 5/6 + ... + 1/6
