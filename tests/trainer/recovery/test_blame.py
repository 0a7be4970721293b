"""Recovery blames only the updates, and sees a blow-up however the module deals with it."""

import copy
import math

import pytest
import torch
import torchmetrics
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelPruning
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from lightning_lr import DivergenceRecovery, Plateau, ScheduleCallback
from tests.harness import Scripted, fit, on, save_at, told
from tests.trainer.recovery.runs import NAN, Network, at_batch, every_16, everything, guarded, recorded, spoil


class Regression(LightningModule):
    def __init__(self, seed=0, shifts=None):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
        self.shifts = shifts or {}

    def loss(self, index, size=32):
        inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(index))
        targets = inputs[:, :1] * 2 - inputs[:, 1:2].abs() + inputs.roll(1, 0)[:, 7:] / 6
        return (self.layers(inputs) - targets - self.shifts.get(index, 0)).square().mean()

    def training_step(self, batch):
        return self.loss(int(batch))

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.01)


def final(trainer):
    return trainer.lightning_module.loss(10**6, 2000).item()


def wreck(model):
    for each in model.parameters():
        each.data.mul_(4)


def once(index, action):
    """By the batch, since a module that steps by hand may not move `global_step` on."""
    return on("on_train_batch_start", lambda t: t.fit_loop.epoch_loop.batch_idx == index and action(t.lightning_module))


def make_nan(model):
    model.layers[0].weight.data.fill_(NAN)


def zero_most(model):
    weight = model.layers[0].weight.data
    weight[weight.abs() < weight.abs().quantile(0.95)] = 0
    model.layers[0].weight.register_hook(lambda gradient: gradient * (weight != 0))


def with_torchs_prune(model):
    prune.l1_unstructured(model.layers[0], "weight", 0.95)


def sparsity(model):
    model.loss(0)
    return float((model.layers[0].weight.abs() < 0.15).float().mean())


@pytest.mark.parametrize("blows_up_at", [None, 101, 120])
@pytest.mark.parametrize("how", [zero_most, with_torchs_prune])
def test_pruning_is_the_new_baseline(how, blows_up_at):
    trainer = guarded(Regression(), at_batch(100, how), spoil(blows_up_at), steps=130, recovery=every_16())
    assert (trainer.skips, len(trainer.rewinds)) == ([], blows_up_at is not None)
    assert sparsity(trainer.lightning_module) > 0.85
    assert math.isfinite(final(trainer))


def test_model_pruning_beside_a_rewind_and_restore_best():
    class Scored(Regression):
        def validation_step(self, batch):
            self.log("val_loss", float(self.current_epoch), batch_size=1)

    pruning = ModelPruning(
        "l1_unstructured", amount=0.5, make_pruning_permanent=False, use_lottery_ticket_hypothesis=False
    )
    rule = ScheduleCallback(plateau=Plateau(patience=1, restore_best=True))
    trainer = guarded(Scored(), pruning, spoil(41), steps=80, batches=20, val=1, rule=rule)
    assert (len(trainer.rewinds), sparsity(trainer.lightning_module) > 0.85) == (1, True)


def test_weights_that_a_hook_has_wrecked_are_no_baseline():
    trainer = guarded(Regression(), at_batch(100, wreck), steps=130)
    assert (len(trainer.rewinds), final(trainer) < 0.2) == (1, True)


@pytest.mark.parametrize("has_target", [True, False])
def test_a_loss_that_rises_as_its_targets_do_is_no_blow_up(has_target):
    class Bootstrapping(LightningModule):
        def __init__(self):
            super().__init__()
            self.values = nn.Parameter(torch.zeros(4))
            self.target = nn.Parameter(torch.zeros(4), requires_grad=False)

        def training_step(self, batch):
            self.target.data.copy_(self.values.data)
            wanted = (self.target if has_target else self.values.detach()) * 1.5 + (1 if batch < 3 else 0.1)
            return (self.values - wanted).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam([self.values], lr=0.02)

    assert guarded(Bootstrapping(), steps=200).faults == []


class Strict(Network):
    def training_step(self, batch):
        inputs = self.inputs(batch)
        loss = -torch.distributions.Normal(self.layers(inputs), 1, validate_args=True).log_prob(inputs[:, :1]).mean()
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss


