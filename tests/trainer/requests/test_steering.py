import os
from pathlib import Path

import fsspec
import pytest

from lightning_lr import Constant, Linear, ScheduleCallback
from tests.harness import at_step, checkpoint_at, close, rates, save_at, told

TENTHS = [1 - t / 10 for t in range(10)]


def scaling(callback, step, *factors, **options):
    return at_step(step, lambda _: [callback.set_scale(factor, **options) for factor in factors])


def writing(step, text, path="scale.txt"):
    def write(_):
        with fsspec.open(path, "w") as file:
            file.write(text)

    return at_step(step, write)


@pytest.mark.parametrize("factors", [[0.5], [0.5, 0.5], [3, 0.5]])
@pytest.mark.parametrize("place", [1, -1])
def test_the_scale_is_a_state_that_holds_from_the_next_update(factors, place):
    callback = ScheduleCallback(Linear())
    seen = rates(*[callback, scaling(callback, 4, *factors)][::place], scaling(callback, 7, 1), max_steps=10)
    assert seen == close([*TENTHS[:4], 0.3, 0.25, 0.2, *TENTHS[7:]])
    assert [event["step"] for event in callback.events if event["kind"] == "scale_set"] == [4, 7]


def test_a_ramp_is_linear_and_is_saved():
    callback = ScheduleCallback(Constant())
    path = checkpoint_at(4, callback, scaling(callback, 2, 3, over=4), max_steps=8)
    assert rates(ScheduleCallback(Constant()), ckpt=path, max_steps=8) == [2, 2.5, 3, 3]


def test_a_request_just_before_a_save_is_kept():
    callback = ScheduleCallback(Constant())
    rates(callback, scaling(callback, 2, 0.5), save_at(2), max_steps=4)
    assert rates(ScheduleCallback(Constant()), ckpt="saved.ckpt", max_steps=4) == [0.5, 0.5]


@pytest.mark.parametrize("factor", [0, -1, float("nan"), float("inf"), "half", None])
def test_a_scale_is_a_positive_finite_number(factor):
    callback = ScheduleCallback(Constant())
    with pytest.raises((ValueError, TypeError), match=r"factor|scale"):
        rates(callback, scaling(callback, 1, factor), max_steps=2)


@pytest.mark.parametrize("path", ["scale.txt", "memory://steering/scale.txt"])
@pytest.mark.parametrize("text", ["0.5\n", "5e-1", " .5\r\n"])
def test_a_file_sets_the_scale_within_ten_batches(path, text):
    writing(0, "", path).on_train_batch_end(type("Start", (), {"global_step": 0}))
    callback = ScheduleCallback(Constant(), scale_file=path)
    assert rates(callback, writing(3, text, path), max_steps=12) == [1] * 10 + [0.5] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "factor"), [("0.5\r\n", 0.5), ("x50\n", 50), ("X 3e-4", 3e-4), ("20x", 20), ("010", 10), ("2 # Why.", 2)]
)
def test_a_factor_as_people_save_it(text, factor, encoding):
    write = at_step(3, lambda _: Path("scale.txt").write_bytes(text.encode(encoding)))
    assert rates(ScheduleCallback(scale_file="scale.txt"), write, max_steps=11) == [1] * 10 + [factor]


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        *((text, "such as 0.5") for text in ["fast", "0", "-1", "nan", "0.5 0.25", "!!python/name:id", "[" * 200]),
        ("1" * 999, "longer than 200 bytes"),
        ("3e-4", "write x3e-4"),
        ("50", "write x50"),
    ],
)
def test_other_text_is_one_warning(text, remedy):
    with pytest.warns(UserWarning, match=remedy) as caught:
        seen = rates(ScheduleCallback(scale_file="scale.txt"), writing(3, "0.5"), writing(13, text), max_steps=35)
    assert (seen, len(told(caught))) == ([1] * 10 + [0.5] * 25, 1)


def test_an_emptied_or_removed_file_changes_nothing():
    callback, remove = ScheduleCallback(Constant(), scale_file="scale.txt"), lambda _: Path("scale.txt").unlink()
    assert rates(callback, writing(3, "0.5"), writing(13, ""), at_step(23, remove), max_steps=35)[10:] == [0.5] * 25
    assert [event["kind"] for event in callback.events].count("scale_set") == 1


def test_the_file_of_an_earlier_run_is_ignored_until_it_is_written_again(said):
    def run(*callbacks, **options):
        return rates(ScheduleCallback(scale_file="scale.txt"), *callbacks, max_steps=12, **options)

    Path("scale.txt").write_text("0.1\n")
    os.utime("scale.txt", (0, 0))
    assert run(save_at(5)) == [1] * 12
    assert any("from before this run" in line for line in said)
    assert run(ckpt="saved.ckpt") == [1] * 7
    assert run(writing(3, "0.1\n")) == [1] * 10 + [0.1] * 2
    assert run(ckpt="saved.ckpt") == [0.1] * 7


@pytest.mark.parametrize("key", ["lr", "lr_scale"])
def test_other_ways_to_steer_are_pointed_to_set_scale(key):
    meddler = at_step(2, lambda trainer: trainer.optimizers[0].param_groups[0].update({key: 0.5}))
    with pytest.warns(UserWarning, match="set_scale"):
        assert rates(meddler, ScheduleCallback(Constant()), max_steps=8) == [1] * 8
