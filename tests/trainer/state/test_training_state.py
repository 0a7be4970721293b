"""Taking the training state, training on and putting it back, is as if the detour had not happened."""

import copy
import gc
import math
import random

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, callbacks
from torch import nn

from lightning_lr import ScheduleCallback
from lightning_lr.optim.tensors import mapped
from lightning_lr.trainer.fit.coordinator import Coordinator
from tests.harness import fit, needs_lightning, told
from tests.trainer.recovery.runs import NAN, Network, at_batch, every_16, everything, guarded, recorded, scaler, spoil

HAS_EMA = hasattr(callbacks, "WeightAveraging")


class Adaptive(torch.optim.Optimizer):
    """It learns in its groups, in a shared entry of its state and in an attribute, as Prodigy and others do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "d": 0.1})
        self.rounds = 0

    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        self.rounds += 1
        self.state["k"] = self.state.get("k", torch.zeros(())) + 1
        for group in self.param_groups:
            group["step"], group["d"] = group.get("step", 0) + 1, group["d"] * 1.1
            size = group["lr"] * group["d"] * (1 / group["step"] + 1 / self.rounds + 1 / self.state["k"].item())
            for parameter in (each for each in group["params"] if each.grad is not None):
                parameter.data.sub_(parameter.grad, alpha=size)
        return loss


class Centring(nn.Module):
    """Keeps a running mean as extra state."""

    centre = torch.zeros(4)

    def forward(self, values):
        self.centre = 0.9 * self.centre + 0.1 * values.detach().float().mean(0)
        return values - self.centre

    def get_extra_state(self):
        return {"centre": self.centre}

    def set_extra_state(self, state):
        self.centre = state["centre"]


class Growing(nn.Module):
    """A cache that grows with each call, with its length in a plain attribute, and a mean that begins as None."""

    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("cache", torch.ones(1), persistent=False)
        self.register_buffer("mean", None)

    def forward(self, values):
        self.length, self.cache = self.length + 1, torch.cat([self.cache, torch.ones(1)])
        own = values.detach().float().mean()
        self.mean = own if self.mean is None else (self.mean + own) / 2
        return values * (1 + (self.cache / torch.ones(self.length)).sum() / 1000) - self.mean


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)

    def forward(self, values):
        self.teacher.weight.data.lerp_(self.student.weight.data, 0.1)
        return self.student(values) + self.teacher(values)


class OwnAverage(Callback):
    training_state = ("shadow", "updates")

    def __init__(self):
        self.shadow, self.updates = {}, 0

    def on_train_batch_end(self, trainer, model, *_):
        self.updates += 1
        for name, weight in model.named_parameters():
            self.shadow[name] = self.shadow.get(name, weight.detach()).lerp(weight.detach(), 1 / self.updates)


PARTS = [Centring, Growing, Teacher, lambda: nn.BatchNorm1d(4), lambda: nn.Linear(4, 4).requires_grad_(False), nn.Tanh]
OPTIMIZERS = [
    Adaptive,
    torch.optim.AdamW,
    torch.optim.NAdam,
    torch.optim.RMSprop,
    torch.optim.Adagrad,
    torch.optim.ASGD,
]


class Detour(LightningModule):
    """It takes the state before update `start`, and puts it back after a detour of that many batches."""

    def __init__(self, seed, start, length, accumulation):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(3, 4), *(part() for part in draw.sample(PARTS, draw.randint(1, 4))))
        self.optimizer_class, self.start, self.length = draw.choice(OPTIMIZERS), start * accumulation, length

    def on_train_batch_start(self, batch, index):
        state = Coordinator.of(self.trainer).fit.training_state
        state.start()
        if index == self.start:
            self.saved = state.take()
        if index == self.start + self.length:
            state.restore(self.saved) if self.length else None

    def training_step(self, batch, index):
        index -= self.length * (index >= self.start + self.length)
        inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(index))
        return (self.layers(inputs).float() - inputs[:, :1]).square().mean()

    def configure_optimizers(self):
        return self.optimizer_class([each for each in self.parameters() if each.requires_grad], lr=0.01)


@pytest.mark.parametrize("seed", range(40))
def test_a_detour_leaves_the_same_bits(seed):
    draw = random.Random(-seed)
    start, accumulation, precision = draw.choice([0, 1, 3]), draw.choice([1, 2]), draw.choice([0, 1, 2, 3])
    averaging = draw.choice([None, "own", *["ema"] * HAS_EMA])

    def run(updates):
        model, more = Detour(seed, start, updates * accumulation, accumulation), []
        if averaging == "ema":  # torch cannot average buffers that change their shape.
            model.layers = nn.Sequential(*(each for each in model.layers if not isinstance(each, Growing)))
        if averaging is not None:
            more = [OwnAverage() if averaging == "own" else callbacks.WeightAveraging()]
        options = [{}, {"precision": "bf16-mixed"}, scaler(growth_interval=2), scaler(init_scale=2.0**19)][precision]
        options |= {"max_steps": 7 + updates, "accumulate_grad_batches": accumulation, "batches": 100, "val": None}
        trainer = fit(ScheduleCallback(), *more, model=model, **options)
        scale = trainer.precision_plugin.state_dict()
        state = (
            model.state_dict(),
            trainer.optimizers[0].state_dict(),
            scale,
            (more[0].shadow, more[0].updates) if averaging == "own" else 0,
        )
        return mapped(state, lambda tensor: tensor.tolist())

    assert run(4) == run(0)


def with_layers(*layers, faults=None):
    model = Network(faults)
    model.layers = nn.Sequential(*layers)
    return model


def test_a_rewind_takes_the_optimizers_own_learning_back_and_not_the_scheduled_values():
    model = Network()
    model.configure_optimizers = lambda: Adaptive(model.parameters(), lr=0.01)
    decay = at_batch(30, lambda model: model.trainer.optimizers[0].param_groups[0].update(weight_decay=0.3))
    (optimizer,) = guarded(model, spoil(40), decay, steps=41, recovery=every_16()).optimizers
    (group,) = optimizer.param_groups
    assert (group["step"], optimizer.rounds, optimizer.state["k"]) == (16, 16, 16)
    assert (group["d"], group["lr"], group["weight_decay"]) == (pytest.approx(0.1 * 1.1**16), 0.005, 0.3)


@pytest.mark.parametrize("part", [Centring, Growing])
@pytest.mark.parametrize("bad", [0, 5])
def test_a_skip_puts_extra_state_and_new_buffers_back(part, bad):
    def run(skipped):
        torch.manual_seed(0)
        model = with_layers(nn.Linear(3, 4), part(), faults={bad: NAN})
        batches = [index for index in range(10) if skipped or index != bad]
        guarded(model, steps=len(batches), batches=torch.tensor(batches))
        return mapped((model.state_dict(), dict(model.named_buffers())), lambda tensor: tensor.tolist())

    assert run(True) == run(False)


@pytest.mark.parametrize("faults", [{}, {0: NAN}])
def test_lazy_layers_go_back_to_their_first_values(faults):
    model, first = with_layers(nn.LazyLinear(4), nn.LazyBatchNorm1d(), faults=faults), []
    model.on_before_optimizer_step = lambda _: first.append(model.layers[0].weight.tolist())
    trainer = guarded(model, spoil(5), steps=6)
    assert (trainer.rewinds, model.layers[0].weight.tolist()) == ([(6, 0)], first[0])
    assert all(each.isfinite().all() for each in model.layers.state_dict().values())


@pytest.mark.parametrize("how", ["None", "registered", "in place"])
def test_a_mask_that_the_first_step_builds_is_no_fault(how):
    class Masked(Network):
        def training_step(self, batch):
            if self.global_step == 0 and how == "in place":
                self.late.fill_(-math.inf)
            elif self.global_step == 0:
                self.register_buffer("late", torch.full((2,), -math.inf))
            return super().training_step(batch) + self.late.exp().sum()

    def run(train, *more):
        model = Masked()
        if how != "registered":
            model.register_buffer("late", None if how == "None" else torch.zeros(2))
        return train(model, *more)

    bare = run(lambda model: fit(model=model, batches=100, val=None, max_steps=20))
    assert everything(run(guarded)) == everything(bare)
    assert run(guarded, spoil(3)).lightning_module.late.tolist() == [-math.inf] * 2


def test_a_buffer_that_a_sound_batch_spoils_is_put_back_alone():
    model, (seen, record) = (
        Network(),
        recorded(lambda trainer: trainer.lightning_module.layers[1].running_mean.tolist()),
    )
    model.register_buffer("ratio", torch.ones(2))
    model.on_before_backward = lambda loss: model.ratio.mul_(NAN if model.global_step == 2 else 2)
    assert guarded(model, record, steps=4).skips == []
    assert (model.ratio.tolist(), seen[2] != seen[3]) == ([8, 8], True)


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.ones(2, 2)


ODD_KINDS = {
    "sparse COO": lambda: torch.eye(2).to_sparse(),
    "sparse CSR": lambda: torch.eye(2).to_sparse_csr(),
    "float8": lambda: torch.eye(2).to(torch.float8_e4m3fn),
    "expanded": lambda: torch.ones(1, 2).expand(2, 2),
    "inference": made_in_inference_mode,
    "quantized": lambda: torch.quantize_per_tensor(torch.eye(2), 0.5, 0, torch.qint8),
    "complex": lambda: torch.eye(2, dtype=torch.complex128),
    "bool": lambda: torch.eye(2).bool(),
    "empty": lambda: torch.ones(0),
}


@pytest.mark.parametrize("kind", ODD_KINDS)
def test_buffers_and_frozen_weights_of_odd_kinds(kind):
    def values(tensor):
        return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).to(torch.complex64).tolist()

    model = Network({3: NAN})
    model.register_buffer("odd", ODD_KINDS[kind]())
    model.frozen = nn.Parameter(ODD_KINDS[kind](), requires_grad=False)
    model.configure_optimizers = lambda: torch.optim.AdamW(model.layers.parameters())
    trainer = guarded(model, spoil(12), steps=14)
    assert (trainer.skips, len(trainer.rewinds)) == ([3], 1)
    assert values(model.odd) == values(model.frozen) == values(ODD_KINDS[kind]())


def mostly_frozen(*more):
    torch.manual_seed(0)
    frozen = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))).requires_grad_(False)
    return with_layers(nn.Linear(3, 64), frozen, nn.Linear(64, 4), *more)


def bytes_of_tensors():
    gc.collect()
    plain = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    storages = [each.untyped_storage() for each in plain if each.layout == torch.strided and not each.is_meta]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.slow
def test_a_frozen_model_is_not_copied():
    model, sizes = mostly_frozen(), []
    size, before = sum(each.nbytes for each in model.parameters()), bytes_of_tensors()
    guarded(model, at_batch(40, lambda _: sizes.append(bytes_of_tensors())), steps=41)
    assert 0 < (sizes[0] - before) / size < 0.5


def test_a_teacher_within_a_frozen_model_is_rewound_to_the_first_weights_too():
    model = mostly_frozen(Teacher())
    first = copy.deepcopy(model.state_dict())
    assert guarded(model, spoil(4), steps=5).rewinds == [(5, 0)]
    assert all(map(torch.equal, model.state_dict().values(), first.values()))


@pytest.mark.parametrize("spoiled", [10, 50])
def test_a_large_frozen_weight_that_changes_goes_back_or_is_named(spoiled, recwarn):
    model = mostly_frozen()
    model.on_train_batch_end = lambda *_: model.layers[1][5].weight.data.add_(1e-4)
    seen = {}
    model.on_train_batch_start = lambda batch, index: seen.update({index: model.layers[1][5].weight.tolist()})
    ((_, to_step),) = guarded(model, spoil(spoiled), steps=spoiled + 1, recovery=every_16()).rewinds
    restored = model.layers[1][5].weight - 1e-4  # The hook has run once more.
    assert torch.allclose(restored, torch.tensor(seen[to_step or 1]), atol=1e-6)
    assert ["'layers.1.5.weight' could not go back" in each for each in told(recwarn)] == [True] * (to_step == 0)


def test_weights_that_are_unfrozen_later_go_back_to_their_frozen_values():
    model = mostly_frozen()
    first = model.layers[1][5].weight.clone()
    thaw = at_batch(20, lambda model: model.requires_grad_() is None)
    assert guarded(model, thaw, spoil(24), steps=25, recovery=every_16()).rewinds == [(25, 0)]
    assert torch.equal(model.layers[1][5].weight, first)


@needs_lightning("2.6")
def test_a_rewind_takes_lightnings_average_back():
    def average(trainer):
        return [each.tolist() for each in ema._average_model.state_dict().values()]

    ema, seen = callbacks.EMAWeightAveraging(decay=0.5), {}
    record = at_batch(16, lambda model: seen.update(then=average(model.trainer), weight=model.layers[0].weight.clone()))
    model = Network()
    guarded(model, ema, record, spoil(40), steps=41, recovery=every_16())
    assert torch.allclose(model.layers[0].weight, (torch.tensor(seen["then"][2]) + seen["weight"]) / 2)


def test_a_rewind_to_before_swa_began_leaves_an_average_of_the_restored_weights():
    swa, (seen, record) = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=3), recorded()
    model = with_layers(nn.Linear(3, 4))
    trainer = guarded(model, swa, record, spoil(42), steps=-1, batches=15, max_epochs=3, recovery=every_16())
    assert trainer.rewinds == [(43, 16)]
    assert model.layers[0].weight.tolist() == seen[16][1]


@pytest.mark.parametrize(("declared", "message"), [("shadow", "must list the names"), (["shade"], "names 'shade'")])
def test_a_wrong_declaration_is_refused_before_the_first_update(declared, message):
    callback, model = OwnAverage(), Network()
    callback.training_state = declared
    with pytest.raises(ValueError, match=message):
        guarded(model, callback)
    assert model.global_step == 0


def test_extra_state_that_cannot_go_back_is_refused():
    class OneWay(nn.Identity):
        def get_extra_state(self):
            return 1

    class Open(Centring):
        def get_extra_state(self):
            return (each for each in ())

    for part, message in ((OneWay(), "Give it a set_extra_state"), (Open(), "cannot be copied")):
        with pytest.raises(ValueError, match=rf"extra state of layers.1 .*{message}"):
            guarded(with_layers(nn.Linear(3, 4), part))


def test_a_frozen_weight_whose_values_changed_places_is_rewound():
    model = Network()
    model.order = nn.Parameter(torch.tensor([1.0, 1, 0, 0]), requires_grad=False)

    def flip_and_spoil(_):
        model.order.data.copy_(model.order.flip(0))
        model.layers[0].bias.data.fill_(NAN)

    assert guarded(model, at_batch(20, flip_and_spoil), recovery=every_16(), steps=24).rewinds == [(21, 0)]
    assert model.order.tolist() == [1, 1, 0, 0]
