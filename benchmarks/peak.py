"""The peak search against the best of full runs, Lightning's lr_find and fixed rates.

Regret is a full run's final validation loss over that of the best peak. Name workloads to run only those. Each case's
result is kept in build/peak, so several processes can share the work, and a last call without names sums it up.
"""

import contextlib
import io
import json
import os
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import reference
from held_out_workloads import HELD_OUT
from lightning.pytorch.tuner import Tuner
from matplotlib.figure import Figure
from workloads import SEEDS, StopAtNaN, final_loss, set_up

from lightning_lr import find_peak

ROOT = Path(__file__).parents[1]
PICTURE, RESULTS = ROOT / "docs" / "images" / "peak.png", ROOT / "build" / "peak"
SEARCHES = ("auto", "200%", "25%", "25%, from 100 times too low", "25%, from 100 times too high")
RIVALS = ("lr_find", "1e-3 (SGD 1e-2)", "the best of three full runs")


def searched(workload, seed, start, cost):
    trainer, model = workload.trainer(workload.rule()), workload.model(seed, start)
    loaders, began = workload.loaders(seed), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        return find_peak(trainer, model, *loaders, cost=cost), time.perf_counter() - began


def timed_run(workload, seed, peak):
    trainer, model = workload.trainer(workload.rule(), StopAtNaN()), workload.model(seed, peak)
    loaders, began = workload.loaders(seed), time.perf_counter()
    trainer.fit(model, *loaders)
    return final_loss(trainer), time.perf_counter() - began


def range_test(workload, seed):
    """Where it suggests nothing, the rate stays as it was."""
    with contextlib.redirect_stderr(io.StringIO()), mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        tuner, start = Tuner(workload.trainer()), workload.usual_rates[0]
        model, loaders = workload.model(seed, start), workload.loaders(seed)
        # It reloads a checkpoint of its own, in which N-BEATS keeps whole objects.
        finder = tuner.lr_find(model, *loaders, update_attr=False)
    return float(f"{finder.suggestion() or start:.2g}")


def measure(workload, seed):
    (best_peak, best), usual = reference.best(workload, seed), workload.usual_rates[0]
    plans = (usual, "auto"), (usual, "200%"), (usual, "25%"), (best_peak / 100, "25%"), (best_peak * 100, "25%")
    case = {"workload": workload.name, "seed": seed, "best peak": best_peak}
    for method, plan in zip(SEARCHES, plans, strict=True):
        search, seconds = searched(workload, seed, *plan)
        if method == "auto":
            loss, case["seconds"] = timed_run(workload, seed, search.peak)
            case["time over steps"] = seconds / (case["seconds"] * search.cost / workload.steps)
        else:
            loss = reference.loss_at(workload, seed, search.peak)
        low, high = search.good_range
        case[method] = {"regret": loss / best - 1, "verdict": search.verdict, "holds": low <= best_peak <= high}
        case[method] |= {"peak": search.peak, "cost": search.cost / workload.steps}
    three = [reference.loss_at(workload, seed, times * usual) for times in (0.3, 1, 3)]
    losses = reference.loss_at(workload, seed, range_test(workload, seed)), three[1], min(three)
    return case | {rival: {"regret": loss / best - 1} for rival, loss in zip(RIVALS, losses, strict=True)}


def case_of(name, seed):
    if not (path := RESULTS / f"{name} {seed}.json").exists():
        path.write_text(json.dumps(measure(reference.EVERY_WORKLOAD[name], seed)))
    case = json.loads(path.read_text())
    cells = [f"{case[each]['regret']:+.1%} {case[each].get('verdict', '')}".strip() for each in SEARCHES + RIVALS]
    print(f"| {name} | {seed} | {case['best peak']:.2g} | {case['auto']['peak']:g}", *cells, sep=" | ", flush=True)
    return case


def summarize(half, cases):
    print(
        f"\n| {half} | Median regret | Within 2%, of {len(cases)} | Over 20% | Clear | Clear, over 20% | Range holds |"
    )
    for method in SEARCHES + RIVALS:
        regrets = [case[method]["regret"] for case in cases]
        clear = [case[method] for case in cases if case[method].get("verdict") == "clear"]
        counts = sum(each <= 0.02 for each in regrets), sum(each > 0.2 for each in regrets), len(clear)
        trusted = sum(each["regret"] > 0.2 for each in clear), sum(each["holds"] for each in clear)
        print(f"| {method} | {statistics.median(regrets):.1%}", *counts, *trusted, sep=" | ", end=" |\n")
    print(f"The cost of auto: at most {max(case['auto']['cost'] for case in cases):.0%} of a run.")
    ratios = sorted(round(case["time over steps"], 2) for case in cases if case["seconds"] >= 10)
    print(f"Its time over that of its steps, in runs of 10 s or more: {ratios}")


def draw(cases):
    figure, shown = Figure(figsize=(7, 3.4), layout="constrained"), ("auto", "25%", *RIVALS)
    axes = figure.subplots()
    for held_out, label, offset in ((False, "used to choose the method", -0.13), (True, "held out", 0.13)):
        points = [
            (100 * min(case[method]["regret"], 5), row + offset)
            for case in cases
            for row, method in enumerate(shown)
            if (case["workload"] in HELD_OUT) == held_out
        ]
        axes.scatter(*zip(*points, strict=True), alpha=0.7, label=label)
    axes.axvline(2, color="0.5", linestyle=":")
    axes.set_xscale("symlog", linthresh=2)
    ticks = [-2, 0, 2, 5, 20, 100, 500]
    axes.set_xticks(ticks, [*map(str, ticks[:-1]), "500+"])
    axes.set(yticks=range(len(shown)), yticklabels=shown, xlabel="final validation loss over the best, in percent")
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    set_up()
    RESULTS.mkdir(parents=True, exist_ok=True)
    print("| Workload | Seed | Best peak | Found by auto", *SEARCHES, *RIVALS, sep=" | ")
    cases = [case_of(name, seed) for name in sys.argv[1:] or reference.EVERY_WORKLOAD for seed in SEEDS]
    for half, held_out in (("Used to choose the method", False), ("Held out", True)):
        if own := [case for case in cases if (case["workload"] in HELD_OUT) == held_out]:
            summarize(half, own)
    if not sys.argv[1:]:
        draw(cases)
