import copy
import csv
import json
import math
import pickle
import random

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn

from lightning_lr import (
    Constant,
    Cooldown,
    CosineRestarts,
    DivergenceRecovery,
    Linear,
    ScheduleCallback,
    ScheduleMixin,
    preview,
    with_schedule,
)
from lightning_lr.__main__ import main
from tests.harness import SGD, Scripted, Toy, at_step, close, every_step, fit, loader, on, trainer_with, used

NAN = math.nan


def guarded(model, *callbacks, steps=20, rule=None, recovery=None, **options):
    rule = rule or ScheduleCallback()
    options = {"batches": 10**4, "val": None, "max_steps": steps} | options
    trainer = fit(rule, recovery or DivergenceRecovery(), *callbacks, model=model, **options)
    trainer.rewinds = [(e["step"], e["to_step"]) for e in rule.events if e["kind"] == "rewind"]
    trainer.skips = [e["step"] - 1 for e in rule.events if e["kind"] == "skip"]
    return trainer


class Network(LightningModule):
    """A batch depends on its index alone. `faults` holds factors on the inputs."""

    def __init__(self, faults=None, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.faults, self.settings = (
            nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)),
            faults or {},
            settings,
        )
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def training_step(self, batch):
        index = int(batch)
        inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(index)) * self.faults.get(index, 1)
        inputs = inputs.to(self.device)
        return (self.layers(inputs) - inputs[:, :1]).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, **self.settings)


def everything(trainer):
    tensors = [t for t in trainer.lightning_module.state_dict().values() if t.is_floating_point()]
    return [t.tolist() for t in (*tensors, *(t for s in trainer.optimizers[0].state.values() for t in s.values()))]


def scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))]}


SET_UPS = {
    "plain": (dict, {}),
    "clipped": (lambda: {"gradient_clip_val": 0.1}, {}),
    "clipped by value": (lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}, {}),
    "accumulated": (lambda: {"accumulate_grad_batches": 2}, {}),
    "bf16": (lambda: {"precision": "bf16-mixed"}, {}),
    "scaler": (lambda: scaler() | {"gradient_clip_val": 0.1}, {}),
    "fused scaler": (scaler, {"fused": True}),
}


@pytest.mark.parametrize("fault", [NAN, math.inf, 300])
@pytest.mark.parametrize("name", SET_UPS)
def test_a_bad_batch_leaves_weights_buffers_and_moments_as_they_were(name, fault):
    options, settings = SET_UPS[name]
    batch, seen = 12 * options().get("accumulate_grad_batches", 1), {}
    record = on("on_train_batch_end", lambda trainer: seen.setdefault(trainer.global_step, everything(trainer)))
    trainer = guarded(Network({batch: fault}, **settings), record, steps=14, **options())
    assert trainer.skips == [12]
    assert seen[11] != seen[12] == seen[13] != seen[14]


def test_without_it_that_batch_ruins_the_run():
    assert fit(model=Network({3: NAN}), max_steps=4, val=None).lightning_module.layers[0].weight.isnan().all()


def test_a_skipped_step_counts_on_the_clock():
    model = Scripted(gradient={1: NAN})
    guarded(model, steps=4, rule=ScheduleCallback(Linear()))
    assert model.moves == [1, 0, 0.5, 0.25]


def test_a_gradient_that_a_later_hook_spoils_is_not_applied():
    model = Scripted()
    model.on_before_optimizer_step = lambda _: model.global_step == 1 and model.weight.grad.fill_(NAN)
    guarded(model, steps=3)
    assert model.moves == [1, 0, 1]


def test_outliers_are_applied_if_asked():
    model = Scripted(gradient={15: 1000})
    guarded(model, recovery=DivergenceRecovery(skip_outliers=False))
    assert model.moves[15] == 1000


def test_a_lasting_shift_becomes_the_new_normal():
    model = Scripted(gradient=dict.fromkeys(range(30, 60), 100))
    assert guarded(model, steps=60).rewinds == []
    assert model.moves == [1] * 30 + [0] * 8 + [100] * 22


def test_a_kind_of_batch_that_recurs_is_not_skipped_for_long():
    model = Scripted(gradient=dict.fromkeys(range(20, 300, 10), 100))
    guarded(model, steps=300)
    assert model.moves[20:300:10] == [0] * 8 + [100] * 20


