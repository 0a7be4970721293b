"""How often the peak search says "no learning", where the labels are random and where they are true."""

import contextlib
import dataclasses
import io
import itertools
import sys
from collections import Counter

import reference
import torch
from torch.utils.data import TensorDataset
from workloads import Task, set_up

from lightning_lr import find_peak

NAMES = ("convolutional", "GRU", "few digits", "mixer", "character convolution")
MONITORS = {"val_loss": "min", "val_acc": "max"}
COSTS, STARTS, SEEDS, BATCH = (250, 1000), (0.01, 1, 100), (5,), 8


class Classifier(Task):
    def validation_step(self, batch):
        scores = self.network(batch[0])
        metrics = {
            "val_loss": self.workload.loss(scores, batch[1]),
            "val_acc": (scores.argmax(-1) == batch[1]).float().mean(),
        }
        self.log_dict(metrics, batch_size=len(scores))


def with_random_labels(parts, seed):
    """Replace the labels by random ones. All that is left to learn is that every class is as likely."""
    classes, draw = int(parts[0].tensors[1].max()) + 1, torch.Generator().manual_seed(seed)
    pairs = (part.tensors for part in parts)
    return [TensorDataset(inputs, torch.randint(classes, labels.shape, generator=draw)) for inputs, labels in pairs]


def workload_of(name, labels, seed):
    workload = reference.EVERY_WORKLOAD[name]
    parts = workload.data() if labels == "true" else with_random_labels(workload.data(), seed)
    return dataclasses.replace(workload, data=lambda: parts, batch=BATCH, steps=1024)


def searches(labels):
    for name, monitor, cost, times, seed in itertools.product(NAMES, MONITORS, COSTS, STARTS, SEEDS):
        workload = workload_of(name, labels, seed)
        trainer, model = workload.trainer(workload.rule()), Classifier(workload, seed, times * workload.usual_rates[0])
        with contextlib.redirect_stdout(io.StringIO()):
            search = find_peak(
                trainer, model, *workload.loaders(seed), monitor=monitor, mode=MONITORS[monitor], cost=cost
            )
        print(labels, name, monitor, cost, times, seed, search.verdict, search.peak, sep=" | ", flush=True)
        yield workload, seed, cost, search


def summarize(labels):
    cases = list(searches(labels))
    told = Counter((search.monitor, cost) for *_, cost, search in cases if search.verdict == "no learning")
    each = len(cases) // len(MONITORS) // len(COSTS)
    print(f'\n| "no learning" with {labels} labels, of {each}', *(f"cost={cost}" for cost in COSTS), sep=" | ")
    for monitor in MONITORS:
        print(f"| {monitor}", *(told[monitor, cost] for cost in COSTS), sep=" | ")


if __name__ == "__main__":
    set_up()
    for labels in sys.argv[1:] or ("random", "true"):
        summarize(labels)
