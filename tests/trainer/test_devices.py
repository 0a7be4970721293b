"""Two real processes on CPU. One launch runs all scenarios of a strategy, since starting costs the most."""

import contextlib
import json
import math
import os

import pytest
import torch

from lightning_lr import Budget, Cosine, Linear, ScheduleCallback
from lightning_lr.__main__ import main
from tests.harness import FALL, ROOT, SHARDS_ON_CPU, close, python, rates
from tests.programs.two_ranks import five, plan
from tests.programs.two_ranks_sharding import LAYOUTS

pytestmark = [pytest.mark.xdist_group("devices"), pytest.mark.slow]
sharding = pytest.mark.skipif(not SHARDS_ON_CPU, reason="this torch has no FSDP2 on CPU")

SHARDED = [pytest.param(kind, marks=sharding) for kind in ("fsdp2", "fsdp")]
COSINE = [0, 0.5, *((1 + math.cos(math.pi * t / 14)) / 2 for t in range(14))]
WITH_CUTS = [rate * 0.5 ** max(step // 4 - 1, 0) for step, rate in enumerate(COSINE)]


def launched(folder, *mode, program="two_ranks.py"):
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        result = python(ROOT / "tests" / "programs" / program, *mode)
    assert result.returncode == 0, result.stderr[-4000:]

    def on_both_ranks(name):
        first, second = (json.loads((folder / f"{name}.rank{rank}.json").read_text()) for rank in (0, 1))
        assert first == second
        return first

    on_both_ranks.folder, on_both_ranks.printed = folder, result.stderr + result.stdout
    return on_both_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launched(tmp_path_factory.mktemp("ddp"), "ddp")


@pytest.mark.parametrize(
    "name", ["ddp", *(pytest.param(name, marks=sharding) for name in ("sharded", "full", "sharded_helper"))]
)
def test_fresh_and_resumed(ranks, name):
    assert ranks(f"{name}_fresh") == close(WITH_CUTS)
    assert ranks(f"{name}_resumed") == ranks(f"{name}_fresh")[8:]


def test_spawned(tmp_path):
    ranks = launched(tmp_path, "spawn")
    assert ranks("spawn_fresh") == close(WITH_CUTS)
    assert ranks("spawn_resumed") == ranks("spawn_fresh")[8:]
    with pytest.warns(UserWarning, match="__main__.one.* and is .*two_ranks.one"):  # Imported, it has another name.
        alone = rates(plan(), max_steps=16, ckpt=tmp_path / "spawn/step=8.ckpt")
    assert alone == ranks("spawn_fresh")[8:]

    # One update is skipped, and the cut at step 8 goes back to the weights of step 4.
    assert ranks("spawn_steered") == [1, 1, *[0.5] * 5, 0.25, 0.25, *(0.25 * each for each in FALL)]
    assert ranks("spawn_weight") == -(3 + 0.5 + 0.25 * sum(FALL))


def test_the_length_is_that_of_one_ranks_share_and_is_said_once(ranks):
    assert ranks("length") == [1 - t / 8 for t in range(8)]
    assert ranks.printed.count("over 8 steps: linear 0-8") == 1


@pytest.mark.parametrize("name", ["unsynced", "rank_zero_only", "late"])
def test_the_ranks_agree_on_the_metric(ranks, name):
    assert ranks(name) == [1, 1, 0.5, 0.25]


def test_stock_lightnings_ranks_drift_apart(ranks):
    drifted = [json.loads((ranks.folder / f"stock.rank{rank}.json").read_text()) for rank in (0, 1)]
    assert drifted == [[1, 1, 1, 1], [1, 1, 0.5, 0.25]]


def test_a_layer_that_is_unfrozen_later_gets_the_mean_gradient(ranks):
    assert ranks("thawed") == ranks("thawed_resumed") == [-4, -4]


def test_an_error_reaches_every_rank(ranks):
    assert "'absent', which was not logged" in ranks("error")


def test_no_collective_call_on_an_ordinary_step(ranks):
    assert ranks("collectives") == []
    assert sorted(set(ranks("collectives_polling"))) == [0, 10, 20]


def test_resumed_on_another_number_of_ranks(ranks):
    resumed = rates(
        ScheduleCallback(Cosine(warmup="1ep")), batches=8, max_steps=16, ckpt=ranks.folder / "two/step=6.ckpt"
    )
    assert resumed == ranks("fewer_ranks")[6:]


@sharding
def test_sharded_models_resumed_on_another_number_of_ranks(ranks):
    launched(ranks.folder, "alone")
    for name in ("sharded", "full"):
        assert json.loads((ranks.folder / f"{name}_alone.rank0.json").read_text()) == ranks(f"{name}_fresh")[8:]


def test_all_ranks_start_a_cooldown_on_the_same_step(ranks):
    assert ranks("asked_by_all") == [1] * 3 + FALL
    assert ranks("asked_by_one") == ranks("file") == [1] * 10 + FALL
    assert ranks("deadline")[-1] < 1


@sharding
def test_explain_reads_a_sharded_folder(ranks, capsys):
    assert main(["explain", str(ranks.folder / "sharded" / "step=9.ckpt")]) == 0
    assert "Reached step 9 of 16" in capsys.readouterr().out


def test_a_request_on_one_rank_is_in_the_checkpoint_that_rank_zero_writes(ranks):
    assert ranks("asked_and_resumed") == FALL


def test_ranks_with_different_peaks_use_rank_zeros_and_are_told(ranks):
    assert ranks("peaks") == FALL
    (warning,) = json.loads((ranks.folder / "peaks_told.rank0.json").read_text())
    assert "different peaks" in warning


@sharding
def test_param_groups_sees_through_fsdps_flat_parameters(ranks):
    assert ranks("fsdp_groups") == {"token": 0.125, "blocks.0.0.weight": 0.25, "out.weight": 1}


def test_a_budget_is_exact_for_equal_batches_and_resumes_on_one_rank(ranks):
    assert ranks("even") == [1 - t / 8 for t in range(8)]
    alone = ScheduleCallback(Linear(), budget=Budget("80 samples", count=five))
    assert rates(alone, max_epochs=-1, ckpt=ranks.folder / "even/step=4.ckpt") == [0.5 - t / 16 for t in range(8)]


@pytest.mark.parametrize(("name", "start"), [("uneven", 0), ("uneven_resumed", 15)])
def test_uneven_batches_are_exact_at_each_settling(ranks, name, start):
    counts = [sum(1 + (batch * 3 + rank * 5) % 13 for rank in (0, 1)) for batch in range(200)]
    seen = dict(enumerate(ranks(name), start))
    assert list(seen.values()) == sorted(seen.values(), reverse=True)
    assert [seen[step] for step in (21, 31)] == close([1 - sum(counts[:step]) / 500 for step in (21, 31)])
    assert 500 <= sum(counts[: max(seen) + 1]) < 500 + 2 * max(counts)
    assert ranks(name) == ranks("uneven")[start:]


def test_a_budget_settles_at_the_first_batch_every_tenth_and_the_last(ranks):
    assert sorted(set(ranks("collectives_budget"))) == [1, 11, 21, 30]


@pytest.mark.parametrize(("name", "step"), [("scaled_by_all", 3), ("scaled_by_one", 10), ("scale_file", 10)])
def test_a_scale_is_equal_on_all_ranks(ranks, name, step):
    assert ranks(name) == [1] * step + [0.5] * (14 - step)


def test_the_later_of_two_wishes_of_one_rank_wins(ranks):
    assert ranks("scaled_twice") == [1] * 10 + [0.1] * 14


@sharding
def test_tensor_parallel_ranks_count_once(ranks):
    assert ranks("tensor_parallel") == FALL


@pytest.fixture(scope="module")
def recovering(tmp_path_factory):
    return launched(tmp_path_factory.mktemp("recovering"), program="two_ranks_recovering.py")


@pytest.mark.parametrize("kind", ["ddp", "scaler", *SHARDED])
def test_a_fault_on_one_rank_is_skipped_and_rewound_on_all(recovering, kind):
    result = recovering(f"recovering_{kind}")
    assert (result["unmoved"], result["went_back"], result["rate"]) == ([10, 12, *range(50, 57)], [True] * 2, 0.0025)
    assert result["blamed"][0] == [20, 1, "layers.0"]
    assert result["blamed"][1] in ([24, 1, "layers.0"], [25, 1, "layers.0"])
    assert result["last_blamed"] == [1, "layers.2"]


@sharding
def test_a_budget_a_scale_and_a_cooldown_under_both_kinds_of_fsdp(ranks, recovering):
    expected = [1, 1, *[0.5] * 8, *(0.5 * each for each in FALL)]
    assert ranks("fsdp2_steered") == recovering("fsdp_steered") == expected


@sharding
def test_a_search_is_refused_under_the_older_fsdp(recovering):
    assert "does not work under this FSDPOnCPU" in recovering("fsdp_search")


def test_a_healthy_step_adds_one_all_reduce(recovering):
    assert recovering("recovering_ddp")["reductions"] == 10


def test_all_ranks_give_up_together(recovering):
    assert "max_rewinds=1 is used up" in recovering("giving_up")


@pytest.mark.parametrize("kind", ["ddp", "zero", *SHARDED])
def test_restore_best_fresh_and_resumed(recovering, kind):
    result = recovering(f"restoring_{kind}")
    assert result["end"] == result["fresh"]["4"] != result["fresh"]["8"]
    # On a CPU, FSDPStrategy's own resume is not exact. The restore after step 6 must still be.
    steps = "78" if kind == "fsdp" else "678"
    assert [result["resumed"][step] for step in steps] == [result["fresh"][step] for step in steps]
    after_the_cut = [torch.tensor(each["fresh"]["8"][0]).flatten() for each in (result, recovering("restoring_ddp"))]
    assert torch.allclose(*after_the_cut, atol=1e-6)


@pytest.fixture(scope="module")
def searching(tmp_path_factory):
    return launched(tmp_path_factory.mktemp("searching"), program="two_ranks_searching.py")


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp2", marks=sharding)])
def test_all_ranks_find_one_peak_and_the_search_leaves_nothing_behind(searching, kind):
    unapplied, applied, plain = (searching(f"{kind}_{apply}") for apply in (False, True, None))
    peak, trials = applied["search"]
    assert trials[1] == [2.0, 3, None]
    assert applied["rates"] == close([peak * (1 - step / 20) for step in range(20)])
    assert (unapplied["search"], unapplied["weights"]) == (applied["search"], plain["weights"])


@pytest.mark.parametrize("kind", ["ddp", "ddp_spawn", pytest.param("fsdp2", marks=sharding)])
def test_peak_auto_trains_as_the_found_peak_does(searching, kind, tmp_path):
    results = launched(tmp_path, "spawn", program="two_ranks_searching.py") if kind == "ddp_spawn" else searching
    auto, given = results(f"{kind}_auto"), searching(f"{kind.removesuffix('_spawn')}_given")
    assert auto["peak"] != 0.01
    assert auto["weights"] == given["weights"]


def test_ranks_with_unequal_validation_sets_plan_the_same_trials(searching):
    assert len(searching("uneven")) > 2


def test_a_signal_to_one_rank_ends_the_search_on_all(searching):
    assert searching("terminated") == 0


@sharding
def test_more_trials_make_no_more_process_groups(searching):
    few, many = searching("groups")
    assert few == many


@pytest.fixture(scope="module")
def sharded_searches(tmp_path_factory):
    return launched(tmp_path_factory.mktemp("sharding"), program="two_ranks_sharding.py")


@sharding
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_helper_searches_on_copies_of_the_sharded_model(sharded_searches, layout):
    auto, given, plain = (sharded_searches(layout)[name] for name in ("auto", "given", "plain"))
    *trials, real = auto["fits"]
    assert auto["peak"] != 0.003
    assert (auto["rates"], plain["rates"]) == (close([auto["peak"]] * 8), [0.003] * 8)
    assert auto["weights"] == given["weights"] != plain["weights"]
    assert ([each["is_trial"] for each in trials], real["is_trial"]) == ([True] * len(trials), False)

    # The first trial has the optimizer's own rate, so a true copy learns exactly as a run with no search does.
    first, (unsearched,) = trials[0]["losses"], plain["fits"]
    assert len(first) > 3
    assert first[:8] == unsearched["losses"][: len(first)]

    # No trial makes a process group, or keeps whole weights that the real model has freed.
    assert [each["held"] for each in trials] == [real["held"]] * len(trials)


@pytest.mark.parametrize("kind", ["ddp", SHARDED[0]])
def test_a_combined_optimizer_equals_stepping_by_hand_and_resumes(recovering, kind):
    by_hand, combined, resumed = recovering(f"combining_{kind}")
    assert by_hand == combined == resumed


def test_all_ranks_cool_down_when_one_runs_out_of_patience(recovering):
    assert recovering("stopping_early") == [1] * 12 + FALL
