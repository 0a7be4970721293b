"""Prints how often each pair of features met in `make fuzz`, and fails it if a pair met too seldom."""

import os
from collections import Counter
from itertools import combinations

import pytest

FEATURES = ["budget", "cooldown", "cut", "re-plan", "restart", "restore_best", "resume", "rewind", "scale file"]
FEATURES += ["set_scale", "several rules"]
FEWEST_MEETINGS, FULL_SIZE = 20, 5000
meetings = Counter()


def pytest_runtest_logreport(report):
    if report.when == "call":
        meetings.update(combinations(dict(report.user_properties).get("features", ()), 2))


def too_rare():
    is_full = int(os.environ.get("FUZZ_CASES", "0")) >= FULL_SIZE
    return [pair for pair in combinations(FEATURES, 2) if is_full and meetings[pair] < FEWEST_MEETINGS]


def pytest_sessionfinish(session):
    if too_rare():
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    if "FUZZ_CASES" in os.environ:
        terminalreporter.section("how often each pair of features met")
        for pair in combinations(FEATURES, 2):
            terminalreporter.line(f"{meetings[pair]:5}  {' and '.join(pair)}{': too seldom' * (pair in too_rare())}")
