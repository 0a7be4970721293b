import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lr import Constant, Cooldown, Plateau, ScheduleCallback, ScheduledLR, with_schedule
from tests.harness import AdamW, Toy, every_step, fit, on, plain_optimizer, used

READINGS = [1, 0.8, 0.9, 0.7, 0.75, 0.76, 0.77]


class Wandering(Toy):
    def __init__(self, late=False, helper=False):
        super().__init__(metric=lambda module: READINGS[module.global_step // 2 - 1])
        self.register_buffer("count", torch.zeros(()))
        self.late, self.helper = late, helper

    def training_step(self, batch, batch_idx):
        self.count += 1
        return sum(((weight - self.global_step) ** 2).sum() for weight in self.weights)

    def on_train_epoch_end(self):
        if self.late:
            self.log("val_loss", float(self.metric(self)))

    def configure_optimizers(self):
        optimizer = AdamW(self.groups())
        return with_schedule(self, optimizer, plateau=plateau()) if self.helper else optimizer


def plateau(**options):
    return Plateau(**{"factor": 0.5, "patience": 0, "restore_best": True} | options)


def contents(trainer):
    moments = [each.tolist() for state in trainer.optimizers[0].state.values() for each in state.values()]
    return [each.tolist() for each in trainer.lightning_module.state_dict().values()], copy.deepcopy(moments)


def test_a_cut_returns_to_the_weights_and_moments_of_the_best_reading(said):
    seen = []
    record = on("on_train_epoch_start", lambda trainer: seen.append(contents(trainer)))
    trainer = fit(ScheduleCallback(plateau=plateau()), record, model=Wandering(), batches=2, max_epochs=4)
    assert seen[3] == seen[2] != seen[1]
    assert used(trainer.optimizers[0]) == [1] * 6 + [0.5] * 2
    assert "went back to those of the best val_loss, 0.8" in said[-1]


@pytest.mark.parametrize("cooldown", [None, Cooldown(2, when="plateau")])
def test_the_last_stall_returns_too(cooldown):
    rule, seen = ScheduleCallback(plateau=plateau(max_cuts=0), cooldown=cooldown), []
    record = on("on_train_epoch_end", lambda trainer: seen.append(contents(trainer)))
    fit(rule, record, model=Wandering(), batches=2, max_epochs=7)
    assert seen[2] == seen[1]
    assert len(seen) == (4 if cooldown else 3)


@pytest.mark.parametrize("kind", ["plain", "late", "helper", "window"])
@pytest.mark.parametrize("saver", ["step", "epoch"])
def test_an_interrupted_run_ends_with_the_same_weights(kind, saver):
    def run(*callbacks, **options):
        rules = [] if kind == "helper" else [ScheduleCallback(plateau=plateau(window=1 + (kind == "window")))]
        model, val = Wandering(kind == "late", kind == "helper"), None if kind == "late" else 1
        return contents(fit(*rules, *callbacks, model=model, batches=2, val=val, max_epochs=7, **options))

    whole = run(every_step() if saver == "step" else ModelCheckpoint("steps", "{step}", save_top_k=-1))
    for step in range(2, 14, 2) if saver == "epoch" else range(1, 14, 2 if kind == "late" else 1):
        assert run(ckpt=f"steps/step={step}.ckpt") == whole, step


def test_a_snapshot_that_is_gone_is_told_and_the_cut_is_still_made():
    fit(ScheduleCallback(plateau=plateau()), every_step(), model=Wandering(), batches=2, max_epochs=3)
    saved = torch.load("steps/step=5.ckpt")
    del saved["lightning_lr_best"]
    torch.save(saved, "bare.ckpt")
    with pytest.warns(UserWarning, match="snapshot of the best 'val_loss' is gone"):
        trainer = fit(ScheduleCallback(plateau=plateau()), model=Wandering(), batches=2, max_epochs=4, ckpt="bare.ckpt")
    assert (used(trainer.optimizers[0]), trainer.lightning_module.count) == ([1, 0.5, 0.5], 8)


def test_a_checkpoint_saved_after_the_fit_has_it_and_one_of_weights_has_not():
    trainer = fit(ScheduleCallback(plateau=plateau()), model=Wandering(), batches=2, max_epochs=2)
    trainer.save_checkpoint("after.ckpt")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert "lightning_lr_best" not in torch.load("weights.ckpt")
    resumed = fit(ScheduleCallback(plateau=plateau()), model=Wandering(), batches=2, max_epochs=3, ckpt="after.ckpt")
    assert contents(resumed) == contents(trainer)


def test_a_plain_loop_is_refused():
    with pytest.raises(ValueError, match="restore_best needs the model"):
        ScheduledLR(plain_optimizer(1.0), Constant(), plateau=plateau())
