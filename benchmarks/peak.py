"""The peak search against the best of full runs, and against rivals that get as many steps. See README.md.

Name workloads to run only those. Each case's result is kept in build/peak, so several processes can share the work,
and a last call without names sums it up.
"""

import contextlib
import dataclasses
import io
import json
import statistics
import sys
from pathlib import Path

import reference
import trial_table
from matplotlib.figure import Figure
from new_workloads import NEW, MuonWithAdamW, Stopping
from workloads import SEEDS, StopAtNaN, Workload, final_loss, set_up

from lightning_lr import AutoPeak

ROOT = Path(__file__).parents[1]
PICTURE = ROOT / "docs" / "images" / "peak.png"
RESULTS = ROOT / "build" / "peak"
FAR = 128
OURS = "the usual rate"
RIVALS = ("usual rate", "Schedule-Free", "Prodigy")


def plans(workload, seed):
    """Return the start and the cost of each search. Those from far off are made for one seed."""
    best = reference.best(workload, seed)[0]
    usual = workload.usual_rates[0]
    near = {OURS: (usual, "auto"), "the best peak": (best, "auto")}
    cheap = {f"{name}, at 25%": (start, "25%") for name, (start, _) in near.items()}
    far = {"128 times too low": (best / FAR, "auto"), "128 times too high": (best * FAR, "auto")}
    return near | cheap | (far if seed == SEEDS[0] else {})


def searched(workload, seed, start, cost):
    """Return the run's loss and steps, and the search's steps and verdict."""
    if not isinstance(workload, MuonWithAdamW | Stopping):
        found, spent, _ = trial_table.Case(workload, seed).search(start, cost)
        return reference.loss_at(workload, seed, found.peak or start), workload.steps, spent, found.verdict
    rule = workload.rule(peak=AutoPeak(cost=cost))  # The tables hold neither ratios nor the length of a run.
    trainer = workload.trainer(rule, StopAtNaN())
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(workload.model(seed, start), *workload.loaders(seed))
    return final_loss(trainer), trainer.global_step, rule.peak_search.cost, rule.peak_search.verdict


def rival_of(workload, name, steps):
    """Return the workload with that many steps, and with the rival's optimizer."""
    changes_class = isinstance(workload, Stopping) or (isinstance(workload, MuonWithAdamW) and name != "usual rate")
    fields = {each.name: getattr(workload, each.name) for each in dataclasses.fields(workload)}
    fields |= {"name": f"{workload.name}, {name}, {steps} steps", "steps": steps}
    if name != "usual rate":
        fields["optimizer"] = name
    return (Workload if changes_class else type(workload))(**fields)


def measure(workload, seed):
    best = reference.best(workload, seed)[1]
    case = {"workload": workload.name, "seed": seed}
    for name, (start, cost) in plans(workload, seed).items():
        loss, steps, spent, verdict = searched(workload, seed, start, cost)
        harm = loss / reference.loss_at(workload, seed, start) - 1
        case[name] = {"regret": loss / best - 1, "harm": harm, "cost": spent / steps, "verdict": verdict}
        case[name]["all steps"] = round(steps + spent)
    for name in RIVALS:
        rival = rival_of(workload, name, case[OURS]["all steps"])
        case[name] = {"regret": reference.loss_at(rival, seed, workload.usual_rates[0]) / best - 1}
    return case


def case_of(name, seed):
    path = RESULTS / f"{name} {seed}.json"
    if not path.exists():
        path.write_text(json.dumps(measure(reference.EVERY_WORKLOAD[name], seed)))
    case = json.loads(path.read_text())
    cells = [f"{each['regret']:+.1%} {each.get('verdict', '')}".strip() for each in list(case.values())[2:]]
    print(f"| {name} | {seed}", *cells, sep=" | ", flush=True)
    return case


def summarize(half, cases):
    print(f"\n| {half} | Median regret | Within 2% | Worst | Over 10% worse than the start | Mean cost |")
    for method in list(cases[0])[2:]:
        results = [case[method] for case in cases if method in case]
        regrets = [each["regret"] for each in results]
        within = f"{sum(each <= 0.02 for each in regrets)} of {len(regrets)}"
        cells = [f"{statistics.median(regrets):.1%}", within, f"{max(regrets):.0%}"]
        if method not in RIVALS:
            cells.append(sum(each["harm"] > 0.1 for each in results))
            cells.append(f"{statistics.fmean(each['cost'] for each in results):.0%}")
        print(f"| {method if method in RIVALS else f'The search, from {method}'}", *cells, sep=" | ", end=" |\n")


def draw(cases):
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for is_new, label, offset in ((False, "used to choose the method", -0.13), (True, "held out", 0.13)):
        points = [
            (100 * max(min(case[method]["regret"], 5), -0.5), row + offset)
            for case in cases
            for row, method in enumerate((OURS, *RIVALS))
            if (case["workload"] in NEW) == is_new
        ]
        axes.scatter(*zip(*points, strict=True), alpha=0.7, label=label)
    axes.axvline(2, color="0.5", linestyle=":")
    axes.set_xscale("symlog", linthresh=2)
    ticks = [-20, -5, -2, 0, 2, 5, 20, 100, 500]
    axes.set_xticks(ticks, [*map(str, ticks[:-1]), "500+"])
    axes.set_yticks(range(len(RIVALS) + 1), ['peak="auto"', *RIVALS])
    axes.set_xlabel("final validation loss over that of the best peak, in percent")
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    set_up()
    RESULTS.mkdir(parents=True, exist_ok=True)
    cases = [case_of(name, seed) for name in sys.argv[1:] or reference.EVERY_WORKLOAD for seed in SEEDS]
    for half, is_new in (("Used to choose the method", False), ("Held out", True)):
        if own := [case for case in cases if (case["workload"] in NEW) == is_new]:
            summarize(half, own)
    if not sys.argv[1:]:
        draw(cases)
