"""The programs that wrote the frozen pickles in tests/data/version_*/pickles/, and that continue them.

`python -m tests.frozen.pickles FOLDER` writes the pickles that a folder lacks. It never replaces a file, and it leaves
out the cases that the installed release cannot build.
"""

import json
import pickle
import sys
import warnings
from functools import partial
from pathlib import Path

import torch

import lightning_lr as lr
from lightning_lr.compat import detectron, fairseq, paddle, timm, transformers
from tests.harness import Toy, fit, plain_optimizer, used

HALVING = lr.Plateau(factor=0.5, patience=0)
SAVED_AT, END = 9, 16


def harmonic(step, total):
    return 1 / (1 + step)


class Thirds(lr.Schedule):
    def factor(self, step, total):
        return 3.0**-step


class PaddleSteps(paddle.LearningRateDecay):
    def step(self):
        return 0.6 / self.step_num


class Counting(transformers.WarmupLinearSchedule):
    """A user's subclass with an attribute of its own."""

    def __init__(self, optimizer):
        super().__init__(optimizer, warmup_steps=2, t_total=END)
        self.note = "mine"


class Mixed(lr.ScheduleMixin, Toy):
    def __init__(self):
        super().__init__({"a": 1.0, "b": 0.1})
        self.schedule, self.plateau = lr.Cosine(warmup=2), HALVING


class Holding(lr.ScheduleMixin, Toy):
    """A module that keeps its rule in an attribute."""

    def __init__(self):
        super().__init__({"a": 1.0, "b": 0.1})
        self.rule = lr.ScheduleCallback(lr.Linear(warmup=2), groups="b")

    def configure_schedules(self):
        return self.rule


def scheduled(schedule, **options):
    return lambda optimizer: lr.ScheduledLR(optimizer, schedule(), total_steps=END, steps_per_epoch=4, **options)


def changed(on_change):
    """A scheduler that has loaded the state of another plan."""

    def build(optimizer):
        earlier = lr.ScheduledLR(plain_optimizer(1.0, 0.1), lr.Linear(), total_steps=8)
        earlier.step(4)
        scheduler = lr.ScheduledLR(optimizer, lr.Cosine(warmup=12), total_steps=24, on_change=on_change)
        scheduler.load_state_dict(earlier.state_dict())
        return scheduler

    return build


def cooled_and_scaled(optimizer):
    scheduler = lr.ScheduledLR(optimizer, lr.Linear(), total_steps=END, cooldown=lr.Cooldown(14))
    scheduler.set_scale(0.5, over=12)
    scheduler.start_cooldown()
    return scheduler


def with_late_group(optimizer):
    scheduler = lr.ScheduledLR(optimizer, lr.Linear(), total_steps=END)
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.5})
    return scheduler


def with_new_arguments(optimizer):
    scheduler = detectron.WarmupExponentialLR(optimizer, gamma=0.9)
    scheduler.gamma, scheduler.base_lrs = 0.8, [2.0, 0.5]
    return scheduler


def with_momentum(optimizer):
    for group in optimizer.param_groups:
        group["momentum"] = 0.9
    return lr.ScheduledLR(optimizer, lr.Linear(), total_steps=END, hyperparameter="momentum", groups=1)


def with_tensor_rates(optimizer):
    for group in optimizer.param_groups:
        group["lr"] = torch.tensor(group["lr"], dtype=torch.float64)
    return lr.ScheduledLR(optimizer, lr.Linear(), total_steps=END)


def in_a_sequence(optimizer):
    parts = [lr.ScheduledLR(optimizer, lr.Constant(warmup=12)), lr.ScheduledLR(optimizer, lr.Linear(length=4))]
    return torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [12])


