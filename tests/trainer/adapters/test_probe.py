"""A Lightning that lacks a private attribute is refused only by the features that need it."""

import pytest

from lightning_lr import Cooldown, DivergenceRecovery, Linear, Plateau, ScheduleCallback, find_peak, preview
from lightning_lr.trainer.adapters import probe
from tests.harness import FALL, LIGHTNING, Toy, every_step, fit, loader, on, rates, trainer_with


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (lambda trainer: trainer.fit_loop.epoch_loop, "_batches_that_stepped"),
        (lambda trainer: trainer.checkpoint_callback, "_last_global_step_saved"),
    ],
)
def test_a_missing_attribute_is_an_error_before_the_first_step(owner, name):
    model = Toy()
    remove = on("on_fit_start", lambda trainer: delattr(owner(trainer), name))
    with pytest.raises(RuntimeError, match=f"{name}, which Lightning {LIGHTNING} does not have"):
        fit(remove, ScheduleCallback(cooldown=Cooldown(2)), every_step(), model=model, max_steps=4)
    assert model.global_step == 0


def test_a_schedule_runs_without_what_only_a_search_needs():
    remove = on("setup", lambda trainer: delattr(trainer._accelerator_connector, "use_distributed_sampler"))
    trainer = trainer_with(ScheduleCallback(Linear()), max_steps=4)
    del trainer._accelerator_connector._layer_sync
    with pytest.raises(RuntimeError, match="For the peak search, .*_layer_sync"):
        find_peak(trainer, Toy(), loader(4))
    assert preview(trainer, Toy(), loader(4)).values() == {"lr": FALL}
    assert rates(remove, ScheduleCallback(Linear()), batches=range(4), val=None, max_steps=4) == FALL


USES = {
    "Plateau": lambda: fit(ScheduleCallback(plateau=Plateau()), max_steps=2),
    "restore_best": lambda: fit(ScheduleCallback(plateau=Plateau(restore_best=True)), max_steps=2),
    "ending a run": lambda: fit(ScheduleCallback(budget="2 samples")),
    "DivergenceRecovery": lambda: fit(ScheduleCallback(), DivergenceRecovery(), max_steps=2),
    "preview": lambda: preview(trainer_with(ScheduleCallback(), max_steps=2), Toy(), loader(4)),
    "the peak search": lambda: fit(ScheduleCallback(peak="auto"), max_steps=2),
}


@pytest.mark.parametrize("feature", USES)
def test_each_feature_asks_for_its_own_needs(feature, monkeypatch):
    monkeypatch.setitem(probe.NEEDS, feature, ("Trainer.fit_loop._renamed",))
    assert rates(ScheduleCallback(Linear()), max_steps=4) == FALL
    with pytest.raises(RuntimeError, match=f"For {feature}, .*_renamed"):
        USES[feature]()
