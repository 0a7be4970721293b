"""The schedule beside the optimizer, in `configure_optimizers`."""

import torch
from digits import Classifier, loaders
from lightning.pytorch import Trainer

from lightning_lr import Cosine, with_schedule


class Model(Classifier):
    def configure_optimizers(self):
        return with_schedule(self, torch.optim.AdamW(self.parameters(), lr=1e-2), Cosine(warmup="1ep"))


if __name__ == "__main__":
    train, val, _ = loaders()
    trainer = Trainer(max_epochs=4, log_every_n_steps=10, devices=1)
    trainer.fit(Model(), train, val)
