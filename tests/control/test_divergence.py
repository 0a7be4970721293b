import math
import random

import pytest

from lightning_lr.control.divergence import WINDOW, DivergenceDetector


def troubles(losses, rates=lambda step: 1.0):
    watch, found = DivergenceDetector(), []
    for step, loss in enumerate(losses):
        watch.set_rates([rates(step)])
        if watch.count(loss, skipped=False):
            found.append(step)
            watch.rewind_to(0)
        elif watch.steps_in_window == WINDOW:
            watch.close_window(step)
    return found


@pytest.mark.parametrize("noise", [lambda draw: draw.gauss(0, 1), lambda draw: draw.lognormvariate(0, 1)])
@pytest.mark.slow
def test_long_noise_is_no_divergence(noise):
    draw = random.Random(0)
    assert troubles(noise(draw) + 5 * math.exp(-step / 100) for step in range(30_000)) == []


def test_a_loss_that_swings_ever_wider_is_one():
    assert troubles([1.0] * 64 + [1.0, 3.0] * 6) == [75]


def test_a_loss_may_follow_a_rate_that_rises_slowly():
    def rising(step):
        return 1.02**step

    losses = [1 + step / 300 for step in range(200)]
    assert troubles(losses, rising) == []
    assert troubles(losses) != []


def test_the_state_is_saved_whole():
    watch, draw = DivergenceDetector(), random.Random(0)
    for step in range(40):
        watch.is_outlier(1, draw.random())
        watch.count(draw.gauss(0, 1), skipped=step > 37)
        if watch.steps_in_window == WINDOW:
            watch.close_window(step)
    watch.tolerated, watch.on_probation, watch.rates = -1.0, True, [0.5]
    assert DivergenceDetector.from_dict(watch.to_dict()) == watch
