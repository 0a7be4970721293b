"""The search's rules, on scores that are known functions of the peak and the length."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping

from lightning_lr.tuning import cost, ratios, verdict
from lightning_lr.tuning.evidence import Evidence
from lightning_lr.tuning.ladder import Ladder
from lightning_lr.tuning.run_info import RunInfo
from lightning_lr.tuning.rungs import Limits, Result, Rung
from lightning_lr.tuning.squeeze import run_step


class Search:
    """`score` takes the peak and the length of a trial. The user's peak is 1."""

    def __init__(self, score, allowed=4000, passes=1, loss_fell=True, fit=lambda peak: 0.0, bounds=(0, math.inf)):
        self.tried, self.spent = [], 0

        def run_trial(peak, rung, is_listed):
            self.tried += [peak] * is_listed
            self.spent += rung.steps
            return Result(score(peak, rung.steps), fit(peak), loss_fell), rung.steps

        self.evidence = Evidence(Limits(allowed, 4000, 4000, passes=passes), 1.0, bounds)
        Ladder(self.evidence, run_trial).climb()
        self.verdict, self.peak, self.good_range, self.warnings = verdict.conclude(self.evidence)
        assert self.spent <= allowed
        assert self.good_range[0] <= (self.peak or 1.0) <= self.good_range[1]


def valley(best_at_4000, drift=0.14):
    return lambda peak, steps: 1 + math.log(peak / (best_at_4000 * (4000 / steps) ** drift)) ** 2 / 10


@given(st.floats(0.9, 2), st.sampled_from([1, -1]), st.sampled_from([1000, 4000, 8000]))
def test_a_valley_is_found_from_up_to_100_times_off(power, sign, allowed):
    best = 10 ** (sign * power)
    found = Search(valley(best), allowed)
    assert (found.verdict, found.warnings, found.peak) == (
        "clear",
        [],
        pytest.approx(best, rel=0.5 if allowed < 4000 else 0.1),
    )


@given(st.floats(-0.2, 0.2))
def test_a_good_rate_stays_for_under_half_the_cost(power):
    found = Search(valley(10**power))
    assert (found.verdict, found.peak, found.spent < 2000) == ("clear", None, True)


@given(st.floats(-2, 2), st.integers(0, 4000))
def test_at_no_cost_is_the_result_worse_than_the_start(power, allowed):
    score = valley(10**power)
    assert score(Search(score, allowed).peak or 1, 4000) <= score(1, 4000)


@given(st.floats(-3, 3), st.floats(-2, 2), st.floats(0.01, 2))
def test_no_peak_beyond_the_bounds_is_tried_or_chosen(power, lowest, width):
    low, high = 10**lowest, 10 ** (lowest + width)
    found = Search(valley(10**power), bounds=(low, high))
    assert all(low <= peak <= high for peak in (*found.tried, found.peak or 1))


@given(st.floats(-2, 2))
def test_it_stays_below_a_cliff(power):
    found = Search(lambda peak, steps: 5 - math.log10(peak) if peak < 10**power else math.inf)
    assert 10**power / 16 < (found.peak or 1) < 10**power


@pytest.mark.parametrize("power", [1, 0.06])
def test_a_best_peak_on_the_brink_is_no_clear_result(power):
    found = Search(lambda peak, steps: peak**-power if peak < 100 else math.inf)
    assert (found.verdict, found.warnings[0][:14], found.peak < 100) == ("unstable", "Near a blow-up", True)


def test_an_edge_never_goes_beyond_what_was_tried():
    found = Search(lambda peak, steps: 100 - math.log(peak))
    assert found.verdict == "edge"
    assert max(found.tried) / 2 < found.peak <= max(found.tried)


@pytest.mark.parametrize(("lowest_good", "peak_stays"), [(0.01, True), (20, False)])
def test_ties_do_not_walk_on_and_keep_a_rate_that_lies_among_them(lowest_good, peak_stays):
    found = Search(lambda peak, steps: 1 + (peak < lowest_good) / peak**0.1, fit=lambda peak: -peak)
    assert (found.verdict in ("flat", "edge"), found.peak is None) == (True, peak_stays)
    assert max(found.tried) < 1000 * max(lowest_good, 1)


@given(st.floats(-0.002, 0.002), st.floats(1.2, 3))
def test_a_tie_is_no_bracket(wobble, power):
    """Low peaks leave a new head at chance, give or take a little."""

    def loss(peak, steps=None):
        return 1.1 * (1 + wobble * (peak > 2)) - 0.9 * math.exp(-(math.log(peak / 10**power) ** 2))

    found = Search(loss, fit=loss, loss_fell=False)
    assert loss(found.peak) < 0.6


