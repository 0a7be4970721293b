"""Batches as users have them. A budget of four batches must give four updates, or ask for `count=`."""

import dataclasses
import types

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_lr import Linear, ScheduleCallback
from tests.harness import FALL, rates

IMAGE, IDS = torch.zeros(3, 4, 4), torch.ones(2, 4, dtype=torch.long)


@dataclasses.dataclass(slots=True)
class Slotted:
    input_ids: torch.Tensor


def repeated(batch):
    return DataLoader([None] * 20, batch_size=None, collate_fn=lambda _: batch)


def collated(sample, collate, size=8):
    return DataLoader([sample] * size * 20, batch_size=size, collate_fn=collate)


def unzipped(samples):
    return tuple(zip(*samples, strict=True))


def seen(batches, budget):
    return rates(ScheduleCallback(Linear(), budget=budget), batches=batches, max_epochs=-1)


@pytest.mark.parametrize(
    ("batches", "what"),
    [
        (collated(IMAGE, list), "the length of batch"),
        (repeated([IMAGE] * 8), "the length of batch"),
        (collated((IMAGE, {"boxes": torch.zeros(5, 4)}), unzipped), "the length of batch[0]"),
        (collated((IMAGE, 1), None), "the length of batch[0]"),
        (collated(torch.zeros(5), lambda samples: (torch.stack(samples).T, torch.zeros(8))), "the length of batch[1]"),
        (repeated({"text": ["some words"] * 8}), "the length of batch['text']"),
        (repeated(types.SimpleNamespace(x=torch.zeros(20, 3), num_graphs=8)), "batch.num_graphs"),
        (
            CombinedLoader({"a": collated(IMAGE, None, 2), "b": collated(IMAGE, None, 6)}),
            "the length of batch['a'] plus the length of batch['b']",
        ),
    ],
)
def test_samples(batches, what, said):
    assert seen(batches, "32 samples") == FALL
    assert f"lightning_lr: The first batch counts as 8 samples, which is {what}." in said


@pytest.mark.parametrize(
    "batches",
    [
        repeated(Slotted(IDS)),
        repeated(types.SimpleNamespace(labels=IDS[0], input_ids=IDS)),
        repeated({"input_ids": IDS, "attention_mask": torch.ones(2, 1, 4, 4)}),
        collated(IDS[0], list, 2),
        CombinedLoader([repeated(IDS[:1]), repeated(IDS[:1])]),
    ],
)
def test_tokens(batches):
    assert seen(batches, "32 tokens") == FALL


@pytest.mark.parametrize("batch", [(torch.zeros(20, 3), torch.zeros(5)), [torch.zeros(7)] * 8, {"name": None}])
def test_a_size_that_is_not_plain_is_not_guessed(batch):
    with pytest.raises(ValueError, match="count=function"):
        seen(repeated(batch), "32 samples")


@pytest.mark.parametrize("amount", ["1.000 tokens", "12.500 samples"])
def test_a_dot_that_may_mark_thousands_is_refused(amount):
    with pytest.raises(ValueError, match="ambiguous"):
        ScheduleCallback(budget=amount)


def test_a_dot_before_a_multiple_is_a_decimal_point():
    assert seen(repeated(torch.zeros(375)), "1.500k samples") == FALL
