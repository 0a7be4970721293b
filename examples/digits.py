"""Warmup and plateau reduction, on the handwritten digits that scikit-learn bundles.

The data is E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", from the UCI repository.
"""

import csv
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from lightning_lr import Constant, Plateau, ScheduleCallback


def loaders():
    """For training, for validation and for the final test."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    data = TensorDataset(images, torch.tensor(digits.target))
    train, val, test = random_split(data, [1200, 237, 360], generator=torch.Generator().manual_seed(0))
    return DataLoader(train, 32, shuffle=True), DataLoader(val, 256), DataLoader(test, 256)


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(32 * 16, 10),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.network(images), labels, label_smoothing=0.1)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.score("val_acc", *batch)

    def test_step(self, batch):
        self.score("test_acc", *batch)

    def score(self, name, images, labels):
        self.accuracy.update(self.network(images), labels)
        self.log(name, self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def draw(log_dir):
    with (log_dir / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    figure = Figure(figsize=(7, 5), layout="constrained")
    for key, axes in zip(("lr", "val_acc"), figure.subplots(2, sharex=True), strict=True):
        axes.plot(*zip(*((int(row["step"]), float(row[key])) for row in rows if row[key]), strict=True))
        axes.set_ylabel(key)
        axes.grid(alpha=0.25)
    axes.set_xlabel("step")
    figure.savefig(log_dir / "rate_and_accuracy.png")
    return log_dir / "rate_and_accuracy.png"


def main():
    seed_everything(0)
    train, val, test = loaders()
    schedule = ScheduleCallback(Constant(warmup="2ep"), plateau=Plateau("val_acc", mode="max", factor=0.5, patience=2))
    trainer = Trainer(max_epochs=25, callbacks=[schedule], logger=CSVLogger("."), log_every_n_steps=5, devices=1)
    model = Classifier()
    trainer.fit(model, train, val)
    (scores,) = trainer.test(model, test, verbose=False)
    log_dir = Path(trainer.logger.log_dir).resolve()
    print(f"Accuracy on {len(test.dataset)} held-out images: {scores['test_acc']:.1%}")
    print(f"Logs: {log_dir}")
    print(f"Picture of rate and accuracy: {draw(log_dir)}")


if __name__ == "__main__":
    main()
