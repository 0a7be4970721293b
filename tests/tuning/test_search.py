import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_lr.tuning import search
from lightning_lr.tuning.search import Result
from lightning_lr.tuning.trial import run_step


def walked(score, start=1.0):
    results = {}
    while len(results) < search.TRIALS and (peak := search.next_peak(results, start)) is not None:
        results[peak] = Result(score(peak))
    return results


@given(st.floats(-2, 2))
def test_a_valley_is_found_from_100_times_off(power):
    results = walked(lambda peak: 1 + (math.log10(peak) - power) ** 2)
    assert search.lowest_point(results) == pytest.approx(10**power)
    assert search.doubts(results) == []


@given(st.floats(-2, 2))
def test_it_stays_well_below_a_cliff(power):
    results = walked(lambda peak: 5 - math.log10(peak) if peak < 10**power else math.inf)
    assert 10**power / 8 < search.for_whole_run(results, 32, overfits=False) < 10**power / 2


def test_it_leaves_a_region_where_nothing_is_learnt_downwards():
    results = {peak: Result(score, has_learnt=False) for peak, score in ((0.25, 2.32), (1, 2.31), (4, 2.33))}
    assert search.next_peak(results, 1) == 0.25 / 8


@pytest.mark.parametrize(
    ("scores", "doubts"),
    [
        ([3, 2, 1, 2, 3], []),
        ([3, 2, 1, 9, 8.5], []),
        ([5, 4, 3, 2, 1], ["No bracket"]),
        ([1.002, 1, 1.001, math.inf], ["Flat result"]),
        ([3, 1.1, 2, 1, 3], ["Noisy result"]),
    ],
)
def test_doubts(scores, doubts):
    found = search.doubts({2.0**power: Result(score) for power, score in enumerate(scores)})
    assert [each.partition(":")[0] for each in found] == doubts


@pytest.mark.parametrize(
    ("low", "expected"), [(Result(0.4, 0.3), True), (Result(0.6, 0.3), False), (Result(0.4, 0.05), False)]
)
def test_overfitting_is_a_better_score_with_a_worse_fit(low, expected):
    results = {0.5: Result(2), 1: Result(1), 2: Result(2)}
    assert search.overfits(results, lambda peak: Result(0.5, 0.1) if peak == 1 else low) == expected


def test_a_trial_spans_the_run_and_gives_a_short_warmup_an_eighth():
    assert [run_step(step, 4, 100, 0) for step in range(4)] == [0, 25, 50, 75]
    assert [run_step(step, 16, 1420, 20) for step in (0, 1, 2, 3, 15)] == [0, 10, 20, 120, 1320]
    assert [run_step(step, 4, 100, 50) for step in range(4)] == [0, 25, 50, 75]
