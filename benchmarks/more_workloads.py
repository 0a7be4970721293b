"""Six more training runs, three of them on other projects' models.

Beside the data of workloads.py, they use the weekly CO2 record of Mauna Loa (Keeling and Whorf), from statsmodels.
"""

import functools
import importlib
import sys
from unittest import mock

import torch
from sklearn import datasets
from torch import nn
from workloads import (
    CONTEXT,
    OPTIMIZERS,
    SMOOTHED,
    SQUARED,
    Workload,
    labelled_docstrings,
    mnist,
    next_character,
    perceptron,
    source_code,
    split,
)

GPT2 = "distilbert/distilgpt2"


@functools.cache
def docstrings_for_gpt2():
    from transformers import AutoTokenizer

    texts, labels = labelled_docstrings()
    tokenizer = AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")
    tokens = tokenizer(list(texts), max_length=8, padding="max_length", truncation=True, return_tensors="pt")
    return split(tokens["input_ids"], torch.tensor(labels), 256)


class LoRA(nn.Module):
    """The lowest two of distilgpt2's six layers, with adapters of rank 8, under a new head."""

    def __init__(self):
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModel

        super().__init__()
        body = AutoModel.from_pretrained(GPT2, n_layer=2, use_cache=False)
        self.body = get_peft_model(body, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)).train()
        self.head = nn.Sequential(nn.LayerNorm(768, elementwise_affine=False), nn.Linear(768, 16))

    def forward(self, tokens):
        return self.head(self.body(tokens).last_hidden_state.mean(1))


@functools.cache
def mnist_in_colour():
    train, held_out = (each.tensors for each in mnist())
    images = torch.cat([train[0], held_out[0][:256]])
    images = nn.functional.interpolate(images, 32, mode="bilinear").expand(-1, 3, -1, -1)
    return split((images - 0.13) / 0.3, torch.cat([train[1], held_out[1][:256]]), 256)


@functools.cache
def timm():
    """Import timm without torchvision, which resnet18 does not use, and which must match the build of torch."""
    parts = ("", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional")
    sys.modules.update({f"torchvision{part}": mock.MagicMock(FrozenBatchNorm2d=nn.Identity) for part in parts})
    try:
        return importlib.import_module("timm")
    finally:
        for part in parts:
            del sys.modules[f"torchvision{part}"]


def resnet():
    """timm's resnet18 under a new head. Its last stage, which holds most of the weights, is frozen."""
    network = timm().create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    network.layer4.requires_grad_(False)
    return network


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.Linear(14, 32), nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 10))
        self.across, self.within = perceptron(14, 32, 14), nn.Sequential(nn.LayerNorm(32), perceptron(32, 64, 32))

    def forward(self, images):
        hidden = self.rows(images[:, 0])
        hidden = hidden + self.across(hidden.mT).mT
        return self.head((hidden + self.within(hidden)).mean(1))


@functools.cache
def pixels():
    """The row and the column of a pixel of a photograph, and its brightness."""
    photo = torch.tensor(datasets.load_sample_images().images[0]).float().mean(2)[::2, ::2]
    places = torch.cartesian_prod(torch.arange(photo.shape[0]), torch.arange(photo.shape[1]))
    return split(places, ((photo - photo.mean()) / photo.std()).reshape(-1, 1), 4096)


class Factorization(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.columns = nn.Embedding(214, 16), nn.Embedding(320, 16)

    def forward(self, places):
        return (self.rows(places[:, 0]) * self.columns(places[:, 1])).mean(1, keepdim=True)


class CharacterConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters, self.head = nn.Embedding(128, 32), nn.Linear(48, 128)
        self.convolution = nn.Conv1d(32, 48, 4, padding=3)

    def forward(self, text):
        return self.head(self.convolution(self.characters(text).mT)[..., :CONTEXT].mT.relu())


@functools.cache
def carbon_dioxide():
    from pytorch_forecasting import TimeSeriesDataSet
    from statsmodels.datasets import co2

    table = co2.load_pandas().data.interpolate().diff(4).dropna().reset_index(drop=True)
    table = table.assign(week=table.index, site="Mauna Loa")
    columns = {"time_idx": "week", "target": "co2", "group_ids": ["site"], "time_varying_unknown_reals": ["co2"]}
    train = TimeSeriesDataSet(table[:1900], **columns, max_encoder_length=52, max_prediction_length=8)
    held_out = TimeSeriesDataSet.from_dataset(train, table[1850:], stop_randomization=True)
    return train, [[each[index] for index in range(len(each))] for each in (train, held_out)]


class Forecast(Workload):
    """pytorch-forecasting's own LightningModule, unedited. It comes with a scheduler, which our rule replaces."""

    def model(self, seed, lr):
        from pytorch_forecasting import NBeats

        torch.manual_seed(seed)
        options = {"widths": [32, 64], "num_blocks": [1, 1], "optimizer": "adamw", "log_interval": -1}
        if self.optimizer != "AdamW":
            options["optimizer"] = lambda params, lr, **_: OPTIMIZERS[self.optimizer](params, lr)
        return NBeats.from_dataset(self.data()[0], **options, learning_rate=lr)

    def rule(self, **options):
        return super().rule(replace_scheduler=True, **options)

    def loaders(self, seed):
        source, (train, held_out) = self.data()
        options = {"collate_fn": source.to_dataloader().collate_fn}
        shuffled = {"shuffle": True, "drop_last": True, "generator": torch.Generator().manual_seed(seed)}
        load = torch.utils.data.DataLoader
        return [load(train, self.batch, **shuffled, **options), load(held_out, 2 * self.batch, **options)]


MORE = {
    workload.name: workload
    for workload in (
        Workload("mixer", mnist, Mixer, SMOOTHED, "AdamW", 1024),
        Workload("factorization", pixels, Factorization, SQUARED, "Adagrad", 2048, 128),
        Workload("character convolution", source_code, CharacterConvolution, next_character, "SGD", 1024, 16),
        Forecast("N-BEATS", carbon_dioxide, None, None, "AdamW", 768, 16),
        Workload("LoRA", docstrings_for_gpt2, LoRA, SMOOTHED, "AdamW", 384, 8, 1.0),
        Workload("resnet18", mnist_in_colour, resnet, SMOOTHED, "SGD", 384, 8),
    )
}
