"""One run at a constant rate, with cooldowns branched off it at three lengths.

A small character-level transformer learns the source of Python's standard library.
"""

import argparse
import functools
import math
import sysconfig
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_lr import Constant, Cooldown, ScheduleCallback

CONTEXT, WIDTH, BATCH, PEAK = 64, 64, 32, 1e-2
COOLDOWN_SHARE = 0.2


@functools.cache
def corpus():
    """The top-level modules as ASCII. Every tenth file is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = ([file for index, file in enumerate(files) if (index % 10 == 9) == held] for held in (False, True))
    texts = (bytearray(b"".join(file.read_bytes() for file in part)) for part in parts)
    return [torch.frombuffer(text, dtype=torch.uint8).clamp(max=127) for text in texts]


class CharTransformer(LightningModule):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.seed = seed
        self.characters, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def loss(self, text, batch_seed):
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(batch_seed))
        windows = text[starts + torch.arange(CONTEXT + 1)].long().to(self.device)
        return self.loss_on(windows)

    def loss_on(self, windows):
        length = windows.shape[1] - 1
        hidden = self.characters(windows[:, :-1]) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=self.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())

    def training_step(self, _):
        # The batch depends on the step alone, so every branch and every rival run sees the same data.
        return self.loss(corpus()[0], self.seed * 10**6 + self.global_step)

    def validation_step(self, index):
        self.log("val_loss", self.loss(corpus()[1], index), batch_size=BATCH)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=PEAK, betas=(0.9, 0.95))


def train(seed, steps, schedule, checkpoint=None, ckpt_path=None, model_class=CharTransformer):
    """Train up to that step, and return the validation loss there."""
    trainer = Trainer(
        max_steps=steps,
        val_check_interval=steps,
        check_val_every_n_epoch=None,
        callbacks=[schedule, *([checkpoint] if checkpoint else [])],
        enable_checkpointing=checkpoint is not None,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
        devices=1,
    )
    trainer.fit(model_class(seed), range(10**6), range(40), ckpt_path=ckpt_path)
    return float(trainer.callback_metrics["val_loss"])


def warmup_for(lengths):
    return lengths[0] // 10


def branches(seed, lengths):
    """The validation loss of a finished model at each length, and the steps that all of them took."""
    forks = [round(length * (1 - COOLDOWN_SHARE)) for length in lengths]
    stable = Constant(warmup=warmup_for(lengths))
    with tempfile.TemporaryDirectory() as folder:
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=math.gcd(*forks), save_top_k=-1)
        train(seed, forks[-1], ScheduleCallback(stable), saver)
        losses = []
        for fork, length in zip(forks, lengths, strict=True):
            branch = ScheduleCallback(stable, cooldown=Cooldown(length - fork, when="resume"))
            losses.append(train(seed, length, branch, ckpt_path=f"{folder}/step={fork}.ckpt"))
    return losses, forks[-1] + sum(lengths) - sum(forks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shortest", type=int, default=200, help="steps of the shortest of the three runs")
    shortest = parser.parse_args().shortest
    lengths = [shortest, 2 * shortest, 4 * shortest]
    losses, steps = branches(0, lengths)
    for length, loss in zip(lengths, losses, strict=True):
        print(f"Cooled down at step {length}: validation loss {loss:.3f}")
    print(f"That took {steps} steps; three separate runs would take {sum(lengths)}.")
