"""The search's rules, on scores that are known functions of the peak and the length."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping

from lightning_lr.tuning import cost, search, verdict
from lightning_lr.tuning.ladder import Ladder, Limits
from lightning_lr.tuning.run_info import RunInfo
from lightning_lr.tuning.search import Result
from lightning_lr.tuning.squeeze import run_step


def concluded(score, allowed=4000, run_steps=4000, passes=1, has_learnt=True, fit=lambda peak: 0.0):
    """`score` takes the peak and the length of a trial. The search starts at a peak of 1."""
    limits, spent = Limits(allowed, run_steps, run_steps, passes=passes), []

    def run_trial(peak, rung, is_listed):
        spent.append(rung.steps)
        return Result(score(peak, rung.steps), fit(peak), has_learnt), rung.steps

    ladder = Ladder(limits, 1.0, run_trial)
    ladder.climb()
    found = verdict.conclude(ladder.rungs, limits, 1.0)
    assert sum(spent) <= allowed
    assert found.good_range[0] <= (found.peak or 1.0) <= found.good_range[1]
    return found


def valley(best_at_4000, drift):
    return lambda peak, steps: 1 + math.log(peak / (best_at_4000 * (4000 / steps) ** drift)) ** 2 / 10


@given(st.floats(-2, 2), st.sampled_from([500, 1000, 4000, 8000]))
def test_a_valley_is_found_from_100_times_off(power, allowed):
    found = concluded(valley(10**power, 0.14), allowed)
    assert (found.verdict, found.warnings, found.peak) == ("clear", [], pytest.approx(10**power, rel=0.06))
    assert found.good_range[1] <= 8 * found.good_range[0]


@pytest.mark.parametrize("drift", [0.5, 0.7])
def test_a_steep_drift_is_followed_and_more_cost_buys_a_better_peak(drift):
    misses = [abs(math.log(concluded(valley(0.01, drift), allowed).peak / 0.01)) for allowed in (150, 1000, 4000)]
    assert misses[0] > misses[1] > misses[2] < 0.06


@given(st.floats(-2, 2))
def test_it_stays_below_a_cliff(power):
    found = concluded(lambda peak, steps: 5 - math.log10(peak) if peak < 10**power else math.inf)
    assert 10**power / 8 < found.peak < 10**power


@pytest.mark.parametrize("power", [1, 0.06])
def test_a_best_peak_on_the_brink_is_no_clear_result(power):
    found = concluded(lambda peak, steps: peak**-power if peak < 10 else math.inf)
    assert (found.verdict, found.warnings[0][:14], found.peak < 10) == ("unstable", "Near a blow-up", True)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("slope", "drift", "warnings"),
    [(0.1, 0.6, []), (0.4, 0.14, []), (0.4, 0.6, ["Sensitive result"]), (0.4, -0.4, ["Sensitive result"])],
)
def test_a_steep_valley_is_no_clear_result_if_it_moves_with_the_length(sign, slope, drift, warnings):
    found = concluded(lambda peak, steps: sign + slope * abs(math.log(peak / 0.1 * (steps / 4000) ** drift)))
    assert [each.partition(":")[0] for each in found.warnings] == warnings
    assert found.verdict == ("unstable" if warnings else "clear")


def test_an_edge_never_goes_beyond_what_was_tried():
    tried = []
    found = concluded(lambda peak, steps: tried.append(peak) or 100 - math.log(peak))
    assert found.verdict == "edge"
    assert 0.9 * max(tried) < found.peak <= max(tried)


@pytest.mark.parametrize(("lowest_good", "peak_stays"), [(0.01, True), (20, False)])
def test_ties_do_not_walk_on_and_keep_a_rate_that_lies_among_them(lowest_good, peak_stays):
    tried = []
    found = concluded(lambda peak, steps: tried.append(peak) or 1 + (peak < lowest_good) / peak**0.1, fit=lambda p: -p)
    assert (found.verdict, found.peak is None) == ("flat", peak_stays)
    assert max(tried) < 1000 * max(lowest_good, 1)


def test_scores_that_never_beat_the_untrained_model_apply_nothing():
    found = concluded(lambda peak, steps: 2.3 + peak / 100 - 0.01 * (0.1 < peak < 1))
    assert (found.verdict, found.peak) == ("no learning", None)


def test_a_better_score_without_a_better_fit_is_chance():
    found = concluded(
        lambda peak, steps: 1 - 0.2 * (0.2 < peak < 2), has_learnt=False, fit=lambda peak: 2.3 + peak / 1000
    )
    assert found.verdict == "no learning"


def test_two_valleys_are_unstable():
    scores = {1: 1.1, 4: 2, 0.25: 3, 0.5: 1.5, 2: 1.0}
    assert search.has_second_valley({peak: Result(score) for peak, score in enumerate([3, 1.1, 2, 1, 3], 1)})
    assert not search.has_second_valley({peak: Result(score) for peak, score in scores.items()})


def test_many_passes_make_it_cautious_and_overfitting_more_so():
    few, many = (concluded(valley(0.1, 0), passes=passes) for passes in (5, 50))
    seen = concluded(valley(0.1, 0), passes=50, fit=lambda peak: 1 / peak)
    assert [each.verdict for each in (few, many, seen)] == ["clear", "unstable", "unstable"]
    assert [each.warnings[0][:11] for each in (many, seen)] == ["The run may", "Overfitting"]
    assert few.peak > many.peak > seen.peak


@pytest.mark.parametrize(
    ("steps", "stops_early", "allowed", "longest"),
    [
        (1000, False, 1000, 1000),
        (10_000, False, 4000, 10_000),
        (100_000, False, 25_000, 10_000),
        (400_000, False, 50_000, 10_000),
        (5_000_000, False, 500_000, 100_000),
        (100_000, True, 4000, 100_000),
        (None, False, 4000, 16_000),
    ],
)
def test_the_automatic_cost(steps, stops_early, allowed, longest):
    callbacks = [EarlyStopping("val_loss")] * stops_early
    limits = cost.limits_for(
        "auto", RunInfo(1, steps, 0, None, [], 1, [], None, False, 0, {}, callbacks, 1, None), None
    )
    assert (limits.allowed, limits.longest_trial) == (allowed, longest)


def test_it_leaves_a_region_where_nothing_is_learnt_downwards():
    results = {peak: Result(score, has_learnt=False) for peak, score in ((0.25, 2.32), (1, 2.31), (4, 2.33))}
    assert search.next_peak(results, 1) == 0.25 / 8


def test_a_trial_spans_the_run_and_gives_a_short_warmup_an_eighth():
    assert [run_step(step, 4, 100, 0) for step in range(4)] == [0, 25, 50, 75]
    assert [run_step(step, 16, 1420, 20) for step in (0, 1, 2, 3, 15)] == [0, 10, 20, 120, 1320]
    assert [run_step(step, 4, 100, 50) for step in range(4)] == [0, 25, 50, 75]


@given(st.integers(0, 1200), st.integers(0, 10**6))
def test_any_scores_keep_within_the_cost_and_the_untrained_model_is_scored_before_no_learning(allowed, seed):
    limits, draw, spent = Limits(allowed, 1000, 1000, val_batches=(5, 2)), random.Random(seed), []

    def run_trial(peak, rung, is_listed):
        spent.append(rung.cost)
        return Result(draw.uniform(1, 1.1), draw.uniform(1, 1.1), draw.random() < 0.2), rung.cost

    ladder = Ladder(limits, 1.0, run_trial)
    ladder.climb()
    assert sum(spent) <= allowed
    if verdict.conclude(ladder.rungs, limits, 1.0).verdict == "no learning":
        assert all(rung.untrained is not None for rung in ladder.rungs if rung.results)