def test_a_model_that_short_trials_hardly_move_gets_a_long_one():
    def loss(peak, steps):
        return 1 + (peak > 300) - 0.5 * (steps > 500) * math.exp(-(math.log(peak / 100) ** 2) / 4)

    assert 30 < Search(loss).peak < 300


def test_a_trained_model_costs_little_and_is_told_what_was_seen():
    found = Search(lambda peak, steps: 0.3 + peak**2 / 100, loss_fell=False)
    assert (found.verdict, found.peak, found.spent < 1400) == ("no learning", None, True)
    assert "The best scored 0.3" in found.warnings[0]
    assert "labels" not in found.warnings[0]


def test_a_better_score_without_a_better_fit_is_chance():
    found = Search(lambda peak, steps: 1 - 0.2 * (0.2 < peak < 2), loss_fell=False, fit=lambda peak: 2.3 + peak / 1000)
    assert found.verdict == "no learning"


@pytest.mark.parametrize(("scores", "has_two"), [([3, 1.1, 2, 1, 3], True), ([3, 1.5, 1.1, 1, 2], False)])
def test_a_second_valley(scores, has_two):
    assert Rung(9, 0, 9, dict(enumerate(map(Result, scores), 1))).has_second_valley() == has_two


def test_many_passes_make_it_cautious():
    few, many = (Search(valley(0.01, 0), passes=passes) for passes in (5, 50))
    seen = Search(valley(0.002, 0.7), passes=50, fit=lambda peak: 1 / (1e-3 + peak))
    assert [each.verdict for each in (few, many, seen)] == ["clear", "unstable", "unstable"]
    assert [each.warnings[0][:11] for each in (many, seen)] == ["The run may", "Overfitting"]
    assert few.peak > many.peak


@pytest.mark.parametrize("wanted", [{}, {"b": 4}, {"a": 1 / 4}, {"a": 4, "b": 1 / 4}])
def test_each_part_moves_for_as_long_as_it_gains(wanted):
    def run_trial(peak, rung, factors):
        return Result(1 + sum(math.log(factors.get(part, 1) / wanted.get(part, 1)) ** 2 for part in "ab")), rung.cost

    assert ratios.search(Search(valley(1)).evidence, 1, ["a", "b"], 2000, run_trial) == wanted


@pytest.mark.parametrize(
    ("steps", "likely", "allowed", "longest"),
    [
        (1000, None, 1000, 1000),
        (10_000, None, 4000, 10_000),
        (100_000, None, 25_000, 10_000),
        (400_000, None, 50_000, 10_000),
        (5_000_000, None, 500_000, 100_000),
        (100_000, 2000, 2000, 2000),
        (None, None, 4000, 16_000),
    ],
)
def test_the_automatic_cost(steps, likely, allowed, longest):
    callbacks = [EarlyStopping("val_loss")] * bool(likely)
    run = RunInfo(1, steps, 0, None, [], 1, [], None, False, 0, {}, callbacks, 1, None, likely)
    limits = cost.limits_for("auto", run, None)
    assert (limits.allowed, limits.longest_trial) == (allowed, longest)


def test_it_leaves_a_region_where_nothing_is_learnt_downwards():
    def loss(peak, steps=None):
        if peak > 0.05:
            return 2.31 + 0.02 * math.sin(peak) ** 2
        return 2.3 - 1.5 * math.exp(-(math.log(peak * 128) ** 2) / 4)

    assert loss(Search(loss, fit=loss, loss_fell=False).peak) < 1.2


def test_a_trial_spans_the_run_and_gives_a_short_warmup_an_eighth():
    assert [run_step(step, 4, 100, 0) for step in range(4)] == [0, 25, 50, 75]
    assert [run_step(step, 16, 1420, 20) for step in (0, 1, 2, 3, 15)] == [0, 10, 20, 120, 1320]
    assert [run_step(step, 4, 100, 50) for step in range(4)] == [0, 25, 50, 75]


@given(st.integers(0, 1200), st.integers(0, 10**6))
def test_any_scores_keep_within_the_cost_and_the_untrained_model_is_scored_before_no_learning(allowed, seed):
    evidence, draw, spent = Evidence(Limits(allowed, 1000, 1000, val_batches=(5, 2)), 1.0), random.Random(seed), []

    def run_trial(peak, rung, is_listed):
        spent.append(rung.cost)
        return Result(draw.uniform(1, 1.1), draw.uniform(1, 1.1), draw.random() < 0.2), rung.cost

    Ladder(evidence, run_trial).climb()
    assert sum(spent) <= allowed
    if verdict.conclude(evidence).verdict == "no learning" and len(spent) > 1:
        assert evidence.rungs[0].untrained is not None
