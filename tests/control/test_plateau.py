import math

import pytest

from lightning_lr import Constant, Linear, Plateau, ScheduledLR
from tests.harness import close, current, plain_optimizer, reference


def after_each(metrics, **settings):
    optimizer = plain_optimizer(1.0)
    scheduler = ScheduledLR(optimizer, Constant(), plateau=Plateau(**{"factor": 0.5, "patience": 0, **settings}))
    return [scheduler.observe(metric) or current(optimizer)[0] for metric in metrics]


@reference("torch_plateau")
def test_torchs_rule_with_new_objects_at_every_reading(case):
    state = None
    for metric, expected in zip(case["metrics"], case["values"][1:], strict=True):
        optimizer = plain_optimizer(*case["base_lrs"])
        scheduler = ScheduledLR(optimizer, Constant(), plateau=Plateau(**case["args"]))
        if state:
            scheduler.load_state_dict(state)
        scheduler.observe(metric)
        assert current(optimizer) == close(expected)
        state = scheduler.state_dict()


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("metric", [-1.0, 0.0, 1.0])
def test_a_flat_metric_of_any_sign_is_a_plateau(metric, mode):
    assert after_each([metric] * 7, patience=2, mode=mode) == [1, 1, 1, 0.5, 0.5, 0.5, 0.25]


def test_nan_is_never_an_improvement():
    assert after_each([math.nan, 1.0, math.nan, -math.inf, 0.5]) == [0.5, 0.5, 0.25, 0.125, 0.125]


def test_min_lr_limits_cuts_and_does_not_lift_the_curve():
    optimizer = plain_optimizer(1.0)
    scheduler = ScheduledLR(optimizer, Linear(), total_steps=10, plateau=Plateau(patience=0, min_lr=0.3))
    for _ in range(4):
        scheduler.observe(1.0)
    assert current(optimizer) == [0.3]
    assert len(scheduler.events) == 1
    scheduler.step(9)
    assert current(optimizer) == close([0.1])


@pytest.mark.parametrize(
    "bad",
    [
        {"factor": 1},
        {"factor": 0},
        {"mode": "up"},
        {"patience": -1},
        {"patience": 1.5},
        {"monitor": ""},
        {"strict": "no"},
    ],
    ids=str,
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}="):
        Plateau(**bad)


def test_no_cut_is_reported_at_the_floor():
    scheduler = ScheduledLR(plain_optimizer(0.1), Constant(), plateau=Plateau(patience=0, min_lr=1e-3))
    for _ in range(6):
        scheduler.observe(1.0)
    assert [event["after"] for event in scheduler.events] == close([0.01, 0.001])
