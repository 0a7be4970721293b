"""The schedule as attributes of the module."""

from digits import Classifier, loaders
from lightning.pytorch import Trainer

from lightning_lr import Constant, Plateau, ScheduleMixin


class Model(ScheduleMixin, Classifier):
    schedule = Constant(warmup=20)
    plateau = Plateau("val_acc", mode="max", factor=0.5, patience=1)


if __name__ == "__main__":
    train, val, _ = loaders()
    trainer, model = Trainer(max_epochs=4, log_every_n_steps=10, devices=1), Model()
    trainer.fit(model, train, val)
    print(f"The rate ended at {model.current_lr}")
