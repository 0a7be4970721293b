"""A GAN on the digits. Both curves span the run, though the generator is stepped on every second batch only."""

import torch
from digits import loaders
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.functional import softplus

from lightning_lr import Cosine, Linear, with_schedule


class GAN(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))

    def training_step(self, batch, batch_idx):
        for_critic, for_generator = self.optimizers()
        real = batch[0].flatten(1)
        fake = self.generator(torch.randn(len(real), 16, device=self.device))
        critic_loss = softplus(-self.critic(real)).mean() + softplus(self.critic(fake.detach())).mean()
        self.update(for_critic, "critic_loss", critic_loss)
        if batch_idx % 2 == 0:
            self.update(for_generator, "generator_loss", softplus(-self.critic(fake)).mean())

    def update(self, optimizer, name, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log(name, loss, prog_bar=True)

    def configure_optimizers(self):
        def adam(name):
            return torch.optim.Adam([{"name": name, "params": getattr(self, name).parameters()}], 2e-3, (0.5, 0.99))

        return [
            with_schedule(self, adam("critic"), Linear()),
            with_schedule(self, adam("generator"), Cosine(warmup="5%")),
        ]


if __name__ == "__main__":
    trainer = Trainer(max_epochs=10, log_every_n_steps=10, devices=1)
    trainer.fit(GAN(), loaders()[0])