def every_curve():
    """One chain through all of the catalogue, since a released pickle names the class of each curve."""
    own_length = [lr.Constant, lr.Linear, lr.Cosine, lr.Polynomial, lr.WSD, lr.OneCycle]
    with_argument = [
        (lr.Exponential, 0.9),
        (lr.InversePower, 0.5),
        (partial(lr.CosineRestarts, peak_decay=0.5), 2),
        (partial(lr.Cyclic, peak_decay=0.5), 1),
        (lr.MultiStep, [1]),
        (partial(lr.Step, 0.5), "1ep"),
        (lr.Piecewise, {0: 1.0, 2: 0.5}),
        (lr.Noisy, lr.Constant()),
    ]
    parts = [cls(length=4) for cls in own_length] + [cls(argument, length=4) for cls, argument in with_argument]
    shapes = ("linear", "constant", "cosine", "exponential")
    parts += [lr.InverseSqrt(warmup=2, warmup_shape=shape, start_factor=0.1, length=4) for shape in shapes]
    return lr.Chain([*parts, lr.Repeat(lr.Linear(), 2, length=4), lr.Cosine(length=4, end_value=0.01) * lr.Constant()])


def later_curves():
    floored = lr.Exponential(0.5, min_factor=0.1, warmup=2, warmup_shape="log", length=12)
    return lr.Chain([floored, lr.Linear()], continuous=True)


FAIRSEQ = fairseq.ReduceLROnPlateauLRScheduleConfig([0.5], lr_shrink=0.5, warmup_updates=2)
SCHEDULERS = {
    "plateau": scheduled(partial(lr.Cosine, warmup=2), plateau=HALVING),
    "every_curve": lambda optimizer: lr.ScheduledLR(optimizer, every_curve(), total_steps=80, steps_per_epoch=4),
    "function": scheduled(partial(lr.Function, harmonic)),
    "subclass": scheduled(Thirds),
    "paddle": scheduled(partial(PaddleSteps, begin=1)),
    "smoothed": changed("smooth"),
    "kept": changed("keep"),
    "late_group": with_late_group,
    "momentum": with_momentum,
    "tensor_rates": with_tensor_rates,
    "sequence": in_a_sequence,
    "drop_in_subclass": Counting,
    "detectron_multistep": partial(detectron.WarmupMultiStepLR, milestones=[5, 12]),
    "detectron_exponential": partial(detectron.WarmupExponentialLR, gamma=0.9),
    "detectron_cosine": partial(detectron.WarmupCosineAnnealingLR, max_iters=END, delay_iters=4, eta_min_lr=0.01),
    "transformers_constant": transformers.ConstantLRSchedule,
    "transformers_warmup": partial(transformers.WarmupConstantSchedule, warmup_steps=12),
    "transformers_cosine": partial(transformers.WarmupCosineSchedule, warmup_steps=2, t_total=END),
    "transformers_restarts": partial(
        transformers.WarmupCosineWithHardRestartsSchedule, warmup_steps=2, t_total=END, cycles=2
    ),
    "timm": partial(timm.CosineLRScheduler, t_initial=4, t_mul=2, warmup_t=2, noise_range_t=11, t_in_epochs=False),
    "fairseq": partial(fairseq.ReduceLROnPlateauLRSchedule, FAIRSEQ),
}
FOR_A_TRAINER = {
    "callback": lambda: [lr.ScheduleCallback(lr.Linear(warmup=2), plateau=HALVING, groups="b")],
    "callback_with_drop_in": lambda: [lr.ScheduleCallback(SCHEDULERS["fairseq"], plateau=lr.Plateau())],
    "mixin": lambda: [Mixed()],
    "mixin_with_rule": lambda: [Holding()],
}
if hasattr(lr, "Budget"):  # From 0.2.0 on.
    SCHEDULERS |= {
        "later_curves": scheduled(later_curves),
        "fractional_warmup": partial(detectron.WarmupMultiStepLR, milestones=[12], warmup_epochs=2.5),
        "restarted": changed("restart"),
        "cooled_and_scaled": cooled_and_scaled,
        "new_arguments": with_new_arguments,
        "plateau_window": scheduled(lr.Constant, plateau=lr.Plateau(factor=0.5, patience=0, window=3, max_cuts=2)),
    }
    FOR_A_TRAINER["recovery"] = lambda: [
        lr.ScheduleCallback(lr.Linear(), budget="12 samples", peak=0.5),
        lr.DivergenceRecovery(0.25, max_rewinds=3),
    ]
