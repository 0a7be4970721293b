"""What DivergenceRecovery and restore_best do for real runs. Name some of the parts to run only those."""

import itertools
import math
import random
import statistics
import sys
import time
from pathlib import Path

import awkward_runs
import blow_ups
import reference
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from workloads import SEEDS, SMOOTHED, WORKLOADS, Task, Workload, final_loss, mnist, perceptron, rule, set_up

from lightning_lr import Constant, CosineRestarts, DivergenceRecovery, Plateau, ScheduleCallback

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import cooldown_branches as example

NAMES = ("convolutional", "regression", "autoencoder", "transformer", "LSTM")
CASES = [(WORKLOADS[name], seed) for name in NAMES for seed in SEEDS]

# Without a normalisation, too high a peak kills its units, and the loss stays finite at the level of chance.
PLAIN_CLASSIFIER = Workload(
    "plain classifier",
    mnist,
    lambda: nn.Sequential(nn.Flatten(), perceptron(196, 128, 128, 10)),
    SMOOTHED,
    "SGD",
    1024,
)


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


class BadShard(Faulty):
    def __init__(self, workload, seed, lr):
        super().__init__(workload, seed, lr)
        self.faults = dict.fromkeys(range(workload.steps // 3, workload.steps // 3 + 60), math.nan)


def leaving_out(faulty):
    """The same run without recovery, in which the bad batches make no update."""

    class LeavingOut(faulty):
        def training_step(self, batch):
            return None if self.global_step in self.faults else self.loss_of(batch)

    return LeavingOut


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


def awkward(kind, seed, *callbacks):
    """The final score, the weights, and the skips and rewinds. An error, or undone work, gives an infinite score."""
    model, plan = kind(seed), ScheduleCallback(kind.schedule)
    trainer = Trainer(max_epochs=1, callbacks=[plan, *callbacks], accelerator="cpu", barebones=True)
    try:
        trainer.fit(model, range(awkward_runs.STEPS))
    except (RuntimeError, ValueError):
        return math.inf, [], None
    kinds = [event["kind"] for event in plan.events]
    weights = [each.tolist() for each in model.state_dict().values()]
    score = awkward_runs.final_score(model) if model.kept_its_purpose() else math.inf
    return score, weights, (kinds.count("skip"), kinds.count("rewind"))


def compare_awkward(kinds, **options):
    print("| Run | Score over that without recovery, three seeds | Skips, rewinds |")
    harmed = errors = untouched = same = 0
    skips = []
    for kind in kinds:
        pairs = [(awkward(kind, seed), awkward(kind, seed, DivergenceRecovery(**options))) for seed in range(3)]
        excess = [guarded[0] / bare[0] - 1 for bare, guarded in pairs]
        print(f"| {kind.__name__} | {', '.join(f'{each:+.1%}' for each in excess)} | {[g[2] for _, g in pairs]} |")
        harmed += sum(each > 0.1 for each in excess)
        skips += [guarded[2][0] / awkward_runs.STEPS for _, guarded in pairs if guarded[2]]
        errors += sum(guarded[2] is None for _, guarded in pairs)
        untouched += sum(guarded[2] == (0, 0) for _, guarded in pairs)
        same += sum(guarded[2] == (0, 0) and guarded[1] == bare[1] for bare, guarded in pairs)
    print(f"Of {3 * len(kinds)} runs, {harmed} end over 10% worse, and {errors} in an error.", end=" ")
    print(f"Of {untouched} with no skip or rewind, {same} have the same weights bit for bit.")
    print(f"Updates skipped: {statistics.fmean(skips):.3%}, and in one run at most {max(skips):.2%}.", flush=True)


def healthy_tuned_on():
    compare_awkward(awkward_runs.TUNED_ON)


def healthy_held_out():
    compare_awkward(awkward_runs.HELD_OUT)


def faults():
    print("| Workload | Seed | Fault | Loss over that of a run that leaves the batches out | Skips, rewinds |")
    within = {Faulty: 0, BadShard: 0}
    for (workload, seed), task in itertools.product(CASES, within):
        peak, _ = reference.best(workload, seed)
        guarded = run(workload, seed, peak, rule(), DivergenceRecovery(), task=task)
        excess = final_loss(guarded) / final_loss(run(workload, seed, peak, rule(), task=leaving_out(task))) - 1
        row(workload, seed, task.__name__, f"{excess:+.1%}", counts(guarded))
        within[task] += excess <= 0.02 and not counts(guarded)[1]
    print("Within 2% and with no cut, of {}: {} scattered, {} in a row".format(len(CASES), *within.values()))


def peaks():
    """A run has blown up if it ends not finite, or nearer to the untrained loss than to the best."""
    print("| Workload | Seed | Times the best peak | Over the best loss, without it | With it | At half the best | |")
    results = []
    for workload, seed in [*CASES, *((PLAIN_CLASSIFIER, seed) for seed in SEEDS)]:
        peak, best = reference.best(workload, seed)
        at_half = reference.loss_at(workload, seed, peak / 2)
        (untrained,) = workload.trainer().validate(Task(workload, seed, peak), workload.loaders(seed)[1], verbose=False)
        for times in (2, 4, 8):
            # Not from the reference table: so near a blow-up, another processor's rounding changes the outcome.
            if (bare := reference.measure(workload, seed, times * peak)) > (best + untrained["val_loss"]) / 2:
                guarded = run(workload, seed, times * peak, rule(), DivergenceRecovery())
                loss = final_loss(guarded)
                row(workload, seed, times, *(f"{x / best - 1:+.1%}" for x in (bare, loss, at_half)), counts(guarded))
                results.append((loss <= 1.1 * best, loss <= max(1.1 * best, at_half)))
    near, either = map(sum, zip(*results, strict=True))
    print(f"Of {len(results)} runs that blow up, {near} end within 10% of the best, and {either} within 10%", end=" ")
    print("or no worse than a clean run at half the best peak")


def other_blow_ups():
    print("| Run | Loss over that of the run without the fault, three seeds | Without recovery | Skips, rewinds |")
    within = 0
    for kind in blow_ups.KINDS:
        runs = [
            (awkward(kind.healthy(), seed), awkward(kind, seed), awkward(kind, seed, DivergenceRecovery()))
            for seed in range(3)
        ]
        guarded, bare = ([f"{each[which][0] / each[0][0] - 1:+.1%}" for each in runs] for which in (2, 1))
        print(f"| {kind.__name__} | {', '.join(guarded)} | {', '.join(bare)} | {[each[2][2] for each in runs]} |")
        within += sum(each[2][0] <= 1.1 * each[0][0] for each in runs)
    print(f"Of {3 * len(blow_ups.KINDS)} runs, {within} end within 10%.", flush=True)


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


class ManySmall(LightningModule):
    """It has 500 small parameters and 500 buffers."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(250)))
        for layer, name in itertools.product(self.layers, ("first", "second")):
            layer.register_buffer(name, torch.ones(8))

    def training_step(self, batch):
        return self.layers(torch.ones(4, 8)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=True)


class Masked(awkward_runs.Digits):
    """It has twelve constant attention masks, of 48 MB together."""

    def build(self):
        super().build()
        for index in range(12):
            self.register_buffer(f"mask{index}", torch.ones(1024, 1024).tril())


def time_of_steps(make_model, steps):
    """The first steps of a run of 100,000."""
    ratios = []
    for _ in range(7):
        seconds = []
        for more in ([], [DivergenceRecovery()]):
            callbacks = [rule(total_steps=100_000), watch := Stopwatch(), *more]
            trainer = Trainer(max_steps=steps, callbacks=callbacks, accelerator="cpu", barebones=True)
            trainer.fit(make_model(), range(steps))
            seconds.append(watch.seconds)
        ratios.append(seconds[1] / seconds[0])
    print(
        f"Time per step: {statistics.median(ratios):.3f}x of {1000 * seconds[0] / steps:.1f} ms, the median of 7 pairs"
    )


def many_tensors():
    time_of_steps(ManySmall, 200)


def masks():
    time_of_steps(lambda: Masked(0), 2000)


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
    every = healthy_tuned_on, healthy_held_out, faults, peaks, other_blow_ups, clean
    every += speed, many_tensors, masks, restore_best
    parts = {part.__name__: part for part in every}
    for name in sys.argv[1:] or parts:
        parts[name]()
