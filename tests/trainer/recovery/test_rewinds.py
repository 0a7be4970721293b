"""When recovery rewinds, to where, and when it leaves a run alone.

With `every_16`, harm that begins at step n lifts the median of 8 losses at step n + 3. That loss is read with the next
gradient, so the rewind comes when n + 5 steps are done.
"""

import math
import random

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_lr import Constant, Cooldown, DivergenceRecovery, Plateau, ScheduleCallback
from tests.harness import SGD, Scripted, Toy, at_step, close, every_step, fit, on, told, used
from tests.trainer.recovery.runs import NAN, Harmed, Network, at_batch, every_16, guarded, recorded, spoil


def test_harmed_weights_go_back_to_before_the_trouble_at_a_lower_rate(said):
    model = Harmed({76: 50})
    trainer = guarded(model, steps=90, recovery=every_16())
    assert trainer.rewinds == [(81, 64)]
    assert used(trainer.optimizers[0]) == [1] * 81 + [0.5] * 9
    assert (model.weight.item(), model.damage.item()) == (-(64 + 9 * 0.5), 0)
    assert model.batches == list(range(90))
    assert "blown up to 51, from 1 on the same batches: the weights and optimizer state went back" in "".join(said)


def test_a_snapshot_must_have_stood_for_16_steps():
    assert guarded(Harmed({66: 50}), steps=75, recovery=every_16()).rewinds == [(71, 48)]


def test_snapshot_every():
    assert guarded(Harmed({156: 50}), steps=165, recovery=DivergenceRecovery(snapshot_every=50)).rewinds == [(161, 128)]


def test_a_network_that_dies_in_its_warmup_is_rewound():
    """The loss only returns to where it began."""
    trainer = guarded(Harmed({20: 1}), steps=40, rule=ScheduleCallback(Constant(warmup=30, start_factor=0.9)))
    assert trainer.rewinds == [(25, 16)]


def test_a_slow_decay_is_measured_against_the_weights_from_before_it():
    trainer = guarded(Harmed({step: (step - 50) / 200 for step in range(50, 200)}), steps=135, recovery=every_16())
    assert [to_step for _, to_step in trainer.rewinds] == [64]


def test_a_rewind_restores_moments_and_buffers_in_place():
    (seen, record), places = recorded(), set()

    def note_places(trainer):
        state = trainer.optimizers[0].state
        places.add(frozenset(t.data_ptr() for p in state for t in (p, state[p]["exp_avg"])))

    trainer = guarded(
        Network(), spoil(40), record, on("on_train_batch_end", note_places), steps=42, recovery=every_16()
    )
    assert (trainer.rewinds, trainer.skips) == ([(41, 16)], [])
    assert seen[41] == seen[16] != seen[40]
    assert len(places) == 1


@pytest.mark.parametrize("on_loss", [None, False])
def test_finite_weights_that_give_only_nan_are_to_blame(on_loss):
    explode = at_batch(40, lambda model: model.layers[1].weight.data.fill_(1e18) is None)
    model = Network()
    model.training_step = lambda batch, step=model.training_step: step(batch) ** 2
    trainer = guarded(model, explode, steps=50, recovery=every_16(rewind_on_loss=on_loss))
    assert (trainer.skips, trainer.rewinds) == ([40, 41, 42], [(43, 16)])


def test_no_checkpoint_holds_weights_that_are_not_finite():
    """A finite gradient overflows them. The user's own callback saves too, and is listed first."""
    model = Scripted(peak=1e300, gradient={3: 1e10})
    own = on("on_train_batch_end", lambda trainer: trainer.save_checkpoint(f"own/{trainer.global_step}.ckpt"))
    fit(own, ScheduleCallback(), DivergenceRecovery(), every_step(), model=model, val=None, max_steps=4)
    for path in ("own/4.ckpt", "steps/step=4.ckpt"):
        assert torch.load(path)["state_dict"]["weight"] == 0
    resumed = guarded(Scripted(peak=1e300), steps=5, ckpt="own/4.ckpt")
    assert used(resumed.optimizers[0]) == [0.5e300]


