"""A callback's own average goes back with the model, though nothing names it. A copy of the best weights stays."""

import copy

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lr import Plateau, ScheduleCallback
from tests.harness import fit
from tests.trainer.recovery.runs import Network, every_16, guarded, recorded, spoil


def weights_of(model):
    return {name: each.detach().clone() for name, each in model.named_parameters()}


class Helper:
    def __init__(self, model):
        self.shadow = list(weights_of(model).values())


FORMS = {
    "a dict": (weights_of, lambda kept: list(kept.values())),
    "a module": (lambda model: copy.deepcopy(model.layers), lambda kept: list(kept.parameters())),
    "within a helper": (Helper, lambda kept: kept.shadow),
}


class Average(Callback):
    def __init__(self, form="a dict", every=1, starts_at=1):
        self.build, self.tensors = FORMS[form]
        self.every, self.starts_at, self.kept = every, starts_at, None

    def on_train_batch_start(self, trainer, model, *_):
        if trainer.global_step == self.starts_at - 1:
            self.kept = self.build(model)
        elif self.kept is not None and trainer.global_step % self.every == 0:
            for average, weight in zip(self.tensors(self.kept), model.parameters(), strict=True):
                average.data.lerp_(weight.data, 0.5)

    def values(self, _=None):
        return self.kept and [each.tolist() for each in self.tensors(self.kept)]


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("form", FORMS)
def test_a_rewind_takes_it_along(form, every):
    average = Average(form, every)
    seen, record = recorded(average.values)
    assert guarded(Network(), spoil(40), average, record, steps=41, recovery=every_16()).rewinds == [(41, 16)]
    assert average.values() == seen[17] != seen[40]


@pytest.mark.parametrize("form", FORMS)
def test_one_that_began_after_the_snapshot_begins_again(form):
    average = Average(form, starts_at=25)
    model = guarded(Network(), spoil(40), average, steps=41, recovery=every_16()).lightning_module
    assert average.values() == [each.tolist() for each in model.parameters()]


class Scored(Network):
    def validation_step(self, batch):
        self.log("val_loss", [3.0, 1.0, 2.0, 2.0][self.current_epoch], batch_size=1)


def restoring():
    return ScheduleCallback(plateau=Plateau(patience=0, restore_best=True))


def test_a_copy_of_the_best_weights_stays():
    class Best(Callback):
        def on_validation_end(self, trainer, model):
            if trainer.current_epoch < 2:
                self.best = weights_of(model)

    fit(restoring(), best := Best(), model=(model := Scored()), max_epochs=3)
    assert all(torch.equal(best.best[name], each) for name, each in model.named_parameters())


@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("ranks_checkpoints", [False, True])
def test_an_average_that_is_swapped_in_until_the_next_epoch_does_not_undo_restore_best(comes_first, ranks_checkpoints):
    class Swapping(Average):
        backup = None

        def on_validation_start(self, trainer, model):
            self.backup = weights_of(model)
            model.load_state_dict(self.kept, strict=False)

        def on_train_epoch_start(self, trainer, model):
            if self.backup is not None:
                model.load_state_dict(self.backup, strict=False)
            self.backup = None

    at_start = {}
    model = Scored()
    model.on_train_batch_start = lambda *_: at_start.update({model.global_step: model.layers[0].weight.tolist()})
    callbacks = [Swapping(), restoring()][:: 1 if comes_first else -1]
    fit(*callbacks, *[ModelCheckpoint(monitor="val_loss")] * ranks_checkpoints, model=model, max_epochs=4)
    assert at_start[12] == at_start[8] != at_start[11]


def test_an_average_in_one_vector_goes_back():
    class Flat(Callback):
        average = None

        def on_train_batch_end(self, trainer, model, *_):
            weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
            self.average = weights if self.average is None else (self.average + weights) / 2

    flat = Flat()
    guarded(Network(), spoil(40), flat, steps=45, recovery=every_16())
    assert flat.average.isfinite().all()
