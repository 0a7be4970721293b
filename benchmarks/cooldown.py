"""Cooldowns branched off one constant run, against a separate cosine run for each length."""

import logging
import statistics
import sys
import time
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from lightning_lr import Cosine, ScheduleCallback

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))

import cooldown_branches as example  # noqa: E402

SEEDS = (0, 1, 2)
LENGTHS = (400, 800, 1600)


def cosines(seed):
    schedule = Cosine(warmup=example.warmup_for(LENGTHS))
    return [example.train(seed, length, ScheduleCallback(schedule)) for length in LENGTHS], sum(LENGTHS)


def main():
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    began = time.monotonic()
    methods = {"Branched cooldowns": lambda seed: example.branches(seed, LENGTHS), "Separate cosine runs": cosines}
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    print(f"| Method | {' | '.join(f'Loss at {length} steps' for length in LENGTHS)} | Steps trained |")
    for name, method in methods.items():
        runs = [method(seed) for seed in SEEDS]
        by_length = list(zip(*(losses for losses, _ in runs), strict=True))
        means, spreads = [statistics.mean(each) for each in by_length], [statistics.stdev(each) for each in by_length]
        cells = " | ".join(f"{mean:.3f} ± {spread:.3f}" for mean, spread in zip(means, spreads, strict=True))
        print(f"| {name} | {cells} | {runs[0][1]} |", flush=True)
        axes.errorbar(LENGTHS, means, spreads, marker="o", capsize=3, label=f"{name} ({runs[0][1]} steps in all)")
    axes.set(xlabel="length of the finished run, in steps", ylabel="validation loss", xticks=LENGTHS)
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(ROOT / "docs" / "images" / "cooldown.png", dpi=110)
    print(f"{len(SEEDS)} seeds took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
