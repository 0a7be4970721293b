"""Each skip and rewind says where the fault began."""

import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_lr import DivergenceRecovery
from tests.trainer.recovery.runs import NAN, at_batch, every_16, guarded


class Root(nn.Module):
    """Its gradient is not finite at zero."""

    def forward(self, values):
        return values.abs().sqrt()


class Mask(nn.Module):
    def forward(self, values):
        return torch.full_like(values, -math.inf)


class Deep(LightningModule):
    """A batch is a factor on the input of `middle`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mask, self.stem, self.middle = Mask(), nn.Linear(3, 4), nn.Linear(4, 4, bias=False)
        self.root, self.head = Root(), nn.Linear(4, 1)

    def training_step(self, batch):
        inputs = torch.randn(64, 3)
        hidden = self.middle(self.stem(inputs + self.mask(inputs).exp()) * batch)
        return self.head(hidden + self.root(hidden) / 1000).square().mean() + 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def batches(faults, count=12):
    return torch.tensor([faults.get(index, 1.0) for index in range(count)])


def where(event):
    return tuple(event[key] for key in ("epoch", "batch_idx", "rank", "module"))


@pytest.mark.parametrize(
    ("factor", "module", "symptom"),
    [
        (NAN, "middle", "its output was not finite"),
        (0.0, "middle", "its gradient was not"),
        (1e3, "middle", "its output had grown"),
    ],
)
def test_a_skip_names_the_batch_and_the_module(factor, module, symptom, said):
    trainer = guarded(Deep(), steps=24, batches=batches({11: factor}))
    assert list(map(where, trainer.faults)) == [(0, 11, 0, module), (1, 11, 0, module)]
    assert f"batch 11 of epoch 0 on rank 0, first in the module {module!r}: {symptom}" in said[1]


@pytest.mark.parametrize("factor", [NAN, 1e3])
def test_the_bad_batch_of_an_accumulation_is_found(factor):
    (skip,) = guarded(Deep(), steps=12, batches=batches({41: factor}, 48), accumulate_grad_batches=4).faults
    assert where(skip) == (0, 41, 0, "middle")


def test_every_skip_is_recorded_and_none_crowds_out_a_rewind():
    spoil = at_batch(60, lambda model: model.head.bias.data.fill_(NAN) is None)
    trainer = guarded(Deep(), spoil, steps=460, batches=batches({1: NAN}, 2))
    assert (trainer.skips[:20], trainer.skips[-1], len(trainer.rewinds)) == (list(range(1, 40, 2)), 459, 1)
    assert len(trainer.faults) == 200


@pytest.mark.parametrize(("factor", "symptom"), [(NAN, "its weights were not finite"), (100, "its output had grown")])
def test_a_rewind_names_the_module_whose_weights_went_wrong(factor, symptom):
    harm = at_batch(40, lambda model: model.middle.weight.data.mul_(factor) is None)
    rewind = guarded(Deep(), harm, steps=46, batches=batches({}, 100), recovery=every_16()).faults[-1]
    assert (rewind["kind"], rewind["module"], rewind["symptom"][: len(symptom)]) == ("rewind", "middle", symptom)


def test_the_first_bad_batches_are_written_and_reproduce_the_fault():
    model, losses = Deep(), {}
    model.on_train_batch_end = lambda outputs, batch, index: losses.setdefault(index, outputs["loss"])
    faults = dict.fromkeys(range(12, 19), 1e3)
    guarded(model, steps=19, batches=batches(faults, 19), recovery=DivergenceRecovery(save_bad_steps=Path("bad/new")))
    assert sorted(path.name for path in Path("bad/new").iterdir()) == [
        f"skip-step={n}-rank=0.pt" for n in range(12, 17)
    ]
    saved = torch.load("bad/new/skip-step=14-rank=0.pt", weights_only=True)
    torch.set_rng_state(saved["random_state"]["torch"])
    assert model.training_step(saved["batch"]) == losses[14] != losses[15]
    assert (*where(saved), saved["global_step"]) == (0, 14, 0, "middle", 14)


def test_a_folder_that_cannot_be_written_does_not_end_the_run():
    Path("taken").write_text("")
    with pytest.warns(UserWarning, match="bad batch could not be written to taken/"):
        trainer = guarded(
            Deep(), steps=4, batches=batches({1: NAN}), recovery=DivergenceRecovery(save_bad_steps="taken")
        )
    assert trainer.global_step == 4
