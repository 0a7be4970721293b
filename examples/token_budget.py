"""The character transformer on a budget of tokens: stopped halfway, and resumed with batches half the size.

Each batch has its own length, so steps say little about progress. The curve follows the tokens.
"""

import argparse
import tempfile

import torch
from cooldown_branches import CONTEXT, CharTransformer, corpus
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lr import WSD, ScheduleCallback


def batches(size):
    text, generator = corpus()[0], torch.Generator().manual_seed(size)
    while True:
        length = int(torch.randint(CONTEXT // 4, CONTEXT, (), generator=generator))
        starts = torch.randint(len(text) - length, (size, 1), generator=generator)
        yield {"input_ids": text[starts + torch.arange(length)].long()}


class Model(CharTransformer):
    def __init__(self, stop_after=float("inf")):
        super().__init__(seed=0)
        self.stop_after, self.steps = stop_after, []

    def training_step(self, batch):
        self.steps.append((batch["input_ids"].numel(), self.optimizers().param_groups[0]["lr"]))
        if sum(tokens for tokens, _ in self.steps) >= self.stop_after:
            self.trainer.should_stop = True  # It stands for a job that is taken off the cluster.
        return self.loss_on(batch["input_ids"])


def train(model, tokens, batch_size, folder, ckpt_path=None):
    schedule = ScheduleCallback(WSD(warmup="5%", decay="20%", decay_shape="linear"), budget=f"{tokens} tokens")
    saver = ModelCheckpoint(folder, save_last=True)
    trainer = Trainer(max_epochs=-1, callbacks=[schedule, saver], gradient_clip_val=1.0, logger=False, devices=1)
    trainer.fit(model, batches(batch_size), range(20), ckpt_path=ckpt_path)
    loss = trainer.callback_metrics["val_loss"]
    print(f"{len(model.steps)} batches of {batch_size}: rate {model.steps[-1][1]:.2g}, validation loss {loss:.3f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=500_000, help="the budget")
    tokens = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            train(Model(stop_after=tokens / 2), tokens, 32, folder),
            train(Model(), tokens, 16, folder, f"{folder}/last.ckpt"),
        ]
