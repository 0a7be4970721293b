"""What a type checker makes of a user's script."""

import re
from pathlib import Path

from lightning_lr import WSD, Cooldown, Plateau
from tests.harness import ROOT, python

HEADER = """\
import torch
from lightning_lr import *
from lightning_lr.compat.detectron import WarmupMultiStepLR
optimizer = torch.optim.SGD([torch.zeros(1)])
"""
RIGHT = [
    'ScheduleCallback(Cosine(warmup="5%", warmup_shape="cosine"), plateau=Plateau(mode="max"), interval="epoch")',
    'ScheduledLR(optimizer, WSD(10, "linear") * Step(0.5, "1ep"), on_change="keep").step()',
    'with_schedule(None, optimizer, Linear(), cooldown=Cooldown(5, when="resume")).step()',
]
WRONG = [
    "Cosine(warmpu=5)",
    "Linear(end_factr=0.1)",
    "Constant(end_factor=0.1)",
    "Chain([Cosine()], lenght=3)",
    "Step(0.5, 2, warmup=[1])",
    'Cosine(warmup_shape="linaer")',
    'WSD(decay_shape="sqrt")',
    'OneCycle(shape="cos")',
    'Piecewise({1: 0.5}, "step")',
    'Plateau(mode="maximum")',
    'Plateau(threshold_mode="relative")',
    'Cooldown(5, when="later")',
    'ScheduleCallback(interval="batch")',
    'ScheduleCallback(on_change="ignore")',
    'ScheduledLR(optimizer, Cosine(), on_change="ignore")',
    "with_schedule(None, optimizer, Cosine(), totl_steps=3)",
    'WarmupMultiStepLR(optimizer, [1], warmup_method="cosine")',
]


def test_mypy_flags_each_misspelt_argument_and_choice(monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    lines = [*HEADER.splitlines(), *RIGHT, *WRONG]
    Path("script.py").write_text("\n".join(lines))
    # Without the installed packages, whose types take minutes to read and decide nothing here.
    report = python(
        "-m", "mypy", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "script.py"
    )
    flagged = {lines[int(number) - 1] for number in re.findall(r"script.py:(\d+): error", report.stdout)}
    assert flagged == set(WRONG)


def test_other_spellings_still_work_at_run_time():
    assert (Plateau(mode=" MAX").mode, Cooldown(1, when="Resume").when, WSD(decay_shape="Linear").decay_shape) == (
        "max",
        "resume",
        "linear",
    )
