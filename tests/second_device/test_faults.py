"""What goes wrong only on a device, or only on one rank."""

import datetime
import math

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_lr import AutoLR, AutoPeak, DivergenceRecovery, Linear, Plateau, ScheduleCallback, find_peak, in_trial
from lightning_lr.trainer.adapters import ranks as our_ranks
from tests.harness import every_step, fit, loader, trainer_with
from tests.second_device import device, ranks, trainers
from tests.second_device.test_costs import Wide
from tests.second_device.test_fuzz import Extra
from tests.trainer.recovery.runs import NAN, Network, guarded


class Dropping(Network):
    def __init__(self):
        super().__init__()
        self.layers.append(nn.Dropout(0.1))
        self.mean = torchmetrics.MeanMetric()

    def validation_step(self, batch):
        self.mean.update(self.training_step(batch) + torch.rand((), device=self.device) / 1000)
        self.log("val_loss", self.mean)


def test_a_made_up_validation_leaves_the_metric_and_the_generator_of_the_device():
    def run(*callbacks, **options):
        fit(*callbacks, model=(model := Dropping()), batches=20, max_steps=4, **options, **trainers.options())
        return model

    saver = ModelCheckpoint("steps", "{step}", every_n_train_steps=2, save_top_k=-1)
    run(ScheduleCallback(plateau=Plateau()), saver, val_check_interval=2)
    made_up = run(ScheduleCallback(plateau=Plateau()), val_check_interval=2, ckpt="steps/step=2.ckpt")
    without = run(val_check_interval=2, ckpt="steps/step=2.ckpt")
    assert [each.tolist() for each in made_up.parameters()] == [each.tolist() for each in without.parameters()]


@pytest.mark.filterwarnings("ignore:lightning_lr")
@pytest.mark.parametrize("precision", [None, "16-mixed"])
def test_a_search_with_dropout_has_a_result_and_leaves_no_trace(precision):
    def run(peak):
        rule, model = ScheduleCallback(Linear(), peak=peak), Dropping()
        with device.watch(refuse_float64=precision is None):  # torch's own scaler needs it.
            fit(rule, DivergenceRecovery(), model=model, batches=30, max_epochs=1, **trainers.options(None, precision))
        return rule.peak_search, [each.tolist() for each in model.parameters()]

    search, weights = run(AutoPeak(cost=100))
    assert search.applied
    assert run(search.peak) == (None, weights)


@pytest.mark.filterwarnings("ignore:lightning_lr")
def test_autolr_trains_as_the_explicit_callbacks_do():
    def weights(*callbacks):
        model = Dropping()
        with device.watch(refuse_float64=True):
            fit(*callbacks, model=model, batches=40, max_epochs=1, **trainers.options())
        return [each.tolist() for each in model.parameters()]

    found = weights(auto := AutoLR())
    assert auto.peak_search.trials
    assert found == weights(ScheduleCallback(Linear(warmup="5%"), peak=auto.peak_search.peak), DivergenceRecovery())


@pytest.mark.filterwarnings("ignore:lightning_lr")
def test_two_ranks_search_as_they_do_on_the_cpu():
    def run(hardware):
        trainer = trainer_with(ScheduleCallback(Linear()), max_steps=20, **hardware)
        return find_peak(trainer, Wide(lr=0.01), loader(40), cost=60).trials

    on_device, same = ranks.on_ranks(2, lambda rank: run(trainers.options(ddp={})))
    assert on_device == same == ranks.on_ranks(2, lambda rank: run(trainers.on_cpu_ranks()), "gloo")[0]
    assert len(on_device) > 2


class Manual(Wide):
    def __init__(self, returned):
        super().__init__(manual=True)
        self.returned = returned

    def training_step(self, batch):
        return self.returned(super().training_step(batch).detach(), self.global_step)


def seen_losses(returned):
    recovery = DivergenceRecovery()
    with device.watch(refuse_float64=True):
        guarded(Manual(returned), steps=4, recovery=recovery, **trainers.options())
    return recovery.state_dict()["window"]


def test_a_float64_loss_on_the_host():
    assert seen_losses(lambda loss, step: torch.tensor(step, dtype=torch.float64)) == [1, 2, 3]


def test_a_loss_whose_memory_the_next_step_overwrites():
    memory = torch.zeros((), device=device.NAME)
    step = Wide.training_step

    def overwritten(self, batch):
        memory.fill_(-1)  # As a CUDA graph does, before the update.
        return step(self, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Wide, "training_step", overwritten)
        assert seen_losses(lambda loss, step: memory.fill_(step)) == [1, 2, 3]


