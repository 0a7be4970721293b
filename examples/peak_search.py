"""Finds the peak rate for the digits classifier, from a guess that is far too low, and then trains with it."""

import torch
from digits import Classifier, loaders
from lightning.pytorch import Trainer, seed_everything

from lightning_lr import Linear, ScheduleCallback, find_peak


class Guessing(Classifier):
    def validation_step(self, batch):
        images, labels = batch
        self.log("val_loss", torch.nn.functional.cross_entropy(self.network(images), labels, label_smoothing=0.1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    seed_everything(0)
    (train, val, test), model = loaders(), Guessing()
    trainer = Trainer(max_epochs=19, callbacks=[ScheduleCallback(Linear(warmup="5%"))], devices=1)
    search = find_peak(trainer, model, train, val)
    search.save("peak_search.png")
    trainer.fit(model, train, val)
    (scores,) = trainer.test(model, test, verbose=False)
    print(f"Accuracy on {len(test.dataset)} held-out images, with a peak of {search.peak:g}: {scores['test_acc']:.1%}")
