"""What DivergenceRecovery and restore_best do for real runs. Name some of the parts to run only those."""

import math
import random
import statistics
import sys
import time
from pathlib import Path

import reference
import torch
from lightning.pytorch import Callback
from workloads import SEEDS, WORKLOADS, StopAtNaN, Task, final_loss, rule, set_up

from lightning_lr import Constant, CosineRestarts, DivergenceRecovery, Plateau, ScheduleCallback

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import cooldown_branches as example

NAMES = ("convolutional", "regression", "autoencoder", "transformer", "LSTM")
CASES = [(WORKLOADS[name], seed) for name in NAMES for seed in SEEDS]


class Faulty(Task):
    """Five batches give NaN, from the inputs on where those are floats. Five more have their loss times 1,000."""

    def __init__(self, workload, seed, lr):
        super().__init__(workload, seed, lr)
        steps = random.Random(seed).sample(range(workload.steps), 10)
        self.faults = dict.fromkeys(steps[:5], math.nan) | dict.fromkeys(steps[5:], 1000.0)

    def training_step(self, batch):
        (inputs, targets), fault = batch, self.faults.get(self.global_step, 1.0)
        if math.isnan(fault) and inputs.is_floating_point():
            return self.loss_of((inputs * fault, targets))
        return self.loss_of(batch) * fault


def run(workload, seed, peak, *callbacks, task=Task, validations=1):
    trainer = workload.trainer(*callbacks, validations=validations)
    try:
        trainer.fit(task(workload, seed, peak), *workload.loaders(seed))
    except RuntimeError as error:
        if "max_rewinds" not in str(error):
            raise
    return trainer


def counts(trainer):
    return [int(trainer.callback_metrics[key]) for key in ("skipped_updates", "rewinds")]


def row(workload, seed, *cells):
    print("|", " | ".join(map(str, (f"{workload.name}, {workload.optimizer}", seed, *cells))), "|", flush=True)


def faults():
    print("| Workload | Seed | Over the clean loss, with it | Skips, rewinds | Without it |")
    within = []
    for workload, seed in CASES:
        peak, clean = reference.best(workload, seed)
        guarded = run(workload, seed, peak, rule(), DivergenceRecovery(), task=Faulty)
        bare = run(workload, seed, peak, rule(), StopAtNaN(), task=Faulty)
        excess = [final_loss(each) / clean - 1 for each in (guarded, bare)]
        row(workload, seed, f"{excess[0]:+.1%}", counts(guarded), f"{excess[1]:+.1%}")
        within.append([each <= 0.02 for each in excess])
    print("Within 2%: {} with it and {} without, of {}".format(*map(sum, zip(*within, strict=True)), len(CASES)))


def peaks():
    """A run has blown up if it ends not finite, or nearer to the untrained loss than to the best."""
    print("| Workload | Seed | Times the best peak | Over the best loss, without it | With it | Skips, rewinds |")
    results = {"blew up": [], "only ended over 10% worse": []}
    for workload, seed in CASES:
        peak, best = reference.best(workload, seed)
        (untrained,) = workload.trainer().validate(Task(workload, seed, peak), workload.loaders(seed)[1], verbose=False)
        for times in (2, 4, 8):
            # Not from the reference table: so near a blow-up, another processor's rounding changes the outcome.
            bare = reference.measure(workload, seed, times * peak)
            if bare > 1.1 * best or bare > (best + untrained["val_loss"]) / 2:
                kind = "blew up" if bare > (best + untrained["val_loss"]) / 2 else "only ended over 10% worse"
                guarded = run(workload, seed, times * peak, rule(), DivergenceRecovery())
                excess = final_loss(guarded) / best - 1
                row(workload, seed, times, f"{bare / best - 1:+.1%} ({kind})", f"{excess:+.1%}", counts(guarded))
                results[kind].append(excess <= 0.1)
    for kind, saved in results.items():
        print(f"Of {len(saved)} runs that {kind}, {sum(saved)} end within 10% of the best")


def clean():
    print("| Workload | Seed | Skips and rewinds at the best peak | At half | With restarts | Same weights |")
    for workload, seed in CASES:
        peak, _ = reference.best(workload, seed)
        restarts = ScheduleCallback(CosineRestarts("25%", warmup="5%"))
        plans = (peak, rule()), (peak / 2, rule()), (peak, restarts)
        found = [counts(run(workload, seed, *plan, DivergenceRecovery())) for plan in plans]
        models = [
            run(workload, seed, peak, rule(), *more).lightning_module.state_dict().values()
            for more in ([], [DivergenceRecovery(skip_outliers=False)])
        ]
        row(workload, seed, *found, all(map(torch.equal, *models)))


class Stopwatch(Callback):
    def on_train_start(self, *_):
        self.began = time.perf_counter()

    def on_train_end(self, *_):
        self.seconds = time.perf_counter() - self.began


def speed():
    """On the examples' character transformer. So short a run takes a snapshot as often as there can be one."""
    workload, ratios = WORKLOADS["transformer"], []
    for _ in range(15):
        seconds = []
        for more in ([], [DivergenceRecovery()]):
            trainer = workload.trainer(rule(), watch := Stopwatch(), *more)
            trainer.fit_loop.epoch_loop.max_steps = 96
            trainer.fit(example.CharTransformer(0), range(10**6))
            seconds.append(watch.seconds)
        ratios.append(seconds[1] / seconds[0])
    print(f"Time per step: {statistics.median(ratios):.3f}x of {1000 * seconds[0] / 96:.1f} ms, the median of 15 pairs")


def restore_best():
    print("| Workload | Seed | Cuts | Final loss with restore_best, over that without |")
    changes = []
    for workload, seed in [*CASES, *((WORKLOADS["diabetes"], seed) for seed in SEEDS)]:
        peak, losses = workload.usual_rates[1] if workload.name == "diabetes" else reference.best(workload, seed)[0], []
        for restore in (False, True):
            plan = ScheduleCallback(
                Constant(warmup="5%"), plateau=Plateau(factor=0.5, patience=1, restore_best=restore)
            )
            losses.append(final_loss(run(workload, seed, peak, plan, validations=32)))
        changes.append(losses[1] / losses[0] - 1)
        row(workload, seed, sum(event["kind"] == "plateau_cut" for event in plan.events), f"{changes[-1]:+.1%}")
    print(f"Median, without the diabetes data: {statistics.median(changes[: len(CASES)]):+.1%}")


if __name__ == "__main__":
    set_up()
    parts = {part.__name__: part for part in (faults, peaks, clean, speed, restore_best)}
    for name in sys.argv[1:] or parts:
        parts[name]()
