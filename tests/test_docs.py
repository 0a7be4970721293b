"""Every snippet in the manual runs, and every link leads somewhere."""

import contextlib
import re
import runpy
import shlex
import sys

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

import lightning_lr
from lightning_lr.__main__ import main
from tests.harness import ROOT, loader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [
        (page, block) for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]
    return [pytest.param(block, id=page.stem) for page, block in found]


class MyModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
        self.head = nn.Linear(4, 1)

    def forward(self, inputs):
        return self.head(self.blocks(inputs))

    def training_step(self, batch):
        return self(torch.ones(4, device=self.device)).square().sum()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


@pytest.mark.parametrize("snippet", blocks("python"))
def test_python(snippet):
    names = {"Trainer": Trainer, "MyModule": MyModule, "model": MyModule(), "train": loader(8), "val": loader(2)}
    warning = re.search(r"# Warns: (.*)", snippet)
    with pytest.warns(UserWarning, match=warning[1]) if warning else contextlib.nullcontext():
        exec(snippet, names | {"__name__": __name__})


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
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", linked.read_text(), re.M)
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
