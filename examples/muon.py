"""The character transformer with Muon for its hidden matrices and AdamW for the rest. It needs torch 2.9 or newer."""

import argparse

import torch
from cooldown_branches import CharTransformer, train

from lightning_lr import CombinedOptimizer, Linear, ScheduleCallback, muon_split


class WithMuon(CharTransformer):
    def configure_optimizers(self):
        hidden, others = muon_split(self)
        return CombinedOptimizer(torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(others, lr=0.01))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    loss = train(0, steps, ScheduleCallback(Linear(warmup="5%")), model_class=WithMuon)
    print(f"Validation loss: {loss:.3f}")
