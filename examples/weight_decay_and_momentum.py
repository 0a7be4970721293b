"""Three rules side by side: the rate falls, while weight decay and momentum rise."""

import torch
from digits import Classifier, loaders
from lightning.pytorch import Trainer

from lightning_lr import Cosine, Linear, ScheduleCallback, param_groups


class Model(Classifier):
    def configure_optimizers(self):
        return torch.optim.AdamW(param_groups(self, lr=1e-2, weight_decay=0.04), betas=(0.85, 0.999))


if __name__ == "__main__":
    rules = [
        ScheduleCallback(Cosine(warmup="10%")),
        ScheduleCallback(Cosine(end_value=0.4), hyperparameter="weight_decay"),
        ScheduleCallback(Linear(end_value=0.95), hyperparameter="momentum"),
    ]
    train, val, _ = loaders()
    trainer = Trainer(max_epochs=4, callbacks=rules, log_every_n_steps=10, devices=1)
    trainer.fit(Model(), train, val)
