"""A trial trains the model that the user built, and not one that only looks like it."""

import functools
import weakref
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional

from lightning_lr import AutoPeak, ScheduleCallback, in_trial
from tests.harness import SGD, close, fit, used

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:lightning_lr")]

MARKER = object()


class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.factor = nn.Linear(3, 8), nn.Linear(8, 1), None

    def on_train_start(self):
        self.fits.append([])

    def training_step(self, batch):
        inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(int(batch)))
        outputs = self.last(self.first(inputs)) * (1 if self.factor is None else self.factor())
        loss = (outputs - inputs.sum(1, keepdim=True)).square().mean()
        self.fits[-1].append(loss.item())
        return loss

    def configure_optimizers(self):
        return SGD([{"params": [p], "lr": 0.01 * getattr(p, "share", 1)} for p in self.parameters()])


def a_parameter_with_an_attribute(model):
    model.first.weight.share = 0.1


def a_gradient_hook(model):
    model.first.weight.register_hook(lambda gradient: gradient * model.last.bias.detach())


def weights_that_share_memory(model):
    model.view = model.last.weight.detach()[0]
    model.factor = lambda: 1 + model.view.sum()


def a_function_that_is_compared(model):
    model.activation = functional.relu
    model.factor = lambda: 1 if model.activation is functional.relu else 2


def a_marker_that_is_compared(model):
    model.marker = MARKER
    model.factor = lambda: 1 if model.marker is MARKER else 2


def an_imported_module(model):
    model.functions = functional


def a_weak_reference(model):
    model.first.owner = weakref.ref(model)
    model.factor = lambda: 1 + model.first.owner().last.bias


def a_cached_function(model):
    model.bias = functools.lru_cache(maxsize=1)(lambda: model.last.bias)
    model.factor = lambda: 1 + model.bias()


def a_built_in_method(model):
    model.calls = []
    model.note = model.calls.append
    model.factor = lambda: model.note(1) or 1 + len(model.calls) / 100


class Helper:
    def __init__(self, layer):
        self.layer = layer

    def factor(self):
        return 1 + self.layer.bias


def a_closure_over_a_helpers_method(model):
    model.helper = Helper(model.last)
    method = model.helper.factor
    model.factor = lambda: method()


def a_scripted_layer(model):
    model.first = torch.jit.script(model.first)


def a_forward_hook_in_on_fit_start(model):
    model.on_fit_start = lambda: model.first.register_forward_hook(lambda _, __, output: output / 2)


def a_gradient_hook_in_on_fit_start(model):
    model.on_fit_start = lambda: model.first.weight.register_hook(lambda gradient: gradient / 2)


def weights_scaled_in_on_fit_start(model):
    model.on_fit_start = lambda: model.first.weight.data.div_(2)


def an_on_fit_start_that_works_only_once(model):
    model.waiting = {"factor": lambda: 0.5}
    model.on_fit_start = lambda: setattr(model, "factor", model.waiting.pop("factor"))


def losses(change, peak):
    """Check the real run's rates. Return the search, and the losses of each trial and then of the real run."""
    model, rule = type("Recorded", (Plain,), {"fits": []})(), ScheduleCallback(peak=peak)
    change(model)
    (optimizer,) = fit(rule, model=model, batches=100, val=None, max_steps=8).optimizers
    highest = rule.peak_search.peak if rule.peak_search else peak or 0.01
    for index, group in enumerate(optimizer.param_groups):
        assert used(optimizer, index) == close([highest * getattr(group["params"][0], "share", 1)] * 8)
    return rule.peak_search, model.fits


@pytest.mark.parametrize(
    "change",
    [
        a_parameter_with_an_attribute,
        a_gradient_hook,
        weights_that_share_memory,
        a_function_that_is_compared,
        a_marker_that_is_compared,
        an_imported_module,
        a_weak_reference,
        a_cached_function,
        a_built_in_method,
        a_closure_over_a_helpers_method,
        a_scripted_layer,
        a_forward_hook_in_on_fit_start,
        a_gradient_hook_in_on_fit_start,
        weights_scaled_in_on_fit_start,
        an_on_fit_start_that_works_only_once,
    ],
)
def test_the_trial_at_the_optimizers_own_rate_learns_as_a_run_without_a_search(change):
    search, (first_trial, *_, real) = losses(change, AutoPeak(cost=40))
    (unsearched,) = losses(change, None)[1]
    assert (search.verdict != "no learning", len(search.trials) > 2, len(first_trial) > 3) == (True, True, True)
    assert first_trial == unsearched[: len(first_trial)]
    assert losses(change, search.peak)[1] == [real]


def test_an_on_fit_start_that_changes_nothing_gives_each_trial_its_own_folder():
    class Writing(Plain):
        def on_fit_start(self):
            self.folder = Path(self.trainer.log_dir)

        def on_train_start(self):
            super().on_train_start()
            (self.folder / ("trial" if in_trial(self.trainer) else "real")).touch()

    Writing.fits = []
    fit(ScheduleCallback(peak=AutoPeak(cost=40)), model=Writing(), batches=100, val=None, max_steps=8)
    assert (len(Writing.fits) > 2, Path("real").exists(), Path("trial").exists()) == (True, True, False)
