"""The schedule from flags or YAML.

python with_cli.py fit --trainer.max_epochs=4 --schedule=Cosine --schedule.warmup=5%
python with_cli.py preview --config configs/chain.yaml
"""

from digits import Classifier, loaders
from lightning.pytorch import LightningDataModule

from lightning_lr.cli import ScheduleCLI


class Digits(LightningDataModule):
    def setup(self, stage):
        self.train, self.val, _ = loaders()

    def train_dataloader(self):
        return self.train

    def val_dataloader(self):
        return self.val


if __name__ == "__main__":
    cli = ScheduleCLI(Classifier, Digits, trainer_defaults={"log_every_n_steps": 10, "devices": 1})