@pytest.mark.parametrize("is_automatic", [True, False])
def test_an_error_that_nan_causes_is_a_bad_step(is_automatic):
    model = Strict({5: NAN})
    model.automatic_optimization = is_automatic
    trainer = guarded(model, once(20, make_nan), steps=25)
    skip, *_, rewind = trainer.faults
    assert ("raised ValueError" in skip["reason"], skip["module"], rewind["kind"]) == (True, "layers.0", "rewind")
    assert (len(trainer.rewinds), "nan" in str(everything(trainer))) == (1, False)


@pytest.mark.parametrize("guard", ["a plain number", "a bare Exception"])
def test_a_guard_that_would_end_the_run_at_a_nan_batch(guard):
    class Guarding(Regression):
        def training_step(self, batch):
            if batch.isfinite():
                return super().training_step(batch.long())
            if guard == "a plain number":
                return torch.tensor(1e9)
            raise Exception("There is nothing to train on.")

    batches = [torch.tensor([NAN if step == 5 else float(step)]) for step in range(20)]
    assert guarded(Guarding(), batches=DataLoader(batches, None)).skips == [5]


@pytest.mark.parametrize(("error", "fault"), [(ValueError("mine"), 1), (KeyError("mine"), NAN)])
def test_any_other_error_goes_through(error, fault):
    class Failing(Network):
        def training_step(self, batch):
            loss = super().training_step(batch) + self.mask.exp().sum()
            if batch == 5:
                raise error
            return loss

    with pytest.raises(type(error)) as caught:
        guarded(Failing({5: fault}))
    assert caught.value is error


GUARDS = {
    "None": lambda model, loss: None,
    "a constant": lambda model, loss: torch.zeros((), requires_grad=True),
    "times zero": lambda model, loss: sum(each.sum() * 0 for each in model.parameters()),
}


class Guarded(Regression):
    guard = staticmethod(GUARDS["None"])

    def training_step(self, batch):
        loss = super().training_step(batch)
        if not loss.isfinite():
            return self.guard(self, loss)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss


@pytest.mark.parametrize("guard", [*GUARDS, "manual"])
def test_a_modules_own_guard_hides_no_blow_up(guard):
    model = Guarded()
    model.guard, model.automatic_optimization = GUARDS.get(guard, GUARDS["None"]), guard != "manual"
    trainer = guarded(model, once(60, lambda m: m.layers[2].weight.data.mul_(1e19) is None), steps=120, batches=200)
    assert (len(trainer.rewinds), final(trainer) < 0.3) == (1, True)


@pytest.mark.parametrize(("drops", "rewinds"), [(lambda loss: loss > 50, 1), (lambda loss: loss < 0.3, 0)])
def test_a_guard_on_the_size_of_the_loss(drops, rewinds):
    class Dropping(Regression):
        def training_step(self, batch):
            loss = super().training_step(batch)
            return None if drops(loss) else loss

    harm = [once(60, lambda model: model.layers[2].weight.data.mul_(100) is None)] * rewinds
    trainer = guarded(Dropping(), *harm, steps=120)
    assert (len(trainer.rewinds), final(trainer) < 0.4) == (rewinds, True)


@pytest.mark.parametrize("bad", [5, 9])
@pytest.mark.parametrize("logs", ["before its guard", "at the end of the batch"])
def test_nan_stays_out_of_the_mean_wherever_it_is_logged(logs, bad):
    class Logging(Scripted):
        def training_step(self, batch):
            loss = super().training_step(batch)
            if logs == "before its guard":
                self.log("mean", loss, on_step=False, on_epoch=True, batch_size=1)
                return loss if loss.isfinite() else None
            return loss

        def on_train_batch_end(self, outputs, *_):
            if logs != "before its guard":
                self.log("mean", outputs["loss"], on_step=False, on_epoch=True, batch_size=1)

    trainer = guarded(Logging({bad: NAN}, {bad: NAN}), steps=10, batches=10)
    assert trainer.callback_metrics["mean"] == 1


def test_bad_data_behind_a_guard_is_told():
    with pytest.warns(UserWarning, match="learnt nothing for 25 steps"):
        assert guarded(Guarded(shifts=dict.fromkeys(range(20, 50), math.inf)), steps=60).faults == []


def test_steps_that_have_nothing_to_learn_are_left_alone():
    class Hinge(Regression):
        def training_step(self, batch):
            return (super().training_step(batch) - 0.5).relu()

    assert guarded(Hinge(), steps=150).faults == []


