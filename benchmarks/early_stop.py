"""`AutoLR()` beside `EarlyStopping`, against a constant usual rate. See README.md."""

import contextlib
import io
import statistics
import sys

import reference
from new_workloads import Stopping
from workloads import SEEDS, final_loss, set_up

from lightning_lr import AutoLR

NAMES = ("regression", "autoencoder", "pixels, stopped", "convolutional", "GRU", "digits, stopped")


def run(workload, seed, *callbacks):
    trainer = workload.trainer(*callbacks)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(workload.model(seed, workload.usual_rates[0]), *workload.loaders(seed))
    return final_loss(trainer), trainer.global_step


def compare(name, seed):
    """Return the change of the best reading and the ratio of the steps, without the search and with it."""
    workload = Stopping.of(reference.EVERY_WORKLOAD[name])
    default, steps = run(workload, seed)
    cooled, cooled_steps = run(workload, seed, AutoLR(peak=None))
    auto = AutoLR()
    searched, searched_steps = run(workload, seed, auto)
    all_steps = searched_steps + auto.peak_search.cost
    row = cooled / default - 1, cooled_steps / steps, searched / default - 1, all_steps / steps
    print("| {} | {} | {:+.1%} | {:.1f} | {:+.1%} | {:.1f} |".format(name, seed, *row), flush=True)
    return row


if __name__ == "__main__":
    set_up()
    print("| Workload | Seed | With the cooldown | Times the steps | With the search too | Times the steps |")
    rows = [compare(name, seed) for name in sys.argv[1:] or NAMES for seed in SEEDS]
    for label, summary in (("Median", statistics.median), ("Worst", max)):
        print("| {} | | {:+.1%} | {:.1f} | {:+.1%} | {:.1f} |".format(label, *map(summary, zip(*rows, strict=True))))
