import csv
import io
import sys
import tracemalloc
from pathlib import Path

import pytest
from matplotlib.image import imread

from lightning_lr import Constant, Cosine, MultiStep
from lightning_lr.__main__ import main
from lightning_lr.report import drawing
from tests.harness import COSINE_10_WARMUP_2, ROOT, close, python

COSINE = "--schedule=Cosine --schedule.warmup=5% --total_steps=2000"


def preview(flags):
    return main(["preview", *flags.split()])


def column(path="out.csv"):
    with open(path) as file:
        return {int(row["step"]): float(row["lr"]) for row in csv.DictReader(file)}


@pytest.mark.slow
def test_as_a_program_piped_to_a_file():
    result = python("-m", "lightning_lr", "preview", *COSINE.split(), "--peak=3e-4")
    lines = result.stdout.splitlines()
    assert (result.returncode, result.stderr) == (0, "")
    assert max(map(len, lines)) <= 80
    assert "\x1b" not in result.stdout
    assert [line.split()[:4] for line in lines[-2:]] == [
        ["warmup", "0", "99", "0"],
        ["cosine", "100", "1,999", "0.0003"],
    ]


def test_a_pipe_that_takes_only_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert preview(COSINE) == 0
    assert b"****" in sys.stdout.buffer.getvalue()
    assert b"\\u" not in sys.stdout.buffer.getvalue()


def test_outputs():
    for name in ("out.csv", "out.png", "out.SVG"):
        assert (
            preview(f"--schedule=Cosine --schedule.warmup=1ep --steps_per_epoch=2 --total_steps=10 --output={name}")
            == 0
        )
    assert list(column().values()) == close(COSINE_10_WARMUP_2)
    assert imread("out.png").std() > 0
    assert "Cosine(warmup='1ep')" in Path("out.SVG").read_text()


def test_a_training_config():
    assert preview(f"--config={ROOT}/examples/configs/chain.yaml --total_steps=150 --output=out.csv") == 0
    assert [column()[step] for step in (10, 50, 100)] == close([0.5, 1, 0.55])


@pytest.mark.slow
def test_a_billion_steps_in_bounded_memory_keep_short_phases_and_restarts(capsys):
    preview(COSINE)  # For its imports.
    tracemalloc.start()
    preview(
        "--schedule=CosineRestarts --schedule.period=77777777 --schedule.warmup=10 --total_steps=1e9 --output=out.csv"
    )
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 20e6
    assert {10 + cycle * 77777777 for cycle in range(13)} <= {step for step, value in column().items() if value == 1}
    assert ["warmup", "0", "9", "0", "0.9"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert preview("--schedule=Cyclic --schedule.rise=5 --total_steps=1e9 --output=out.csv") == 0
    assert len(column()) < 5000
    assert {0, 1} <= set(column().values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "name a schedule"),
        ("--schedule=Cosine", "total_steps"),
        ("--schedule.end_factor=0.1", "class is missing"),
        ("--schedule.warmup=5", "Name a class such as Cosine"),
        (f"{COSINE} --schedule.end_factor=tenth", "end_factor"),
        ("--schedule=lightning_lr.Cosin", "Did you mean 'Cosine'"),
        ("--shedule=Cosine", "Did you mean 'schedule'"),
        ("--schedule=Cosin", "Did you mean 'Cosine'"),
        ("--config=absent.yaml", "absent.yaml"),
        (f"{COSINE} --peak=-1", "peak=-1"),
        (f"{COSINE} --total_steps=1e30", "limit"),
        (f"{COSINE} --output=absent/out.png", "Cannot write absent/out.png"),
        (f"{COSINE} --output=out.gif", ".png, .svg or .csv"),
    ],
)
def test_one_line_and_a_failing_exit(flags, message, capsys):
    assert preview(flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("content", ["", "Cosine", "- Cosine"])
def test_a_config_without_settings_says_what_it_lacks(content, capsys):
    Path("bare.yaml").write_text(content)
    assert preview("--config=bare.yaml") == 1
    assert "keys and values" in capsys.readouterr().err


@pytest.mark.parametrize(("levels", "aliases", "message"), [(12, 0, "6 deep"), (10, 9, "6 deep"), (5000, 0, "nest")])
def test_a_config_beyond_the_limits_is_refused(levels, aliases, message, capsys):
    part = "{class_path: Constant}"
    for level in range(levels):
        copies = f"&a{level} {part}" + f", *a{level}" * aliases
        part = f"{{class_path: Product, init_args: {{schedules: [{copies}]}}}}"
    Path("big.yaml").write_text(f"schedule: {part}")
    assert preview("--config=big.yaml") == 1
    assert message in capsys.readouterr().err


def test_a_missing_library_is_named_with_its_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "plotext", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert preview(COSINE) == 0
    assert "needs plotext" in capsys.readouterr().out
    assert preview(f"{COSINE} --output=out.png") == 1
    assert (
        'needs matplotlib, which cannot be imported. In a clone of lightning_lr, run: pip install ".[plot]"'
        in capsys.readouterr().err
    )
    assert Cosine()._repr_png_() is None


@pytest.mark.parametrize("schedule", [Cosine(warmup=5000), Constant(), MultiStep(["30ep", "60ep"])], ids=repr)
def test_a_schedule_draws_itself(schedule):
    assert imread(io.BytesIO(schedule._repr_png_())).std() > 0


def test_csv_cells_are_never_formulas():
    drawing.save("out.csv", list, lambda: [["=1+1", "@x", "-y", "plain", -1.5]])
    assert Path("out.csv").read_text().strip() == "'=1+1,'@x,'-y,plain,-1.5"


def test_one_of_torchs_schedulers():
    assert (
        preview("--schedule=torch.optim.lr_scheduler.StepLR --schedule.step_size=2 --total_steps=3 --output=out.csv")
        == 0
    )
    assert column() == {0: 1, 1: 1, 2: 0.1}
