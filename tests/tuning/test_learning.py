"""Whether a search has seen the model learn, on a model whose score and training loss are known for each peak."""

import math

import pytest
from lightning.pytorch import LightningModule

from lightning_lr import AutoPeak, ScheduleCallback, in_trial
from tests.harness import Steps, fit, told, used

pytestmark = pytest.mark.slow

UNTRAINED = 2.0


class Curves(Steps, LightningModule):
    """`score` and `final_loss` take the peak. The first three training losses are those of the untrained model."""

    def __init__(self, score, final_loss):
        super().__init__()
        self.build((1.0,), lambda model: score(model.peak()))
        self.final_loss = final_loss

    def peak(self):
        return self.trainer.optimizers[0].param_groups[0]["lr"]

    def training_step(self, batch):
        loss = self.final_loss(self.peak()) if in_trial(self.trainer) and self.global_step > 2 else UNTRAINED
        return loss + (self.weights[0] - self.weights[0].detach()).sum()


def searched_run(score, final_loss, cost):
    """Return the search, and the rates of the run after it."""
    rule = ScheduleCallback(peak=AutoPeak(cost=cost))
    trainer = fit(rule, model=Curves(score, final_loss), batches=1000, max_steps=200)
    assert rule.peak_search.cost <= cost
    return rule.peak_search, set(used(trainer.optimizers[0]))


def dip(best, depth=1.0):
    return lambda peak: UNTRAINED - depth * math.exp(-(math.log(peak / best) ** 2) / 8)


@pytest.mark.parametrize("cost", [100, 250])
def test_a_spike_in_the_training_loss_does_not_hide_a_score_that_improves_steadily(cost, recwarn):
    search, rates = searched_run(dip(16), lambda peak: dip(16)(peak) if peak < 10 else 5, cost)
    assert (search.applied, rates, 4 < search.peak < 32) == (True, {search.peak}, True)


@pytest.mark.parametrize("cost", [100, 250])
def test_beating_a_peak_that_did_harm_is_no_learning(cost):
    def harm(peak):
        return UNTRAINED if peak < 1e-4 else dip(1)(peak) + 1.01

    with pytest.warns(UserWarning, match="no trial did clearly better than the untrained model"):
        search, rates = searched_run(harm, harm, cost)
    assert (search.verdict, search.applied, rates) == ("no learning", False, {1})


@pytest.mark.parametrize("cost", [100, 250])
def test_one_better_score_that_no_training_loss_supports_is_told_and_not_applied(cost, recwarn):
    search, rates = searched_run(lambda peak: UNTRAINED - (3 < peak < 5), lambda peak: UNTRAINED + peak / 100, cost)
    assert (search.verdict, search.applied, rates) == ("no learning", False, {1})
    (warning,) = told(recwarn)
    assert "The best scored 1, against 2 before" in warning


@pytest.mark.parametrize("cost", [100, 250])
def test_slow_learning_counts_if_it_beats_the_untrained_model(cost, recwarn):
    search, rates = searched_run(dip(32, 0.08), dip(32, 0.08), cost)
    assert (search.applied, rates, 8 < search.peak < 64) == (True, {search.peak}, True)
