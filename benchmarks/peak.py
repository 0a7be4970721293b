"""find_peak against the best of full runs, Lightning's lr_find and fixed rates. Name workloads to run only those.

Regret is a full run's final validation loss over that of the best peak. Runs that reference.csv holds are not repeated.
"""

import contextlib
import io
import statistics
import sys
import time
from pathlib import Path

import reference
from lightning.pytorch.tuner import Tuner
from matplotlib.figure import Figure
from workloads import SEEDS, WORKLOADS, StopAtNaN, Task, final_loss, rule, set_up

from lightning_lr import find_peak

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "peak.png"
SEARCHES = ("find_peak", "from 100 times too low", "from 100 times too high")
METHODS = (*SEARCHES, "lr_find", "1e-3 (SGD 1e-2)", "3e-3 (SGD 1e-1)")


def searched(workload, seed, start):
    trainer, model, loaders = workload.trainer(rule(), StopAtNaN()), Task(workload, seed, start), workload.loaders(seed)
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        search = find_peak(trainer, model, *loaders)
    return search, time.perf_counter() - began, lambda: trainer.fit(model, *loaders) or final_loss(trainer)


def range_test(workload, seed):
    """Where it suggests nothing, the rate stays as it was."""
    with contextlib.redirect_stderr(io.StringIO()):
        model = Task(workload, seed, workload.usual_rates[0])
        Tuner(workload.trainer()).lr_find(model, *workload.loaders(seed))
    return float(f"{model.lr:.2g}")


def measure(workload, seed):
    best_peak, best = reference.best(workload, seed)
    search, seconds, fit = searched(workload, seed, workload.usual_rates[0])
    began = time.perf_counter()
    loss = fit()
    time_share = seconds / (time.perf_counter() - began)
    searches = [search, *(searched(workload, seed, best_peak * times)[0] for times in (0.01, 100))]
    peaks = [*(each.peak for each in searches[1:]), range_test(workload, seed), *workload.usual_rates]
    losses = [loss, *(reference.loss_at(workload, seed, peak) for peak in peaks)]
    case = {
        "workload": workload,
        "regret": {method: each / best - 1 for method, each in zip(METHODS, losses, strict=True)},
        "warned": {method: bool(each.warnings) for method, each in zip(SEARCHES, searches, strict=True)},
        "steps": max(each.cost for each in searches) / workload.steps,
        "time": time_share,
    }
    cells = [f"{case['regret'][method]:+.1%}{'*' * case['warned'].get(method, 0)}" for method in METHODS]
    head = f"| {workload.name}, {workload.optimizer} | {seed} | {best_peak:.2g} | {search.peak:g}"
    print(head, *cells, f"{case['steps']:.0%}", f"{time_share:.0%} |", sep=" | ", flush=True)
    return case


def summarize(half, cases):
    print(f"\n| {half} | Median regret | Within 2%, of {len(cases)} | Over 20% | Of those, with no warning |")
    for method in METHODS:
        regrets = [case["regret"][method] for case in cases]
        silent = sum(case["regret"][method] > 0.2 and not case["warned"].get(method) for case in cases)
        counts = sum(each <= 0.02 for each in regrets), sum(each > 0.2 for each in regrets), silent
        print(f"| {method} | {statistics.median(regrets):.1%}", *counts, sep=" | ", end=" |\n")
    steps, seconds = ([case[key] for case in cases] for key in ("steps", "time"))
    in_time = f"a median {statistics.median(seconds):.0%}, and at most {max(seconds):.0%}"
    print(f"Cost in steps: at most {max(steps):.0%}. In time: {in_time}.")


def draw(cases):
    figure, shown = Figure(figsize=(7, 3.4), layout="constrained"), (METHODS[0], *METHODS[3:])
    axes = figure.subplots()
    for held_out, label, offset in ((False, "used to choose the method", -0.13), (True, "held out", 0.13)):
        points = [
            (100 * min(case["regret"][method], 5), row + offset)
            for case in cases
            for row, method in enumerate(shown)
            if case["workload"].held_out == held_out
        ]
        axes.scatter(*zip(*points, strict=True), alpha=0.7, label=label)
    axes.axvline(2, color="0.5", linestyle=":")
    axes.set_xscale("symlog", linthresh=2)
    ticks = [-2, 0, 2, 5, 20, 100, 500]
    axes.set_xticks(ticks, [*map(str, ticks[:-1]), "500 or more"])
    axes.set(yticks=range(len(shown)), yticklabels=shown, xlabel="final validation loss over the best, in percent")
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    set_up()
    print("| Workload | Seed | Best peak | Found", *METHODS, "Steps | Time |", sep=" | ")
    cases = [measure(WORKLOADS[name], seed) for name in sys.argv[1:] or WORKLOADS for seed in SEEDS]
    print("* with a warning")
    for half, held_out in (("Used to choose the method", False), ("Held out", True)):
        if own := [case for case in cases if case["workload"].held_out == held_out]:
            summarize(half, own)
    if not sys.argv[1:]:
        draw(cases)
