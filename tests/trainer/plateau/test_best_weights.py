import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lr import Constant, Cooldown, Plateau, ScheduleCallback, ScheduledLR, with_schedule
from tests.harness import AdamW, Toy, at_step, every_step, fit, needs_lightning, on, plain_optimizer, used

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


def test_a_snapshot_that_is_gone_is_told_and_the_cut_is_still_made(said):
    fit(ScheduleCallback(plateau=plateau()), every_step(), model=Wandering(), batches=2, max_epochs=3)
    saved = torch.load("steps/step=5.ckpt")
    del saved["lightning_lr_best"]
    torch.save(saved, "bare.ckpt")
    trainer = fit(ScheduleCallback(plateau=plateau()), model=Wandering(), batches=2, max_epochs=4, ckpt="bare.ckpt")
    assert "snapshot of the best 'val_loss' is gone" in " ".join(said)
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


def scores_earned(folder):
    """For each ranked checkpoint, the buffer that counts the batches behind its weights."""
    return {path.stem: torch.load(path)["state_dict"]["count"].item() for path in sorted(Path(folder).iterdir())}


@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_a_ranked_checkpoint_holds_the_weights_that_earned_its_score(at_epoch_end):
    def run(**options):
        saver = ModelCheckpoint(
            "ranked", "{val_loss:.2f}", "val_loss", save_top_k=-1, save_on_train_epoch_end=at_epoch_end
        )
        callbacks = [] if options else [saver]
        return fit(
            ScheduleCallback(plateau=plateau()), *callbacks, model=Wandering(), batches=2, max_epochs=5, **options
        )

    whole = contents(run())
    counts = {"1.00": 2, "0.80": 4, "0.90": 6, "0.70": 6, "0.75": 8}
    assert scores_earned("ranked") == {f"val_loss={score}": count for score, count in counts.items()}
    assert contents(run(ckpt="ranked/val_loss=0.90.ckpt")) == whole  # The resume makes the restore that was due.


def test_the_last_checkpoint_of_a_stopped_run_holds_the_restored_weights():
    saver = ModelCheckpoint("ranked", "{val_loss:.2f}", "val_loss", save_top_k=-1, save_last=True)
    fit(ScheduleCallback(plateau=plateau(max_cuts=0)), saver, model=Wandering(), batches=2, max_epochs=7)
    ranked = {"val_loss=1.00": 2, "val_loss=0.80": 4, "val_loss=0.90": 6}
    assert scores_earned("ranked") == ranked | {"last": 4, "plateau-step=6": 4}


def test_a_stall_at_the_floor_restores_too():
    trainer = fit(ScheduleCallback(plateau=plateau(min_lr=1.0)), model=Wandering(), batches=2, max_epochs=3)
    assert (used(trainer.optimizers[0]), trainer.lightning_module.count) == ([1] * 6, 4)


