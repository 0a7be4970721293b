import re

import pytest
import torch
import transformers
from lightning.pytorch import LightningModule
from torch import nn

from lightning_lr import Cosine, ScheduleCallback, param_groups
from tests.harness import SGD, fit, used

SMALL = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
MODELS = {
    "bert": lambda: transformers.BertModel(transformers.BertConfig(vocab_size=9, **SMALL)),
    "bert_mlm": lambda: transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=9, **SMALL)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=3, n_head=2)),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **SMALL)),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(image_size=4, patch_size=2, **SMALL)),
}


class Wrapped(LightningModule):
    def __init__(self, backbone, head_first):
        super().__init__()
        parts = {"backbone": backbone, "head": nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))}
        for name in sorted(parts, reverse=head_first):
            setattr(self, name, parts[name])


def by_name(model, groups):
    """Each parameter's group. It also holds that every trainable parameter is there exactly once."""
    pairs = [(id(parameter), group) for group in groups for parameter in group["params"]]
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert sorted(key for key, _ in pairs) == sorted(map(id, trainable.values()))
    assert len({group["name"] for group in groups}) == len(groups)
    return {name: dict(pairs)[id(parameter)] for name, parameter in trainable.items()}


@pytest.mark.parametrize("wrapping", [None, "head last", "head first"])
@pytest.mark.parametrize("architecture", MODELS)
def test_real_architectures(architecture, wrapping):
    model = MODELS[architecture]()
    model = Wrapped(model, wrapping == "head first") if wrapping else model
    for name, group in by_name(model, param_groups(model, 1.0, 0.1, 0.5)).items():
        block = re.search(r"\.(?:layer|layers|h)\.(\d)\.", name)
        embedding = re.search(r"embeddings\.|wte|wpe|embed_tokens", name)
        assert group["lr"] == (0.5 ** (3 - int(block[1])) if block else 0.5**4 if embedding else 1), name
        assert group["weight_decay"] == (0 if re.search(r"bias|[nN]orm|ln_", name) else 0.1), name


def test_what_goes_without_decay():
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.norm = nn.Parameter(torch.zeros(1, 4)), nn.LayerNorm([4, 4])
            self.first, self.second, self.frozen = (
                nn.Linear(4, 4),
                nn.Linear(4, 4),
                nn.Linear(4, 4).requires_grad_(False),
            )

        def no_weight_decay(self):
            return {"token"}

    model = nn.ModuleDict({"inner": Inner()})
    groups = by_name(model, param_groups(model, 1.0, 0.1, no_decay=["inner.second"]))
    assert [name for name, group in groups.items() if group["weight_decay"]] == ["inner.first.weight"]


def block():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU())


def test_it_does_not_guess():
    two_stacks = nn.ModuleDict({name: nn.ModuleList([block(), block()]) for name in ("encoder", "decoder")})
    with pytest.raises(ValueError, match=r"several stacks of blocks \(encoder, decoder\).*blocks="):
        param_groups(two_stacks, 1.0, layer_decay=0.5)
    with pytest.raises(ValueError, match="no stack.*blocks="):
        param_groups(block(), 1.0, layer_decay=0.5)
    with pytest.raises(ValueError, match="before or after"):
        param_groups(nn.ModuleDict({"fc": nn.Linear(2, 2), "body": MODELS["bert"]()}), 1.0, layer_decay=0.5)
    with pytest.raises(ValueError, match="Did you mean 'encoder'"):
        param_groups(two_stacks, 1.0, layer_decay=0.5, blocks="encodr")


@pytest.mark.parametrize("named", [lambda m: ["1", "2"], lambda m: [m[1], m[2]]])
def test_blocks_can_be_named(named):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    groups = param_groups(model, 8.0, layer_decay=0.5, blocks=named(model))
    assert [(group["name"], group["lr"]) for group in groups] == [
        ("head", 8),
        ("block_1", 4),
        ("block_0", 2),
        ("embeddings", 1),
    ]


class Layered(LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks, self.out = nn.Sequential(block(), block()), nn.Linear(2, 1)

    def training_step(self, batch):
        return self.out(self.blocks(torch.ones(2))).sum()

    def configure_optimizers(self):
        return SGD(param_groups(self, 0.1, layer_decay=0.1))


def test_an_end_value_above_a_peak_does_not_lift_it(said):
    trainer = fit(ScheduleCallback(Cosine(end_value=0.005)), model=Layered(), val=None, max_steps=2)
    assert "0.005 lies above the peak of lr/block_0" in said[1]
    assert used(trainer.optimizers[0], 2) == pytest.approx([0.001, 0.001])


def test_parameters_that_zero_3_has_emptied():
    model = nn.ParameterDict({"token": torch.zeros(1, 4), "gain": torch.zeros(4)})
    for parameter in model.parameters():
        parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    groups = by_name(model, param_groups(model, 1.0, 0.1))
    assert {name: group["weight_decay"] for name, group in groups.items()} == {"token": 0.1, "gain": 0}


def test_a_flat_parameter_of_unknown_shape_is_told():
    model = nn.Sequential(nn.Linear(2, 2))
    model.token = nn.Parameter(torch.zeros(1, 4))
    for parameter in model.parameters():
        parameter._fsdp_flattened, parameter.data = True, parameter.data.flatten()
    with pytest.warns(UserWarning, match="flattened the parameter 'token'"):
        groups = by_name(model, param_groups(model, 1.0, 0.1))
    assert [name for name, group in groups.items() if group["weight_decay"]] == ["0.weight"]


def test_frozen_parameters_can_be_included_and_train_once_unfrozen():
    model = nn.Linear(1, 1, bias=False).requires_grad_(False)
    optimizer, before = torch.optim.SGD(param_groups(model, 1.0, include_frozen=True)), model.weight.item()
    model.requires_grad_(True).weight.sum().backward()
    optimizer.step()
    assert model.weight.item() == pytest.approx(before - 1)