class WithExtraState(Network):
    """Its list is longest at its best reading, so the live state says nothing of where the last tensor belongs."""

    extra = Extra([], torch.zeros(1))

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def training_step(self, batch):
        self.restored = self.extra
        self.extra = Extra([self.mask.clone()] * (self.global_step == 1), torch.zeros(1))
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("val_loss", float(self.global_step), batch_size=1)


@pytest.mark.parametrize("hardware", [trainers.options, dict], ids=["the device", "the CPU"])
def test_a_best_state_from_a_checkpoint_goes_to_where_the_model_is(hardware):
    def run(*callbacks, **options):
        rule = ScheduleCallback(plateau=Plateau(patience=0, restore_best=True))
        fit(rule, *callbacks, model=(model := WithExtraState()), batches=2, max_steps=5, **options)
        return [each.device.type for each in (*model.restored.on_device, model.restored.on_host)]

    assert run(every_step(), **trainers.options()) == [device.NAME, "cpu"]
    with torch.serialization.safe_globals([Extra]):
        assert run(ckpt="steps/step=3.ckpt", **hardware()) == [device.NAME if hardware() else "cpu", "cpu"]


class OutOfMemory(Wide):
    """Its replays fail on rank 1. Its last layer is used only in bad batches."""

    def __init__(self, where, has_spare=False):
        super().__init__({4: NAN, 7: NAN})
        self.where = where
        self.spare = nn.Parameter(torch.ones(1)) if has_spare else None

    def fail(self, where):
        if where == self.where and in_trial(self.trainer) and self.global_rank == 1:
            raise torch.OutOfMemoryError("no room")

    def training_step(self, batch):
        self.fail("forward")
        if self.where == "forward":
            self.gathers()
        loss = super().training_step(batch)
        return loss if self.spare is None or self.global_step not in self.factors else loss + self.spare.sum()

    def backward(self, loss, *args, **kwargs):
        self.fail("backward")  # An error within autograd would abort a process whose device is written in Python.
        super().backward(loss, *args, **kwargs)

    def gathers(self):
        pass


def on_two_ranks(make_model, **ddp):
    on_cpu = ddp.get("find_unused_parameters") or ddp.get("static_graph")  # On a device, these need pinned memory.

    def run(rank):
        hardware = trainers.on_cpu_ranks(**ddp) if on_cpu else trainers.options(ddp=ddp)
        trainer = guarded(model := make_model(), steps=10, **hardware)
        return trainer.skips, sum(each.sum().item() for each in model.parameters())

    first, second = ranks.on_ranks(2, run, "gloo" if on_cpu else ranks.BACKEND, seconds=5)
    assert first == second
    assert math.isfinite(first[1])
    return first[0]


@pytest.mark.filterwarnings("ignore:lightning_lr")
@pytest.mark.parametrize("where", ["forward", "backward", "nowhere"])
@pytest.mark.parametrize("has_spare", [False, True])
def test_all_ranks_give_replays_up_together(where, has_spare):
    assert on_two_ranks(lambda: OutOfMemory(where, has_spare), find_unused_parameters=has_spare) == [4, 7]


@pytest.mark.parametrize("ddp", [{"static_graph": True}, {"gradient_as_bucket_view": True}], ids=str)
def test_replays_under_other_kinds_of_ddp(ddp):
    assert on_two_ranks(lambda: Wide({0: NAN, 4: NAN}), **ddp) == [0, 4]


class Strict(Wide):
    """It refuses NaN, which only rank 1 has at step 4, and both at step 6."""

    def __init__(self, syncs):
        super().__init__()
        self.syncs = syncs

    def training_step(self, batch):
        is_bad = self.global_step == 6 or (self.global_step, self.global_rank) == (4, 1)
        loss = super().training_step(batch) * (NAN if is_bad else 1)
        torch.distributions.Normal(loss, 1)
        self.log("loss", loss, sync_dist=self.syncs, batch_size=1)
        return loss


def test_an_error_from_nan_on_one_rank_is_skipped_by_all_or_raised():
    assert on_two_ranks(lambda: Strict(False), find_unused_parameters=True) == [4, 6]
    with pytest.raises(ValueError, match="Expected parameter loc"):
        on_two_ranks(lambda: Strict(True), find_unused_parameters=True)


def test_a_rank_that_leaves_the_others_in_a_collective_call_raises_the_cause(monkeypatch):
    monkeypatch.setattr(our_ranks, "WAIT_AFTER_FAILURE", datetime.timedelta(seconds=0.2))
    monkeypatch.setattr(OutOfMemory, "gathers", lambda self: self.all_gather(torch.ones(1, device=self.device)))
    with pytest.raises(RuntimeError, match="The other ranks wait for this one .*no room"):
        ranks.on_ranks(2, lambda _: guarded(OutOfMemory("forward"), steps=10, **trainers.options(ddp={})), seconds=2)
