import pytest
import torch
from torch import nn

from lightning_lr.optim import snapshot

OPTIMIZERS = {
    "SGD": {"momentum": 0.9},
    "AdamW": {"amsgrad": True},
    "RMSprop": {"centered": True},
    "Adagrad": {},
    "NAdam": {},
    "LBFGS": {"max_iter": 2},
}


def train(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        loss = (model(torch.arange(8.0).view(4, 2).sin()) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return [each.tolist() for each in model.state_dict().values()]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("before", [0, 2])
def test_training_repeats_itself_after_a_restore_and_the_rate_is_left_alone(name, before):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, **OPTIMIZERS[name])
    first = snapshot.take(model, [optimizer])
    train(model, optimizer, before)
    kept, expected = snapshot.take(model, [optimizer]), train(model, optimizer, 3)
    for detour in (kept, first):  # After the first snapshot, the optimizer has no state to restore into.
        optimizer.param_groups[0]["lr"] = 0.5
        train(model, optimizer, 2)
        snapshot.restore(detour, model, [optimizer])
        snapshot.restore(kept, model, [optimizer])
        assert optimizer.param_groups[0]["lr"] == 0.5
        optimizer.param_groups[0]["lr"] = 0.1
        assert train(model, optimizer, 3) == expected


def test_a_parameter_outside_the_module_a_grown_buffer_and_a_lazy_layer():
    model, outside = nn.LazyLinear(2), nn.Parameter(torch.ones(1))
    model.register_buffer("queue", torch.ones(1))
    optimizers = [torch.optim.SGD([outside], lr=1)]
    kept = snapshot.take(model, optimizers)
    model.queue, outside.data = torch.zeros(3), torch.zeros(1)
    model(torch.ones(2))
    snapshot.restore(kept, model, optimizers)
    assert (model.queue.tolist(), outside.tolist()) == ([1], [1])
