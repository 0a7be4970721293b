import csv
import json
import math
import os
import tempfile
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch

from lightning_lr import Constant, Cooldown, Function, Linear, Plateau, ScheduleCallback, ScheduledLR
from lightning_lr.__main__ import main
from tests.harness import Toy, checkpoint_at, close, plain_optimizer, python, rates


def plan():
    return ScheduleCallback(Linear(warmup=2), plateau=Plateau(factor=0.5, patience=1))


@pytest.fixture
def path():
    return checkpoint_at(17, plan(), max_epochs=5)


def test_in_sentences(path, capsys):
    assert main(["explain", path]) == 0
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80
    for expected in (
        "lr: Linear(warmup=2)",
        "warmup 0-2, linear 2-20",
        "Reached step 17 of 20, in epoch 4.",
        "1 more reading without improvement will bring a cut.",
        "lr 1 0.08333",
        "At step 2 (epoch 0), the warmup ended at 1.",
        "At step 12 (epoch 3), plateau cut from 0.4444 to 0.2222: val_loss was 1",
    ):
        assert expected in " ".join(out.split())


def test_as_json_and_as_files(path, capsys):
    for output in ("out.png", "out.csv"):
        assert main(["explain", path, "--json", "--output", output]) == 0
        (rule,) = json.loads(capsys.readouterr().out)["rules"]
    assert (rule["step"], rule["values"], rule["plateau"]["readings_to_a_cut"]) == (17, {"lr": close(3 / 36)}, 1)
    assert rule["events"][1].items() >= {"kind": "plateau_cut", "metric": 1, "best": 1, "waited": 2}.items()
    with open("out.csv") as file:
        assert [float(row["value"]) for row in csv.DictReader(file)] == rates(plan(), max_epochs=5)
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_a_nan_metric_is_valid_json(capsys):
    path = checkpoint_at(5, ScheduleCallback(plateau=Plateau(patience=0)), model=Toy(metric=math.nan), max_steps=5)
    assert main(["explain", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rules"][0]["events"][0]["metric"] is None


def test_within_a_cooldown(capsys):
    rule = ScheduleCallback(
        Constant(), plateau=Plateau(patience=0), cooldown=Cooldown(4, when="plateau", shape="linear")
    )
    assert main(["explain", checkpoint_at(10, rule, max_epochs=-1), "--output", "out.csv"]) == 0
    assert "Cooldown: begun at step 8, 50% done." in capsys.readouterr().out
    assert Path("out.csv").read_text().splitlines()[-2:] == ['"lr, planned",10,0.5', '"lr, planned",11,0.25']


def test_a_users_function_is_named_and_not_looked_for(capsys):
    checkpoint = torch.load(
        checkpoint_at(1, ScheduleCallback(Function(lambda s, t: 1)), max_steps=2), weights_only=True
    )
    checkpoint["callbacks"]["ScheduleCallback"]["schedule"]["init_args"]["function"] = "os.kill"
    torch.save(checkpoint, "edited.ckpt")
    assert main(["explain", "edited.ckpt", "--output", "out.png"]) == 0
    assert "is not run here" in " ".join(capsys.readouterr().out.split())


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def with_other_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no file"),
        (lambda path: path.write_text("hello"), "not a checkpoint"),
        (lambda path: path.touch(), "not a checkpoint"),
        (with_other_zip, "not a checkpoint"),
        (lambda path: path.mkdir(), "without a meta.pt"),
        (lambda path: torch.save(torch.zeros(1), path), "no lightning_lr state"),
        (lambda path: os.rename(checkpoint_at(1, max_steps=1), path), "no lightning_lr state"),
        (lambda path: torch.save({"callbacks": {"ScheduleCallback": {"version": 1}}}, path), "damaged"),
        (lambda path: torch.save({"callbacks": MakesAFolder()}, path), "could run code"),
    ],
)
def test_one_line_and_a_failing_exit(make, message, capsys):
    make(Path("given"))
    capsys.readouterr()
    assert main(["explain", "given"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("ran").exists()


MEMORY = """
import resource
from lightning_lr.__main__ import main
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
main(["explain", "steps/step=17.ckpt"])
before = peak()
main(["explain", "large.ckpt"])
print(peak() - before)
"""


@pytest.mark.slow
def test_the_weights_are_not_read(path):
    torch.save(torch.load(path, weights_only=True) | {"state_dict": {"w": torch.zeros(2**26)}}, "large.ckpt")
    Path("memory.py").write_text(MEMORY)
    result = python("memory.py")
    Path("large.ckpt").unlink()
    assert result.stdout.count("Reached step 17") == 2
    assert int(result.stdout.split()[-1]) < 30_000  # Kilobytes, of the file's 262,144.


@pytest.mark.parametrize("cache", ["", "simplecache::", "filecache::"])
def test_at_a_url(path, cache, capsys):
    url = f"memory://{Path.cwd().name}/last.ckpt"
    fsspec.filesystem("memory").put_file(path, url)
    assert main(["explain", cache + url]) == 0
    assert "Reached step 17" in capsys.readouterr().out


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists the mapped files")
def test_a_download_is_no_longer_mapped_when_it_is_deleted(path, monkeypatch):
    url, mapped, cleanup = f"memory://{Path.cwd().name}/last.ckpt", [], tempfile.TemporaryDirectory.cleanup

    def noting(folder):
        mapped.append(folder.name in Path("/proc/self/maps").read_text())
        cleanup(folder)

    fsspec.filesystem("memory").put_file(path, url)
    monkeypatch.setattr(tempfile.TemporaryDirectory, "cleanup", noting)
    assert (main(["explain", url]), mapped) == (0, [False])


@pytest.mark.parametrize("name", ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"])
@pytest.mark.parametrize("given", ["zero.ckpt", "zero.ckpt/checkpoint"])
def test_a_folder_as_deepspeed_lays_it_out(path, name, given, capsys):
    Path("zero.ckpt/checkpoint").mkdir(parents=True)
    os.rename(path, f"zero.ckpt/checkpoint/{name}")
    assert main(["explain", given]) == 0
    assert "Reached step 17" in capsys.readouterr().out


def test_a_truncated_file_is_called_that(path, capsys):
    whole = Path(path).read_bytes()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile("inner.ckpt", "w") as cut:
        for name in archive.namelist():
            cut.writestr(name, archive.read(name)[:-200] + b"\xff" if name.endswith("data.pkl") else archive.read(name))
    for size in range(1, 20):
        Path(f"{size}.ckpt").write_bytes(whole[: len(whole) * size // 20])
    for name in ("inner", *range(1, 20)):
        assert main(["explain", f"{name}.ckpt"]) == 1
        assert "cut short" in capsys.readouterr().err


def test_a_huge_number_anywhere_gives_one_line(path, capsys):
    def numbers_in(item):
        for key, value in item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ():
            yield from [(item, key)] if type(value) in (int, float) else numbers_in(value)

    state = torch.load(path, weights_only=True)["callbacks"]["ScheduleCallback"]
    state["plateau"]["init_args"]["cooldown"] = 0
    for holder, key in list(numbers_in(state)):
        sound, holder[key] = holder[key], 10**400
        torch.save({"callbacks": {"ScheduleCallback": state}}, "huge.ckpt")
        holder[key] = sound
        capsys.readouterr()
        assert main(["explain", "huge.ckpt", "--output", "out.csv"]) == len(capsys.readouterr().err.splitlines())


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"model": {}, "run": {"schedulers": [state]}}])
def test_a_plain_checkpoint_with_a_scheduled_lr(wrap, capsys):
    scheduler = ScheduledLR(plain_optimizer(1.0), Linear(), total_steps=10)
    scheduler.step(4)
    torch.save(wrap(scheduler.state_dict()), "plain.pt")
    assert main(["explain", "plain.pt", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rules"][0]["values"] == {"lr": 0.6}
