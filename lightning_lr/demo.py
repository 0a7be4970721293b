"""A model with its own data, so that every example in the manual runs as it is."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

__all__ = ["DemoModel"]


class DemoModel(LightningModule):
    """A tiny regression with AdamW. A batch has 16 samples, and a validation logs "val_loss".

    Its layers are `blocks` and `head`.

    Args:
        lr: The optimizer's rate.
        batches: The number of training batches in an epoch.

    Example:
        >>> from lightning_lr.demo import DemoModel
        >>> len(DemoModel().train_dataloader())
        8
    """

    def __init__(self, lr: float = 0.01, batches: int = 8) -> None:
        super().__init__()
        self.lr = lr
        self.batches = batches
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
        self.head = nn.Linear(4, 1)

    def forward(self, inputs: Tensor) -> Any:
        return self.head(self.blocks(inputs))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]), prog_bar=True)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)

    def train_dataloader(self) -> DataLoader[Any]:
        return _loader(samples=16 * self.batches, seed=0)

    def val_dataloader(self) -> DataLoader[Any]:
        return _loader(samples=32, seed=1)


def _loader(samples: int, seed: int) -> DataLoader[Any]:
    inputs = torch.randn(samples, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs[:, :1].sin() + inputs[:, 1:2] / 2), batch_size=16)
