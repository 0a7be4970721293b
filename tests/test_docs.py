"""Every snippet in the manual runs, and every link leads somewhere."""

import re
import runpy
import shlex
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import lightning_lr
from lightning_lr.__main__ import main
from lightning_lr.cli import ScheduleCLI
from lightning_lr.demo import DemoModel
from tests.harness import ROOT

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [
        (page, block) for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]
    return [pytest.param(block, id=page.stem) for page, block in found]


def pasted(snippet):
    """The rates of all updates, with nothing defined beforehand."""
    warning = re.search(r"# Warns: (.*)", snippet)
    expected = pytest.warns(lightning_lr.ScheduleWarning, match=warning[1]) if warning else warnings.catch_warnings()
    with expected:
        return rates_in(lambda: exec(snippet, {"__name__": "__main__"}))


def rates_in(program):
    rates = []
    torch.manual_seed(0)
    with register_optimizer_step_post_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        program()
    return rates


@pytest.mark.parametrize("snippet", blocks("python"))
def test_python(snippet):
    assert bool(pasted(snippet)) or ".fit(" not in snippet


@pytest.mark.parametrize("number", range(len(blocks("yaml"))))
def test_a_config_gives_the_rates_of_the_program_before_it(number):
    text = "".join(page.read_text() for page in PAGES)
    program, config = re.findall(r"```python\n([^`]*)```\s*```yaml\n(.*?)```", text, re.S)[number]
    Path("config.yaml").write_text(config)
    arguments = ["fit", "--config=config.yaml", "--seed_everything=0"]
    assert rates_in(lambda: ScheduleCLI(DemoModel, args=arguments)) == pasted(program) != []


def run(command, monkeypatch):
    words = [str(ROOT / word) if word.startswith(("examples/", "tests/")) else word for word in shlex.split(command)]
    if words[0] == "lightning-lr":
        return main(words[1:])
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", words[1:])
    try:
        runpy.run_path(words[1], run_name="__main__")
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.mark.parametrize("commands", blocks("bash"))
def test_commands(commands, monkeypatch):
    assert {run(command, monkeypatch) for command in commands.splitlines()} == {0}


@pytest.mark.parametrize("transcript", blocks("console"))
def test_shown_output(transcript, monkeypatch, capsys):
    command, _, output = transcript.removeprefix("$ ").partition("\n")
    assert run(command, monkeypatch) == 0
    assert capsys.readouterr().out == output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_make_targets(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(",", "").replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            ]
    for target in re.findall(r"(?:^|`)make ([\w-]+)", text, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_the_catalogue_shows_every_schedule():
    examples = runpy.run_path(str(ROOT / "docs" / "pictures.py"))["examples"]()
    exported = [getattr(lightning_lr, name) for name in lightning_lr.__all__ if name != "Schedule"]
    assert {type(example) for example in examples.values()} == {
        cls for cls in exported if isinstance(cls, type) and issubclass(cls, lightning_lr.Schedule)
    }
    assert all(type(example).__name__ == name and max(example.values(1000)) > 0.9 for name, example in examples.items())
