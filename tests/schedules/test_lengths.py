import numpy
import pytest

from lightning_lr import Constant, Cosine, Linear


def warmup_steps(length):
    return Constant(warmup=length).values(20_000, steps_per_epoch=10).index(1.0)


@pytest.mark.parametrize(
    ("steps", "spellings"),
    [
        (500, [500, 500.0, "500", " 500 ", "500.0", "500 steps", "500steps", "5e2", numpy.int64(500)]),
        (10_000, [1e4, "1e4", "1E4", "10_000", "50%", 0.5]),
        (20, ["2ep", "2 Epochs", "2 epoch", "2.0EP"]),
        (5, ["0.5ep", ".5 epochs"]),
        (1000, ["5%", " 5 % ", "5\N{NO-BREAK SPACE}%", 0.05, "0.05", numpy.float32(0.05)]),
        (1, [1, "1", "1 step", "0.003%"]),
        (0, [0, 0.0, "0%", "0ep", "0.002%"]),
    ],
)
def test_spellings(steps, spellings):
    assert [warmup_steps(spelling) for spelling in spellings] == [steps] * len(spellings)


@pytest.mark.parametrize(
    "length",
    [
        -1,
        "-5%",
        float("nan"),
        float("inf"),
        2.5,
        "2.5 steps",
        True,
        "150%",
        "banana",
        "",
        "1,000",
        [5],
        "5m",
        "1B",
        "10ms",
        "1.5 tokens",
    ]
    + [pytest.param(huge, id="huge") for huge in (10**16, 10**5000, "9" * 10**6, "1e999")],
)
def test_bad_lengths_are_refused_by_name(length):
    with pytest.raises(ValueError, match="warmup="):
        Cosine(warmup=length)
    with pytest.raises(ValueError, match="length="):
        Cosine(length=length)


@pytest.mark.parametrize("one", [1.0, "1.0"])
def test_one_point_zero_is_ambiguous(one):
    with pytest.raises(ValueError, match=r'ambiguous: write 1 .* "100%"'):
        Cosine(warmup=one)


def test_spellings_of_one_length_are_equal():
    assert Linear(warmup=0.07, length="1e3") == Linear(warmup=" 7 %", length=1000)


def test_epochs_need_their_size():
    with pytest.raises(ValueError, match="steps_per_epoch"):
        Cosine(warmup="1ep").values(10)
