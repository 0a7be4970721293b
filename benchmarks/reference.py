"""The final validation loss of full runs, kept in reference.csv. Run this file to make the rows that are missing.

The runs depend on the versions of Python and torch: after changing either, delete the table.
"""

import csv
import math
import sys
from pathlib import Path

from more_workloads import MORE
from new_workloads import NEW
from workloads import SEEDS, WORKLOADS, StopAtNaN, final_loss, set_up

TABLE = Path(__file__).with_name("reference.csv")
EVERY_WORKLOAD = WORKLOADS | MORE | NEW
BEYOND_THE_BEST = 2  # Peaks that are tried on each side of it.


def measure(workload, seed, peak):
    trainer = workload.trainer(workload.rule(), StopAtNaN())
    trainer.fit(workload.model(seed, peak), *workload.loaders(seed))
    return final_loss(trainer)


def loss_at(workload, seed, peak):
    key = [workload.name, str(seed), f"{peak:.6g}"]
    with TABLE.open("a+", newline="") as file:
        file.seek(0)
        if known := [float(row[-1]) for row in csv.reader(file) if row[:-1] == key]:
            return known[0]
        loss = f"{measure(workload, seed, peak):.6g}"
        csv.writer(file, lineterminator="\n").writerow([*key, loss])
    return float(loss)


def best(workload, seed):
    """The best peak, and its loss, among peaks a factor 2 apart."""
    usual = workload.usual_rates[0]
    losses = {0: loss_at(workload, seed, usual)}
    while True:
        lowest = min(losses, key=losses.get)
        missing = [lowest + shift for shift in sorted(range(-BEYOND_THE_BEST, BEYOND_THE_BEST + 1), key=abs)]
        if not (missing := [power for power in missing if power not in losses]):
            assert math.isfinite(losses[lowest])
            return usual * 2**lowest, losses[lowest]
        losses[missing[0]] = loss_at(workload, seed, usual * 2 ** missing[0])


if __name__ == "__main__":
    set_up()
    for name in sys.argv[1:] or EVERY_WORKLOAD:
        for seed in SEEDS:
            print(name, seed, *best(EVERY_WORKLOAD[name], seed), flush=True)