@pytest.mark.parametrize("step", [150, 151, 152])
def test_a_resume_keeps_what_recovery_would_have_saved(step):
    wrecking = save_at(step) if step > 150 else save_at(150, "on_before_zero_grad")
    whole = guarded(Regression(), at_batch(150, wreck), wrecking, save_at(140, path="healthy.ckpt"), steps=200)
    resumed = guarded(Regression(), steps=200, ckpt="saved.ckpt")
    assert (len(resumed.rewinds), final(resumed) < 1.5 * final(whole)) == (1, True)
    assert "lightning_lr_snapshot" not in torch.load("healthy.ckpt")


@pytest.mark.parametrize("seed", range(6))
def test_a_row_of_wrong_targets_leaves_no_lasting_damage(seed):
    hit = guarded(Regression(seed, dict.fromkeys(range(200, 220), 50)), steps=400)
    assert final(hit) < 1.3 * final(guarded(Regression(seed), steps=400))


def test_a_snapshot_that_had_blown_up_is_passed_over_and_a_bad_end_is_told(recwarn):
    model = Guarded()
    model.automatic_optimization = False
    trainer = guarded(model, once(40, wreck), once(70, make_nan), once(90, wreck), steps=99, recovery=every_16())
    assert [to_step for _, to_step in trainer.rewinds] == [32]
    assert "ends worse than it began" in told(recwarn)[-1]


@pytest.mark.parametrize("kind", ["replaced", "in place", "in a tuple"])
def test_a_hidden_state_in_a_plain_attribute_is_mended(kind):
    class Recurrent(Network):
        def training_step(self, batch):
            carried = self.hidden[0] if kind == "in a tuple" else self.hidden
            outputs = self.layers(self.inputs(batch)) + carried.clone()
            new = outputs.detach().tanh()
            self.hidden = (new,) if kind == "in a tuple" else new if kind == "replaced" else carried.copy_(new)
            self.losses.append(loss := outputs.square().mean())
            return loss

    model = Recurrent({5: NAN})
    model.hidden, model.losses = (torch.zeros(8, 4),) if kind == "in a tuple" else torch.zeros(8, 4), []
    model.placeholder = torch.tensor(NAN)
    assert guarded(model).skips == [5]
    assert (len(model.losses), bool(model.placeholder.isnan())) == (19, True)


@pytest.mark.parametrize("bad", [0, 4, 9])
@pytest.mark.parametrize("kind", ["by epoch", "by step", "both", "an object"])
def test_a_skipped_batch_is_in_no_logged_mean(kind, bad):
    class Logging(Network):
        def training_step(self, batch):
            value = 1 + 0 * (loss := super().training_step(batch)).detach()
            self.error.update(value, torch.zeros(()))
            logged = self.error if kind == "an object" else value
            self.log("mean", logged, on_step=kind in ("by step", "both"), on_epoch=kind != "by step", batch_size=1)
            return loss

    model = Logging({bad: NAN})
    model.error = torchmetrics.MeanAbsoluteError()
    trainer = guarded(model, EarlyStopping("mean", patience=9), steps=30, batches=10)
    assert (trainer.global_step, trainer.callback_metrics["mean"]) == (30, 1)


def test_an_optimizer_that_wraps_others_in_a_tuple_goes_back():
    class Both(torch.optim.Optimizer):
        def __init__(self, *parts):
            self.parts = parts
            super().__init__([group for each in parts for group in each.param_groups], {})

        def step(self, closure):
            with torch.enable_grad():
                closure()
            for each in self.parts:
                each.step()

    model = Network()
    model.configure_optimizers = lambda: Both(*(torch.optim.Adam(each.parameters()) for each in model.layers))
    seen, record = recorded(
        lambda t: str(copy.deepcopy([each.state_dict()["state"] for each in t.optimizers[0].parts]))
    )
    guarded(model, spoil(40), record, steps=41, recovery=every_16())
    assert seen[41] == seen[16] != seen[40]


def test_a_gradient_that_is_only_high_is_applied():
    assert guarded(Scripted(gradient={15: 10}), steps=20).faults == []
    bare = fit(ScheduleCallback(), model=Regression(), batches=100, val=None, max_steps=50)
    assert everything(guarded(Regression(), steps=50, recovery=DivergenceRecovery())) == everything(bare)