@pytest.mark.parametrize("ending", ["validation", "the last step", "an error"])
def test_weights_that_the_latest_update_spoiled_reach_nobody(ending):
    model, seen = Scripted(peak=1e300, gradient={3: 1e10}), []
    model.validation_step = lambda batch: seen.append(model.weight.item())
    if ending == "an error":
        with pytest.raises(ZeroDivisionError):
            guarded(model, at_step(4, lambda trainer: 1 / 0), OnExceptionCheckpoint("."), enable_checkpointing=True)
        seen.append(torch.load("on_exception.ckpt")["state_dict"]["weight"].item())
    else:
        guarded(model, steps=4, batches=4, val=1 if ending == "validation" else None)
    assert [*seen, model.weight.item()] == [0] * (1 + (ending != "the last step"))


def test_after_max_rewinds_it_stops_with_the_story_and_healthy_weights():
    model = Scripted()
    story = r"max_rewinds=2 is used up.*step 41.*from 1 to 0.5.*step 44.*to 0.25.*step 47.*0 updates.*of step 16"
    with pytest.raises(RuntimeError, match=story):
        guarded(model, spoil(40), spoil(43), spoil(46), steps=200, recovery=every_16(max_rewinds=2))
    assert model.weight.item() == -16


def test_a_loss_that_keeps_exploding_ends_the_run():
    with pytest.raises(RuntimeError, match="max_rewinds=4"):
        guarded(Harmed(dict.fromkeys(range(40, 200), 1e6)), steps=200, recovery=every_16(max_rewinds=4))


def test_a_loss_that_has_only_risen_never_ends_the_run():
    with pytest.warns(UserWarning, match="max_rewinds=1 is used up. It is finite, so the run goes on"):
        trainer = guarded(Harmed({40: 5, 80: 50}), steps=200, recovery=every_16(max_rewinds=1))
    assert (len(trainer.rewinds), trainer.global_step) == (1, 200)


def test_if_the_rise_comes_back_alike_the_cuts_are_given_back(recwarn):
    trainer = guarded(Harmed(dict.fromkeys(range(40, 200), 5)), every_step(), steps=100, recovery=every_16())
    rates = used(trainer.optimizers[0])
    assert [rate for step, rate in enumerate(rates) if rates[step - 1] != rate] == [0.5, 0.25, 0.125, 1]
    (warning,) = told(recwarn)
    assert "no cure" in warning
    assert "after each of 3 rewinds, so the rate went back from 0.125 to 1" in warning
    resumed = guarded(Harmed({110: 500}), spoil(140), steps=145, ckpt="steps/step=100.ckpt", recovery=every_16())
    assert [step for step, _ in resumed.rewinds[3:]] == [141]  # Only weights that are not finite still count.


def test_spikes_that_lie_far_apart_keep_their_cuts():
    trainer = guarded(Harmed(dict.fromkeys(range(40, 800, 230), 5)), steps=750, recovery=every_16())
    assert used(trainer.optimizers[0])[-1] == 1 / 16


@pytest.mark.parametrize("size", [3.0, 1e6])
def test_harder_data_changes_nothing_and_is_told_once(size, said):
    model = Harmed(loss={step: size for step in range(400) if step % 100 >= 60})
    guarded(model, steps=400)
    assert model.moves == [1] * 400
    assert sum("A replay showed" in line for line in said) == 1


def test_weights_that_have_learnt_another_task_are_not_harmed():
    class Turning(Harmed):
        def training_step(self, batch):
            """From step 50, the loss is 30 higher unless the weights have adapted, which harms the first task."""
            loss = super().training_step(batch)
            return loss if batch < 50 else loss + 30 - 2 * self.damage.item()

    assert guarded(Turning({55: 20}), steps=150).rewinds == []


def test_the_first_weights_are_not_better_just_because_a_new_task_surprises_the_present_ones():
    class Surprised(Harmed):
        def training_step(self, batch):
            return super().training_step(batch) + 30 * (batch >= 50 and self.weight.item() < 0)

    assert guarded(Surprised(gradient=dict.fromkeys(range(50, 70), 100)), steps=70).rewinds == []


