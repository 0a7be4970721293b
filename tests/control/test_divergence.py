import math
import random

import pytest

from lightning_lr.control.damage import Comparison, has_lost_its_progress
from lightning_lr.control.divergence import DivergenceDetector, Rise

INF = math.inf


def suspicions(losses):
    """The steps at which a replay would run, if each one cleared the weights."""
    detector, found = DivergenceDetector(), []
    for step, loss in enumerate(losses):
        detector.count_loss(loss)
        if detector.suspects_loss:
            found.append(step)
            detector.clear()
    return found


@pytest.mark.parametrize("noise", [lambda draw: draw.gauss(0, 1), lambda draw: draw.lognormvariate(0, 1)])
def test_long_noise_costs_few_replays(noise):
    draw = random.Random(0)
    assert len(suspicions(noise(draw) + 5 * math.exp(-step / 100) for step in range(30_000))) < 150


def test_a_rise_must_be_a_third_of_the_progress_and_a_tenth_of_the_loss():
    assert suspicions([4.0] * 3 + [1.0] * 20 + [1.9] * 50) == []
    assert suspicions([4.0] * 3 + [1.0] * 20 + [2.1] * 5) == [27]
    assert suspicions([1.0] * 20 + [1.09] * 50) == []
    assert suspicions([-1.0] * 20 + [-0.85] * 5) == [24]


def test_a_level_is_accepted_after_three_checks_and_a_higher_one_is_checked_at_once():
    assert suspicions([1.0] * 20 + [2.0] * 200 + [5.0] * 4) == [23, 31, 39, 223]


def test_skips_in_a_row_are_checked_ever_less_often():
    assert [count for count in range(50) if DivergenceDetector(skips_in_a_row=count).suspects_skips] == [
        3,
        6,
        12,
        24,
        48,
    ]


@pytest.mark.parametrize(
    ("losses", "rates", "gives_up"),
    [([5, 6, 5, 4], [8, 4, 2, 1], True), ([5, 50, 5, 50], [8, 4, 2, 1], False), ([5, 6, 5, 4], [1, 1, 1, 1], False)],
)
def test_rises_are_alike_only_at_one_height_and_ever_lower_rates(losses, rates, gives_up):
    detector = DivergenceDetector()
    answers = [detector.comes_back_alike(Rise(20 * n, 20, losses[n], rates[n])) for n in range(4)]
    assert answers == [False, False, False, gives_up]


def test_the_state_survives_saving():
    detector = DivergenceDetector()
    for step in range(30):
        detector.count_loss(1 + step % 7)
        detector.norms_of(1).is_outlier(1 + step % 3)
    detector.clear()
    detector.comes_back_alike(Rise(30, 10, 5.0, 0.1))
    assert DivergenceDetector.from_dict(detector.to_dict()) == detector


def test_a_comparison_leaves_bad_batches_out():
    assert Comparison.of([3, 100, 5], [1, INF, 2]) == (4, 1.5, False)
    assert Comparison.of([INF, 1], [2, INF]) == (INF, 2, True)
    assert Comparison.of([INF], [INF]) is None


@pytest.mark.parametrize(
    ("present", "saved", "best_then", "leapt", "lost"),
    [
        (2.1, 1, 1, False, True),
        (1.9, 1, 1, False, False),
        (4.5, 3.9, 3.9, False, False),
        (12, 4, None, False, False),
        (12, 4, None, True, True),
        (41, 4, None, False, True),
    ],
)
def test_lost_progress_from_a_first_loss_of_4(present, saved, best_then, leapt, lost):
    assert has_lost_its_progress(Comparison(present, saved, False), 4, best_then, leapt) == lost


@pytest.mark.parametrize("seed", range(20))
def test_any_history_is_saved_whole_also_with_losses_of_zero(seed):
    draw, detector = random.Random(seed), DivergenceDetector()
    for _ in range(30):
        detector.count_loss(draw.choice([0.0, 0.0, -1.0, 2.0, INF]))
        assert DivergenceDetector.from_dict(detector.to_dict()) == detector