@pytest.mark.parametrize("name", ["plain", "clipped", "scaler"])
def test_a_clean_run_is_the_same_bit_for_bit(name):
    bare = fit(ScheduleCallback(), model=Network(), batches=100, val=None, max_steps=70, **SET_UPS[name][0]())
    assert everything(guarded(Network(), steps=70, **SET_UPS[name][0]())) == everything(bare)


def test_the_scalers_search_for_its_scale_is_no_trouble_and_is_saved_under_its_own_key():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**40))
    trainer = guarded(Network(), every_step(), steps=40, plugins=[plugin])
    assert (trainer.skips, trainer.rewinds, type(plugin)) == ([], [], MixedPrecision)
    assert torch.load("steps/step=40.ckpt")["MixedPrecision"]["scale"] < 2.0**20


def test_a_loss_that_blows_up_goes_back_to_before_the_trouble_at_a_lower_rate(said):
    model = Scripted(loss=dict.fromkeys(range(76, 82), 50.0))
    trainer = guarded(model, steps=90)
    assert trainer.rewinds == [(82, 48)]  # The snapshot of step 64 was followed by no healthy window.
    assert used(trainer.optimizers[0]) == [1] * 82 + [0.5] * 8
    assert model.weight.item() == -(48 + 8 * 0.5)
    assert model.batches == list(range(90))
    assert "the loss had blown up to 50: the weights and optimizer state went back to step 48" in "".join(said)


def test_a_rewind_restores_moments_and_buffers_in_place():
    seen, places = {}, set()

    def record(trainer):
        seen[trainer.global_step] = everything(trainer)
        state = trainer.optimizers[0].state
        places.add(tuple(t.data_ptr() for p in state for t in (p, state[p]["exp_avg"])))

    trainer = guarded(Network(dict.fromkeys(range(40, 52), NAN)), on("on_train_batch_end", record), steps=53)
    assert trainer.rewinds == [(52, 16)]
    assert seen[52] == seen[16] != seen[51]
    assert len(places) == 1


def test_early_trouble_goes_back_to_the_first_weights():
    model = Scripted(loss=dict.fromkeys(range(20, 26), 50.0))
    trainer = guarded(model, steps=26, rule=ScheduleCallback(Constant(warmup=20)))
    assert (trainer.rewinds, model.weight.item()) == ([(26, 0)], 0)


@pytest.mark.parametrize(("start", "targets"), [(70, [48, 0]), (198, [176, 176])])
def test_an_early_snapshot_that_fails_twice_gives_way_to_the_first_weights(start, targets):
    model = Scripted(loss=dict.fromkeys(range(start, start + 12), 50.0))
    assert [to_step for _, to_step in guarded(model, steps=start + 13).rewinds] == targets


def test_snapshot_every():
    model = Scripted(loss=dict.fromkeys(range(156, 162), 50.0))
    assert guarded(model, steps=165, recovery=DivergenceRecovery(snapshot_every=50)).rewinds == [(162, 128)]


def test_no_checkpoint_holds_weights_that_are_not_finite():
    """A finite gradient overflows them. The user's own callback saves too, and is listed first."""
    model = Scripted(peak=1e300, gradient={3: 1e10})
    own = on("on_train_batch_end", lambda trainer: trainer.save_checkpoint(f"own/{trainer.global_step}.ckpt"))
    fit(own, ScheduleCallback(), DivergenceRecovery(), every_step(), model=model, val=None, max_steps=4)
    for path in ("own/4.ckpt", "steps/step=4.ckpt"):
        assert torch.load(path)["state_dict"]["weight"] == 0
    resumed = guarded(Scripted(peak=1e300), steps=5, ckpt="own/4.ckpt")
    assert used(resumed.optimizers[0]) == [0.5e300]


def test_after_max_rewinds_it_stops_with_the_story_and_healthy_weights():
    model = Scripted(gradient=dict.fromkeys(range(40, 200), NAN))
    story = r"max_rewinds=2 is used up.*step 52.*from 1 to 0.5.*step 64.*to 0.25.*step 76.*36 updates.*of step 16"
    with pytest.raises(RuntimeError, match=story):
        guarded(model, steps=200, recovery=DivergenceRecovery(max_rewinds=2))
    assert model.weight.item() == -16


def test_a_loss_that_stays_far_worse_than_untrained_ends_the_run():
    with pytest.raises(RuntimeError, match="max_rewinds=3"):
        guarded(
            Scripted(loss=dict.fromkeys(range(40, 200), 1e6)), steps=200, recovery=DivergenceRecovery(max_rewinds=3)
        )