def test_a_counter_in_a_buffer_is_no_harm():
    class Warming(Harmed):
        def training_step(self, batch):
            self.count += 1
            return super().training_step(batch) + 5 * (self.count > 50)

    model = Warming()
    model.register_buffer("count", torch.zeros(()))
    assert (guarded(model, steps=100).rewinds, model.count) == ([], 100)


@pytest.mark.parametrize("offset", [0, -5])
def test_a_noisy_loss_is_no_divergence(offset):
    draw = random.Random(0)
    noisy = {step: offset + (0.2 + math.exp(-step / 50)) * draw.lognormvariate(0, 1) for step in range(600)}
    assert guarded(Scripted(loss=noisy), steps=600).rewinds == []


@pytest.mark.parametrize("explained", [False, True])
def test_a_leap_of_the_rate_explains_a_rise(explained):
    rule = ScheduleCallback()
    leap = at_step(64, lambda trainer: explained and rule.set_scale(2))
    assert len(guarded(Harmed({64: 3}), leap, steps=120, rule=rule).rewinds) == (not explained)


def test_the_factor_applies_to_every_rule_on_the_rate_and_to_a_cooldown():
    model = Toy((1.0, 0.1))
    model.configure_optimizers = lambda: SGD(model.groups(), momentum=0.5)
    cooling = ScheduleCallback(groups=0, cooldown=Cooldown(16, shape="linear"))
    others = ScheduleCallback(groups=1), ScheduleCallback(hyperparameter="momentum")
    start = at_step(0, lambda _: cooling.start_cooldown(), "on_train_start")
    (optimizer,) = guarded(model, *others, start, spoil(13), rule=cooling, recovery=DivergenceRecovery(0.25)).optimizers
    assert used(optimizer)[12:] == close([4 / 16, 2 / 64, 1 / 64])  # Step 13 makes no update.
    assert used(optimizer, 1)[12:] == close([0.1, 0.025, 0.025])
    assert set(used(optimizer, key="momentum")) == {0.5}


class Manual(Harmed):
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
@pytest.mark.parametrize("on_loss", [None, True, False])
def test_manual_optimization(on_loss, returns_loss, said):
    model = Manual(returns_loss, gradient={3: NAN}, harm={46: 50})
    trainer = guarded(model, spoil(60), steps=62, recovery=every_16(rewind_on_loss=on_loss))
    assert trainer.skips == [3]
    assert [step for step, _ in trainer.rewinds] == [51] * bool(on_loss and returns_loss) + [61]
    assert ("With rewind_on_loss=True" in said[0]) == (on_loss is None)


def test_rewind_on_loss_false_under_automatic_optimization():
    assert guarded(Harmed({46: 50}), steps=80, recovery=DivergenceRecovery(rewind_on_loss=False)).rewinds == []


@pytest.mark.parametrize("step", [10, 25, 44, 51, 60])
def test_a_resume_decides_as_the_uninterrupted_run_did(step):
    script = {"gradient": {12: 100, 26: 100}, "harm": {46: 50}}
    whole, resumed = Harmed(**script), Harmed(**script)
    first = guarded(whole, every_step(), steps=70, recovery=every_16())
    second = guarded(resumed, steps=70, ckpt=f"steps/step={step}.ckpt", recovery=every_16())
    assert resumed.moves[-9:] == whole.moves[-9:] == [0.5] * 9
    assert [step for step, _ in second.rewinds] == [step for step, _ in first.rewinds] == [51]
    assert second.skips == first.skips == [12, 26]


def test_the_lower_rate_stays_when_the_callback_is_left_out_of_a_resume():
    guarded(Scripted(), spoil(5), every_step(), steps=13)
    options = {"batches": 10**4, "val": None, "max_steps": 14, "ckpt": "steps/step=13.ckpt"}
    assert used(fit(ScheduleCallback(), model=Scripted(), **options).optimizers[0]) == [0.5]


def test_a_rewind_does_not_bring_back_weights_that_restore_best_abandoned():
    model = Toy(metric=lambda module: module.global_step)
    rule = ScheduleCallback(plateau=Plateau(factor=0.5, patience=0, restore_best=True))
    guarded(model, spoil(82), steps=83, batches=40, val=1, rule=rule, recovery=every_16(rewind_on_loss=False))
    assert model.weights[0].tolist() == [-40, -40]
