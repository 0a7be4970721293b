"""Layer-wise rates, and embeddings that are unfrozen late, on a small vision transformer.

It first learns the digits 0 to 4, and is then fine-tuned on all ten.
"""

import torch
from digits import Classifier, loaders
from lightning.pytorch import Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader

from lightning_lr import Cosine, ScheduleCallback, param_groups

LR, LAYER_DECAY, BLOCKS, WIDTH = 3e-3, 0.75, 2, 32


class RowTransformer(nn.Module):
    """Each row of pixels is a token."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(8, WIDTH)
        self.position_embedding = nn.Parameter(torch.randn(8, WIDTH))
        layers = (nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True) for _ in range(BLOCKS))
        self.blocks = nn.Sequential(*layers)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images):
        return self.head(self.blocks(self.embedding(images[:, 0]) + self.position_embedding).mean(1))


class FineTuned(Classifier):
    def __init__(self, pretrained):
        super().__init__()
        self.network = pretrained
        self.network.embedding.requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.AdamW(param_groups(self, LR, weight_decay=0.05, layer_decay=LAYER_DECAY))

    def on_train_epoch_start(self):
        if self.current_epoch == 2:
            late = self.network.embedding.requires_grad_(True).parameters()
            rate = LR * LAYER_DECAY ** (BLOCKS + 1)
            self.trainer.optimizers[0].add_param_group({"name": "unfrozen", "params": late, "lr": rate})


if __name__ == "__main__":
    seed_everything(0)
    train, val, _ = loaders()
    base = Classifier()
    base.network = RowTransformer()
    low_digits = DataLoader([pair for pair in train.dataset if pair[1] < 5], 32, shuffle=True)
    Trainer(max_epochs=3, callbacks=[ScheduleCallback(Cosine(warmup=10))], logger=False, devices=1).fit(
        base, low_digits
    )

    schedule = ScheduleCallback(Cosine(warmup="10%"), new_group_warmup="0.5ep")
    trainer = Trainer(max_epochs=6, callbacks=[schedule], log_every_n_steps=10, devices=1)
    trainer.fit(FineTuned(base.network), train, val)