@pytest.mark.parametrize("resumed_at", [None, 3, 5])
def test_the_best_reading_comes_back_though_it_won_by_less_than_the_threshold(resumed_at):
    def run(*callbacks, **options):
        model, rule = Wandering(), ScheduleCallback(plateau=plateau(threshold=0.05, patience=1))
        model.metric = lambda module: [0.673, 0.648, 0.7][module.global_step // 2 - 1]
        fit(rule, *callbacks, model=model, batches=2, max_epochs=3, **options)
        return model.count.item(), [(event["kind"], event["best"]) for event in rule.events]

    result = run(every_step())
    expected = 4, [("plateau_cut", pytest.approx(0.673)), ("best_restored", pytest.approx(0.648))]
    assert (run(ckpt=f"steps/step={resumed_at}.ckpt") if resumed_at else result) == expected


@pytest.mark.filterwarnings("ignore:lightning_lr. The mode for")
@pytest.mark.parametrize("resumed", [False, True])
def test_two_rules_on_one_metric_each_restore_their_own_best(resumed):
    def run(*callbacks, **options):
        """The second rule takes a higher reading for better, so its best is the first reading and not the second."""
        plateaus = plateau(), plateau(mode="max", patience=2)
        rules = [ScheduleCallback(groups=index, plateau=each) for index, each in enumerate(plateaus)]
        model, counts = Wandering(), {}
        model.peaks, model.metric = (1.0, 1.0), lambda module: [1, 0.8, 0.9, 0.79][module.global_step // 2 - 1]
        record = on("on_train_epoch_end", lambda trainer: counts.update({trainer.global_step: model.count.item()}))
        fit(*rules, record, *callbacks, model=model, batches=2, max_epochs=4, **options)
        events = [[(e["step"], e["best"]) for e in rule.events if e["kind"] == "best_restored"] for rule in rules]
        return counts[6], counts[8], events

    result = run(every_step())
    assert (run(ckpt="steps/step=5.ckpt") if resumed else result) == (4, 2, [[(6, pytest.approx(0.8))], [(8, 1)]])


def test_a_cut_within_an_accumulation_drops_the_abandoned_gradient():
    model = Toy(metric=lambda module: float(module.trainer.fit_loop.epoch_loop.batch_idx == 2))
    options = {"batches": 4, "accumulate_grad_batches": 2, "val_check_interval": 1, "max_steps": 2}
    fit(ScheduleCallback(plateau=plateau(patience=1)), model=model, **options)
    assert model.weights[0].tolist() == [-0.25] * 2  # From the first weights, half a gradient at half the rate.


@needs_lightning("2.6")
@pytest.mark.parametrize("ranked", [False, True])
def test_the_average_goes_back_and_becomes_the_final_model(ranked):
    model, saver = Toy(metric=lambda module: READINGS[module.global_step // 2 - 1]), ModelCheckpoint(monitor="val_loss")
    more = [callbacks.WeightAveraging(), *[saver] * ranked]
    fit(*more, ScheduleCallback(plateau=plateau()), model=model, batches=2, max_epochs=3)
    assert model.weights[0].tolist() == pytest.approx([-2.5] * 2)  # The mean of the first four updates.


@needs_lightning("2.6")
@pytest.mark.parametrize("order", [1, -1])
def test_the_closing_checkpoint_of_a_budget_keeps_the_weights_apart_from_the_average(order):
    both = [callbacks.WeightAveraging(), ScheduleCallback(Constant(), budget="3 samples")][::order]
    fit(*both, ModelCheckpoint("saved", every_n_train_steps=100), max_epochs=5)
    saved = torch.load("saved/budget-step=3.ckpt")
    assert [saved[key]["weights.0"][0].item() for key in ("current_model_state", "state_dict")] == [-3, -2]


def test_frozen_weights_are_not_saved_twice_and_still_go_back_after_a_resume():
    def run(restore_best, *more, **options):
        torch.manual_seed(0)
        model = Wandering()
        model.backbone = torch.nn.Parameter(torch.randn(500, 500), requires_grad=False)
        model.teacher = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64), requires_grad=False)
        model.on_train_batch_start = lambda *_: model.teacher.data.add_(1) is None
        fit(
            ScheduleCallback(plateau=plateau(restore_best=restore_best)),
            *more,
            model=model,
            batches=2,
            max_epochs=3,
            **options,
        )
        return model.teacher.tolist()

    assert run(False, every_step("plain")) == [6, 6]
    assert (
        run(True, every_step()) == run(True, ckpt="steps/step=4.ckpt") == run(True, ckpt="steps/step=5.ckpt") == [4, 4]
    )
    assert Path("steps/step=5.ckpt").stat().st_size < 1.1 * Path("plain/step=5.ckpt").stat().st_size


def test_a_restore_that_is_due_in_a_checkpoint_is_made_under_a_new_plan_too():
    saver = ModelCheckpoint("ranked", "{val_loss:.2f}", "val_loss", save_top_k=-1)
    fit(ScheduleCallback(plateau=plateau()), saver, model=Wandering(), batches=2, max_epochs=3)
    model, rule = Wandering(), ScheduleCallback(Constant(warmup=1), plateau=plateau(), on_change="restart")
    fit(rule, model=model, batches=2, max_steps=8, ckpt="ranked/val_loss=0.90.ckpt")
    assert model.count == 4 + 2


def test_a_frozen_weight_whose_values_changed_places_goes_back():
    model = Wandering()
    model.mask = torch.nn.Parameter(torch.tensor([1.0, 1, 0, 0]), requires_grad=False)
    flip = at_step(5, lambda _: model.mask.data.copy_(model.mask.flip(0)))
    fit(ScheduleCallback(plateau=plateau()), flip, model=model, batches=2, max_epochs=3)
    assert model.mask.tolist() == [1, 1, 0, 0]