if hasattr(lr, "AutoPeak"):  # From 0.3.0 on.
    FOR_A_TRAINER |= {
        "auto_peak": lambda: [lr.ScheduleCallback(lr.Linear(), peak=lr.AutoPeak("val_loss", "min", cost=2))],
        "recovery_options": lambda: [
            lr.ScheduleCallback(lr.Linear()),
            lr.DivergenceRecovery(rewind_on_loss=False, save_bad_steps="bad"),
        ],
        "steered": lambda: [
            lr.ScheduleCallback(
                lr.Linear(), cooldown=lr.Cooldown(2, trigger_file="stop"), scale_file="scale", on_change="smooth"
            )
        ],
        "torch_scheduler": lambda: [
            lr.ScheduleCallback(partial(torch.optim.lr_scheduler.StepLR, step_size=1), interval="epoch")
        ],
        "torch_plateau": lambda: [
            lr.ScheduleCallback(partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0), plateau=lr.Plateau())
        ],
    }
if hasattr(lr, "AutoLR"):  # From 0.4.0 on.
    FOR_A_TRAINER |= {
        "auto_lr": lambda: [lr.AutoLR(peak=0.5, recovery=False)],
        "auto_lr_with_bounds": lambda: [lr.AutoLR(lr.AutoPeak(cost=2, low=0.01, high=0.25))],
    }


def drive(scheduler, steps):
    """The rates and momenta in a plain loop, with a flat metric every fourth step."""
    values = []
    for step in steps:
        values += [float(group[key]) for group in scheduler.optimizer.param_groups for key in ("lr", "momentum")]
        scheduler.optimizer.step()
        if hasattr(scheduler, "step_update"):
            scheduler.step_update(step + 1)
        else:
            scheduler.step()
        if step % 4 == 3 and isinstance(scheduler, fairseq.ReduceLROnPlateauLRSchedule):
            scheduler.step(step // 4, 1.0)
        elif step % 4 == 3 and scheduler.state_dict().get("plateau"):
            scheduler.observe(1.0)
    return values


def build(name):
    """The object of a case, after it has been used."""
    if name in FOR_A_TRAINER:
        go_on(name, parts := FOR_A_TRAINER[name]())
        return parts
    drive(scheduler := SCHEDULERS[name](plain_optimizer(1.0, 0.1)), range(SAVED_AT))
    return scheduler


def go_on(name, thing):
    """What a scheduler does next, or what a new fit does with those callbacks or that module."""
    if name in SCHEDULERS:
        values = drive(thing, range(SAVED_AT, 80 if name == "every_curve" else END))
        return {"values": values, "events": [[event["kind"], event["step"]] for event in getattr(thing, "events", [])]}
    model, callbacks = (thing[0], []) if isinstance(thing[0], Toy) else (Toy({"a": 1.0, "b": 0.1}), thing)
    (optimizer,) = fit(*callbacks, model=model, max_epochs=4).optimizers
    return {"values": used(optimizer, 0) + used(optimizer, 1), "events": []}


def load(path):
    return torch.load(path, weights_only=False) if path.suffix == ".pt" else pickle.loads(path.read_bytes())


def freeze(folder):
    """`torch.save` and `pickle` use different protocols, under which a schedule is saved differently."""
    record = folder / "expected.json"
    expected = json.loads(record.read_text()) if record.exists() else {}
    for name in [name for name in (*SCHEDULERS, *FOR_A_TRAINER) if name not in expected]:
        thing = build(name)
        torch.save(thing, folder / f"{name}.pt")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
        expected[name] = go_on(name, thing)
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in expected.items())
    record.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from tests.frozen import pickles  # Classes are saved under their module's name, which must not be __main__.

    warnings.simplefilter("ignore")
    pickles.freeze(Path(sys.argv[1]))
