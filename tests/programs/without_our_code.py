"""A program that knows nothing of this library. Each of its two ranks writes the rates of its updates."""

from pathlib import Path

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.rates = []

    def training_step(self, inputs):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return (self.layer(inputs) - inputs.sum(1, keepdim=True) - inputs[:, :1].sin()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    lightning.seed_everything(0)
    model = Line()
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(2400, 4), 8))
    Path(f"rank {trainer.global_rank}").write_text(" ".join(map(str, model.rates)))