def test_stretches_of_harder_data_cost_one_rewind():
    hard = {step: 3.0 for step in range(400) if step % 100 >= 60}
    assert len(guarded(Scripted(loss=hard), steps=400).rewinds) == 1


def test_a_burst_of_bad_batches_is_only_skipped():
    faults = dict.fromkeys(range(40, 45), NAN) | dict.fromkeys(range(45, 50), 1000.0)
    model = Scripted(loss=faults, gradient=faults)
    assert guarded(model, steps=60).rewinds == []
    assert model.moves == [1] * 40 + [0] * 10 + [1] * 10


@pytest.mark.parametrize("offset", [0, -5])
def test_a_noisy_loss_is_no_divergence(offset):
    draw = random.Random(0)
    noisy = {step: offset + (0.2 + math.exp(-step / 50)) * draw.lognormvariate(0, 1) for step in range(600)}
    assert guarded(Scripted(loss=noisy), steps=600).rewinds == []


def rise_at_64():
    return Scripted(loss=dict.fromkeys(range(64, 120), 3.0), gradient=dict.fromkeys(range(64, 120), 50))


def test_a_rise_that_nothing_explains_is_one():
    assert guarded(rise_at_64(), steps=120).rewinds[0][0] == 70


@pytest.mark.parametrize("cause", ["restart", "scale", "group"])
def test_a_rise_that_the_plan_explains_is_none(cause):
    model, rule = rise_at_64(), ScheduleCallback(CosineRestarts(64) if cause == "restart" else None)
    causes = {
        "restart": lambda trainer: None,
        "scale": lambda trainer: rule.set_scale(2),
        "group": lambda trainer: trainer.optimizers[0].add_param_group({"params": [nn.Parameter(torch.zeros(1))]}),
    }
    trainer = guarded(model, at_step(64, causes[cause]), steps=120, rule=rule)
    assert (trainer.skips, trainer.rewinds) == ([], [])


def test_the_factor_applies_to_every_rule_on_the_rate_and_to_a_cooldown():
    class Spoiled(Toy):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (NAN if 2 <= self.global_step < 14 else 1)

        def configure_optimizers(self):
            return SGD(self.groups(), momentum=0.5)

    cooling = ScheduleCallback(groups=0, cooldown=Cooldown(16, shape="linear"))
    others = ScheduleCallback(groups=1), ScheduleCallback(hyperparameter="momentum")
    start = at_step(0, lambda _: cooling.start_cooldown(), "on_train_start")
    trainer = guarded(Spoiled((1.0, 0.1)), *others, start, rule=cooling, recovery=DivergenceRecovery(0.25))
    (optimizer,) = trainer.optimizers
    assert used(optimizer)[13:] == close([3 / 16, 2 / 64, 1 / 64])
    assert used(optimizer, 1)[13:] == close([0.1, 0.025, 0.025])
    assert set(used(optimizer, key="momentum")) == {0.5}


class Manual(Scripted):
    def __init__(self, returns_loss, **script):
        super().__init__(**script)
        self.automatic_optimization, self.returns_loss = False, returns_loss

    def training_step(self, batch):
        loss, optimizer = super().training_step(batch), self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        return loss if self.returns_loss else None


@pytest.mark.parametrize("returns_loss", [True, False])
def test_manual_optimization(returns_loss, said):
    trainer = guarded(Manual(returns_loss, gradient={3: NAN}, loss=dict.fromkeys(range(46, 52), 50.0)), steps=55)
    assert (trainer.skips, trainer.rewinds) == ([3], [(52, 16)] * returns_loss)
    assert "watches the loss that training_step returns" in said[0]


def test_it_works_beside_the_mixin_and_the_helper():
    class Mixed(ScheduleMixin, Scripted):
        schedule = Linear()

    class Helped(Scripted):
        def configure_optimizers(self):
            return with_schedule(self, super().configure_optimizers(), Linear())

    for model in (Mixed(gradient={1: NAN}), Helped(gradient={1: NAN})):
        fit(DivergenceRecovery(), model=model, val=None, max_steps=4)
        assert model.moves == [1, 0, 0.5, 0.25]


@pytest.mark.parametrize("step", [10, 25, 49, 52, 60])
def test_a_resume_decides_as_the_uninterrupted_run_did(step):
    script = {"gradient": {12: 100, 26: 100}, "loss": dict.fromkeys(range(46, 52), 50.0)}
    whole, resumed = Scripted(**script), Scripted(**script)
    first = guarded(whole, every_step(), steps=70)
    second = guarded(resumed, steps=70, ckpt=f"steps/step={step}.ckpt")
    assert used(second.optimizers[0]) == used(first.optimizers[0])[step:] == ([1] * 52 + [0.5] * 18)[step:]
    assert second.skips == first.skips == [12, 26]


