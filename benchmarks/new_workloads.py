"""Six training runs that the rules of the peak search were not chosen on. They use the data of workloads.py."""

import dataclasses
import functools

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping
from torch import nn
from workloads import (
    PLAIN,
    PRETRAINED,
    SMOOTHED,
    SQUARED,
    Encoder,
    Task,
    Transformer,
    Workload,
    docstrings,
    mnist,
    next_character,
    perceptron,
    photo_patches,
    source_code,
    split,
)

from lightning_lr import CombinedOptimizer, Constant, Cooldown, ScheduleCallback, muon_split

READING_EVERY = 64  # Steps.


class AdaptedEncoder(Encoder):
    def __init__(self):
        from peft import LoraConfig, get_peft_model

        super().__init__()
        self.body = get_peft_model(self.body, LoraConfig(r=8, target_modules=["query", "value"]))
        assert self.body.name_or_path == PRETRAINED


class ShortLoRA(Workload):
    usual_rates = (2e-4,)


class MuonWithAdamW(Workload):
    class Model(Task):
        def configure_optimizers(self):
            hidden, others = muon_split(self.network)
            return CombinedOptimizer(torch.optim.Muon(hidden, self.lr), torch.optim.AdamW(others, self.lr))

    def model(self, seed, lr):
        return self.Model(self, seed, lr)


@functools.cache
def pretrained_on_low_digits():
    images, labels = mnist()[0].tensors
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), perceptron(196, 128, 64), nn.ReLU(), nn.Linear(64, 5))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for batch in (labels < 5).nonzero()[:, 0].repeat(5).split(32):
        optimizer.zero_grad()
        PLAIN(network(images[batch]), labels[batch]).backward()
        optimizer.step()
    return network[:3].state_dict()


def with_a_new_head():
    with torch.random.fork_rng():
        weights = pretrained_on_low_digits()
    network = nn.Sequential(nn.Flatten(), perceptron(196, 128, 64), nn.ReLU(), nn.Linear(64, 10))
    network.load_state_dict(weights, strict=False)
    return network


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.network[1])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.network[1], optimizer, initial_denom_lr=1)


class Thawing(Workload):
    def trainer(self, *callbacks, validations=1):
        return super().trainer(*callbacks, Thaw(), validations=validations)


class Stopping(Workload):
    """It ends by `EarlyStopping`, and is judged by its best reading."""

    def rule(self, **options):
        return ScheduleCallback(Constant(warmup=READING_EVERY), cooldown=Cooldown("20%", when="early_stop"), **options)

    def trainer(self, *callbacks, validations=1):
        return Trainer(
            max_steps=250 * READING_EVERY,
            val_check_interval=READING_EVERY,
            check_val_every_n_epoch=None,
            gradient_clip_val=self.clip,
            callbacks=[*callbacks, EarlyStopping("val_loss", min_delta=1e-3)],
            accelerator="cpu",
            num_sanity_val_steps=0,
            **dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False),
        )

    @classmethod
    def of(cls, workload):
        return cls(**dataclasses.asdict(workload) | {"loss": workload.loss})


@functools.cache
def middle_pixels():
    """The colour of a pixel, from the rows above it."""
    patches = torch.cat([each.tensors[0] for each in photo_patches()])[:9000].view(-1, 3, 8, 8)
    return split(patches[:, :, :4].flatten(1), patches[:, :, 5, 4], 1024)


class BagOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.EmbeddingBag(4096, 32, padding_idx=0), perceptron(32, 64, 16)

    def forward(self, tokens):
        return self.head(self.words(tokens % 4096))


def deep_perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 64), nn.LayerNorm(64), nn.ReLU(), perceptron(64, 64, 64, 10))


NEW = {
    workload.name: workload
    for workload in (
        ShortLoRA("short LoRA", docstrings, AdaptedEncoder, SMOOTHED, "AdamW", 160, 16, 1.0),
        MuonWithAdamW("Muon with AdamW", source_code, Transformer, next_character, "AdamW", 1024, 16),
        Thawing("thaw", mnist, with_a_new_head, SMOOTHED, "AdamW", 750),
        Stopping("pixels, stopped", middle_pixels, lambda: perceptron(96, 64, 64, 3), SQUARED, "AdamW"),
        Stopping("digits, stopped", mnist, deep_perceptron, SMOOTHED, "SGD"),
        Workload("bag of words", docstrings, BagOfWords, SMOOTHED, "AdamW", 768),
    )
}
