"""The random mixtures of all features give the same events and weights on the second device as on the CPU."""

import contextlib
import dataclasses
import os
import random
import warnings
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn

from tests.fuzz import mixture
from tests.second_device import device, ranks, trainers

CASES = int(os.environ.get("FUZZ_CASES", "24"))
COUNT = 201  # Of one batch. In 16 bits, the sum of three is wrong.


@dataclasses.dataclass
class Extra:
    on_device: list
    on_host: torch.Tensor


def draw(seed, world_size):
    case, generator = mixture.draw(seed), random.Random(-seed)
    case |= {name: generator.random() < 0.6 for name in ("dropout", "metric_object", "scalar", "extra_state")}
    case["dropout"] &= world_size == 1
    if case["budget"] and generator.random() < 0.6:  # Counts on a device are exact only if all are equal.
        dtype = generator.choice([torch.bfloat16, torch.float16, torch.uint8])
        batches = len(case["sizes"]) * 4
        case |= {"count": lambda batch: batch.new_full((), COUNT, dtype=dtype)}
        case |= {"total": batches * COUNT * world_size, "cooldown": 4 * COUNT * world_size}
    return case


class Model(mixture.Model):
    """It has what only a device shows."""

    def __init__(self, case, trace):
        super().__init__(case, trace)
        self.float()
        self.weights.append(torch.ones(() if case["scalar"] else 1))
        self.norm = nn.BatchNorm1d(2, affine=False)
        self.norm.num_batches_tracked = torch.zeros(())  # torch cannot average integers on such a device.
        self.mean = torchmetrics.MeanMetric()
        self.extra = Extra([torch.zeros(2)], torch.zeros(2))

    def get_extra_state(self):
        return self.extra if self.case["extra_state"] else None

    def set_extra_state(self, state):
        self.extra = state or self.extra

    def on_fit_start(self):
        self.extra.on_device = [each.to(self.device) for each in self.extra.on_device]

    def training_step(self, batch, batch_idx):
        inputs = torch.arange(8.0, device=self.device).view(4, 2) * (1 + self.global_rank)
        inputs = nn.functional.dropout(inputs, training=self.case["dropout"])
        total = sum(self.extra.on_device) + inputs[0]
        self.extra = Extra([total] if batch_idx % 2 else [total, inputs[1]], self.extra.on_host + torch.ones(2))
        return super().training_step(batch, batch_idx) + self.weights[-1].sum() * self.norm(inputs)[0, 0]

    def validation_step(self, batch, batch_idx):
        nn.functional.dropout(batch.float(), training=self.case["dropout"])
        self.mean.update(torch.tensor(self.metric(self), device=self.device))
        self.log("val_loss", self.mean if self.case["metric_object"] else self.metric(self), batch_size=1)
        self.log("val_acc", -self.metric(self), batch_size=1)


def outcome(run):
    model = run.model
    tensors = [*model.parameters(), *model.buffers(), *model.extra.on_device, model.extra.on_host]
    return [rule.events for rule in run.rules], run.rates, [x for each in tensors for x in each.flatten().tolist()]


def assert_alike(on_device, on_cpu):
    for (*exact, weights), (*expected, cpu_weights) in zip(on_device, on_cpu, strict=True):
        assert exact == expected
        assert weights == pytest.approx(cpu_weights, rel=1e-5, abs=1e-5)  # torch averages with other kernels there.


def fresh_and_resumed(case, folder, run_all):
    Path(folder, "files").mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        stack.enter_context(warnings.catch_warnings())  # Threads leave the filters in disorder.
        stack.enter_context(torch.serialization.safe_globals([Extra]))
        torch.manual_seed(0)
        runs = run_all(lambda rank, hardware: mixture.Run(case, None, Model, **hardware))
        outcomes = list(map(outcome, runs))
        if runs[0].saved is not None:
            mixture.go_back_to_saved_files()
            outcomes += map(outcome, run_all(lambda rank, hardware: mixture.Run(case, runs[rank], Model, **hardware)))
    return outcomes


@pytest.mark.parametrize("seed", range(CASES))
def test_on_one_rank(seed):
    case = draw(seed, 1)
    with device.watch(refuse_float64=True):
        on_device = fresh_and_resumed(case, "device", lambda run: [run(0, trainers.options())])
    assert_alike(on_device, fresh_and_resumed(case, "cpu", lambda run: [run(0, {})]))


# Case 1027 resumes a budget whose estimate had run ahead of the real count.
@pytest.mark.parametrize("seed", sorted({*range(1000, 1000 + CASES // 3), 1027}))
def test_on_two_ranks(seed):
    case, whole = draw(seed, 2), {"use_distributed_sampler": False}

    def on_device(run):
        return ranks.on_ranks(2, lambda rank: run(rank, trainers.options(ddp={}) | whole))

    def on_cpu(run):
        return ranks.on_ranks(2, lambda rank: run(rank, trainers.on_cpu_ranks() | whole), backend="gloo")

    with device.watch(refuse_float64=True):
        found = fresh_and_resumed(case, "device", on_device)
    assert_alike(found, fresh_and_resumed(case, "cpu", on_cpu))