def test_the_lower_rate_stays_when_the_callback_is_left_out_of_a_resume():
    guarded(Scripted(gradient=dict.fromkeys(range(12), NAN)), every_step(), steps=13)
    resumed = fit(
        ScheduleCallback(), model=Scripted(), batches=10**4, val=None, max_steps=14, ckpt="steps/step=13.ckpt"
    )
    assert used(resumed.optimizers[0]) == [0.5]


def test_it_is_logged_announced_without_flooding_and_explained(said, capsys):
    bad = [*range(0, 300, 3), *range(300, 312)]
    model, saver = Scripted(gradient=dict.fromkeys(bad, NAN)), ModelCheckpoint("saved", "last")
    guarded(model, saver, steps=320, logger=CSVLogger("logs", version=0), log_every_n_steps=160)
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        rows = [(row["skipped_updates"], row["rewinds"]) for row in csv.DictReader(file)]
    assert rows == [("54", "0"), ("112", "1")]
    assert sum("was skipped" in line for line in said) == 7
    summary = "Recovery: 112 updates skipped and 1 rewind, which left the rate at 0.5 times its plan."
    assert summary in said[-1]
    assert main(["explain", "saved/last.ckpt"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert summary in printed
    assert "update after update had to be skipped" in printed
    assert main(["explain", "saved/last.ckpt", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rules"][0]["recovery"] == {"scale": 0.5, "rewinds": 1, "skipped": 112}


def test_a_run_with_no_rewind_says_nothing_of_the_rate(said):
    guarded(Scripted(gradient={1: NAN}), steps=4)
    assert said[-1].endswith("Recovery: 1 update skipped and no rewind.")


def test_preview_says_that_it_cannot_know_of_rewinds():
    trainer = trainer_with(ScheduleCallback(Linear()), DivergenceRecovery(), max_steps=4)
    assert "rewinds" in str(preview(trainer, Toy(), loader(4)))


def test_it_can_be_copied_during_the_fit():
    recovery, copies = DivergenceRecovery(0.25), []
    parts = at_step(1, lambda trainer: copies.extend(pickle.loads(pickle.dumps([recovery, trainer.precision_plugin]))))
    trainer = guarded(Scripted(), parts, recovery=recovery, steps=2)
    assert (repr(copies[0]), type(copies[1])) == (repr(copy.deepcopy(recovery)), type(trainer.precision_plugin))


def test_sparse_gradients():
    model = Network()
    model.table = nn.Embedding(3, 2, sparse=True)
    model.training_step = lambda batch: model.table(batch % 3).sum() * (NAN if batch == 1 else 1)
    model.configure_optimizers = lambda: torch.optim.SparseAdam(model.table.parameters())
    assert guarded(model, steps=3).skips == [1]
    assert model.table.weight.isfinite().all()


@pytest.mark.parametrize("rules", [[], [{"hyperparameter": "momentum"}]])
def test_without_a_rule_on_the_rate_it_is_an_error(rules):
    with pytest.raises(ValueError, match="there is none. Add a ScheduleCallback"):
        fit(DivergenceRecovery(), *(ScheduleCallback(**each) for each in rules), max_steps=1)


def test_what_cannot_work_is_refused_at_the_start():
    model = Scripted()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())
    with pytest.raises(ValueError, match="LBFGS"):
        guarded(model)
    model = Scripted()
    model.weight.data.fill_(NAN)
    with pytest.raises(ValueError, match="NaN before the first step"):
        guarded(model)
    trainer = trainer_with()
    trainer.strategy.__class__ = DeepSpeedStrategy
    with pytest.raises(ValueError, match="does not work under DeepSpeedStrategy"):
        DivergenceRecovery().setup(trainer, model, "fit")


@pytest.mark.parametrize(
    "argument", [{"factor": 0}, {"factor": 2}, {"max_rewinds": -1}, {"skip_outliers": "no"}, {"snapshot_every": 0}]
)
def test_bad_arguments(argument):
    with pytest.raises(ValueError, match=f"{next(iter(argument))}=.* is not valid"):
        DivergenceRecovery(**argument)


def test_a_damaged_state_is_named():
    with pytest.raises(ValueError, match="damaged: recovery.window.0"):
        DivergenceRecovery().load_state_dict(DivergenceRecovery().state_dict() | {"window": ["x"]})
