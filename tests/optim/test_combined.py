import copy
import csv
import pickle

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_lr import AutoPeak, CombinedOptimizer, Linear, ScheduleCallback, muon_split
from tests.harness import at_step, every_step, fit
from tests.trainer.recovery.runs import NAN, Network, every_16, everything, guarded, recorded, scaler, spoil

MUON = getattr(torch.optim, "Muon", torch.optim.RMSprop)


class Two(Network):
    def __init__(self, faults=None, fused=False):
        super().__init__(faults)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4))
        self.fused = fused

    def parts(self):
        hidden, others = muon_split(self)
        return MUON(hidden, lr=0.02), torch.optim.AdamW(others, lr=0.01, fused=self.fused)

    def configure_optimizers(self):
        return CombinedOptimizer(*self.parts())


def weights(model):
    return [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize(("accumulation", "clip", "fused"), [(1, None, False), (2, 0.1, True)])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_it_equals_stepping_the_parts_by_hand(is_scaled, accumulation, clip, fused):
    by_hand, own_scaler = Two(fused=fused), torch.amp.GradScaler("cpu", init_scale=64.0, enabled=is_scaled)
    parts = by_hand.parts()
    for step in range(6):
        for batch in range(step * accumulation, (step + 1) * accumulation):
            with torch.autocast("cpu", torch.float16, enabled=is_scaled):
                loss = by_hand.training_step(batch) / accumulation
            own_scaler.scale(loss).backward()
        for part in parts:
            own_scaler.unscale_(part)
        if clip:
            nn.utils.clip_grad_norm_([each for part in parts for each in part.param_groups[0]["params"]], clip)
        for part in parts:
            part.step()
            part.zero_grad()
        own_scaler.update()
    options = {"accumulate_grad_batches": accumulation, "gradient_clip_val": clip} | (scaler() if is_scaled else {})
    fit(model=(model := Two(fused=fused)), batches=99, val=None, max_steps=6, **options)
    assert weights(model) == weights(by_hand)


@pytest.mark.parametrize("way", ["to the whole", "to a part"])
def test_a_late_group_a_resume_and_the_logs(way):
    def add(trainer):
        optimizer, model = trainer.optimizers[0], trainer.lightning_module
        model.layers[2].requires_grad_(True)
        target = optimizer if way == "to the whole" else optimizer.parts["AdamW"]
        target.add_param_group({"params": list(model.layers[2].parameters()), "name": "late"})

    def run(*callbacks, **options):
        model = Two()
        model.layers[2].requires_grad_(False)
        batches = [0] * 8
        return everything(
            fit(ScheduleCallback(Linear()), *callbacks, model=model, batches=batches, val=None, max_steps=8, **options)
        )

    whole = run(at_step(2, add), every_step(), logger=CSVLogger(".", "", 0), log_every_n_steps=8)
    assert run(ckpt="steps/step=5.ckpt") == whole
    with open("version_0/metrics.csv") as file:
        (row,) = csv.DictReader(file)
    expected = {f"lr/{MUON.__name__}": 0.0025, "lr/AdamW": 0.00125, "lr/AdamW/late": 0.00125}
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected)


def test_a_rule_chooses_a_part_by_its_name():
    trainer = fit(ScheduleCallback(Linear(), groups="AdamW"), model=Two(), val=None, max_steps=4)
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [0.02, 0]


def test_a_skip_and_a_rewind():
    seen, record = recorded()
    guarded(Two({20: NAN}), spoil(40), record, steps=42, recovery=every_16())
    assert (seen[21] == seen[20] != seen[19], seen[41] == seen[16] != seen[42]) == (True, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lightning_lr")
def test_the_search():
    rule = ScheduleCallback(Linear(), peak=AutoPeak(cost=200))
    fit(rule, model=Two(), batches=99, val=None, max_steps=20)
    assert (rule.peak_search.applied, rule.peak_search.peak > 0.02) == (True, True)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_shares_its_groups_with_its_own_parts(copied):
    twin = copied(Two().configure_optimizers())
    assert twin.param_groups[1] is twin.parts["AdamW"].param_groups[0]
    assert twin.state is twin.parts["AdamW"].state


def test_what_is_refused():
    first, second = nn.Linear(2, 2).parameters()
    with pytest.raises(ValueError, match="SGD and Adam share 1 parameter"):
        CombinedOptimizer(torch.optim.SGD([first, second]), torch.optim.Adam([second]))
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        CombinedOptimizer(torch.optim.SGD([first]), torch.optim.LBFGS([second]))
    with pytest.raises(TypeError, match="takes optimizers"):
        CombinedOptimizer([torch.optim.SGD([first])])
    combined = CombinedOptimizer(torch.optim.SGD([first]), torch.optim.SGD([second]))
    with pytest.raises(ValueError, match="share"):
        combined.add_param_group({"params": [first]})
    assert [group["part"] for group in combined.param_groups] == ["SGD", "SGD-2"]


def test_muon_split_of_a_transformer():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=2, n_head=1))
    model.transformer.h[0].mlp.c_fc.requires_grad_(False)
    names = {each: name.removeprefix("transformer.h.") for name, each in model.named_parameters()}
    hidden, others = muon_split(model)
    inner = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert [names[each] for each in hidden] == [
        f"{n}.{each}.weight" for n in (0, 1) for each in inner if (n, each) != (0, "mlp.c_fc")
    ]
    assert len(hidden) + len(others) == len(names) - 2
    assert len(muon_split(model, ["transformer.h.1"])[0]) == 4
    with pytest.raises(ValueError, match="no trainable matrix"):
        muon_split(nn.Linear(2, 2))


def test_a_matrix_after_convolutions_is_hidden():
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Linear(4, 5), torch.nn.Linear(5, 2))
    assert [tuple(each.shape) for each in muon_split(model)[0]] == [(5, 4)]
