import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

import lightning_lr
from tests.harness import ROOT, python

PACKAGE = ROOT / "lightning_lr"
LAYERS = ["schedules", "control", "optim", "compat", "trainer", "report", "tuning"]
WITH_LIGHTNING = {"torch", "lightning", "lightning_utilities", "typing_extensions", "fsspec", "yaml"}
LIBRARIES = {
    "optim": {"torch"},
    "compat": {"torch"},
    "trainer": WITH_LIGHTNING,
    "report": WITH_LIGHTNING | {"lightning_lr.extras"},
    "tuning": WITH_LIGHTNING | {"lightning_lr.extras", "tqdm"},
}


def nodes(folder):
    for path in folder.rglob("*.py"):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())))


def is_only_for_the_type_of_a_search(path, node):
    """`ScheduleCallback.peak_search` returns a report, which it imports on demand."""
    return path.name == "callback.py" and node.col_offset > 0 and node.names[0].name == "PeakSearch"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_above_it(layer):
    allowed = {f"lightning_lr.{name}" for name in LAYERS[: LAYERS.index(layer) + 1]}
    allowed |= sys.stdlib_module_names | LIBRARIES.get(layer, set())
    allowed |= {"lightning_lr.upgrades"} if layer != "schedules" else set()
    for path, node in nodes(PACKAGE / layer):
        if isinstance(node, ast.Import | ast.ImportFrom) and not is_only_for_the_type_of_a_search(path, node):
            for module in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                assert ".".join(module.split(".")[: 2 if module.startswith("lightning_lr") else 1]) in allowed, path


FEATURES = {"binding", "budget", "plateau", "recovery", "requests"}


def imported_from_trainer(folder):
    """Each file of a folder, with each module of `trainer/` that it imports."""
    for path, node in nodes(PACKAGE / "trainer" / folder):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_lr.trainer"):
            yield from ((path, f"{node.module}.{alias.name}".split(".")[2:]) for alias in node.names)


@pytest.mark.parametrize("folder", [*sorted(FEATURES), "adapters", "state"])
def test_the_features_do_not_import_each_other_or_what_calls_them(folder):
    # DivergenceRecovery is a callback of its own, which joins the fit.
    callers = {"module", "rehearsal"} | (set() if folder == "recovery" else {"fit", "callback"})
    for path, module in imported_from_trainer(folder):
        # The tracker only says where the loop stands.
        assert module[0] not in (FEATURES | callers) - {folder} or module[:2] == ["fit", "tracker"], (path, module)


def test_no_module_is_imported_in_a_circle():
    imports = {}
    for path, node in nodes(PACKAGE):
        if isinstance(node, ast.ImportFrom) and path.name != "__init__.py":
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            imports.setdefault(name, set()).update([node.module, *(f"{node.module}.{a.name}" for a in node.names)])
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(imports)


@pytest.mark.slow
def test_the_import_loads_no_extra():
    check = "import sys, lightning_lr; print({'plotext', 'lightning_lr.cli', 'lightning_lr.report'} & set(sys.modules))"
    assert python("-c", check).stdout.strip() == "set()"


@pytest.mark.parametrize("command", [["-m", "lightning_lr"], [Path(sys.executable).with_name("lightning-lr")]])
@pytest.mark.slow
def test_the_command_does_not_import_lightning(command):
    result = python("-X", "importtime", *command, "preview", "--schedule=Cosine", "--total_steps=10")
    assert "cosine" in result.stdout
    assert re.findall(r"\| +(torch|lightning|pytorch_lightning)$", result.stderr, re.M) == ["torch"]


@pytest.mark.slow
def test_elsewhere_the_import_makes_short_class_names_known_to_a_stock_cli():
    program = (
        "import lightning_lr; from lightning.pytorch import cli; from lightning.pytorch.demos import boring_classes; "
        "flags = ['--trainer.callbacks+=ScheduleCallback', '--trainer.callbacks.schedule=Cosine']; "
        "print(cli.LightningCLI(boring_classes.BoringModel, args=flags, run=False).trainer.callbacks[0])"
    )
    assert python("-c", program).stdout.strip() == "ScheduleCallback(schedule=Cosine())"


def test_the_changelog_has_this_version():
    assert f"\n## {lightning_lr.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.slow
def test_pytorch_lightning_is_optional():
    program = (
        "import sys; sys.modules['pytorch_lightning'] = None; from tests.harness import rates; "
        "from lightning_lr import *; print(rates(ScheduleCallback(Linear()), max_steps=2))"
    )
    assert python("-c", program).stdout.strip() == "[1.0, 0.5]"


def test_the_dependencies_are_the_libraries_that_are_imported():
    declared = re.search(r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1].lower()
    names = [
        n.module if isinstance(n, ast.ImportFrom) else n.names[0].name
        for _, n in nodes(PACKAGE)
        if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    libraries = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"lightning_lr"}
    assert {name.replace("_", "-") for name in libraries} == set(re.findall(r'"(?:py)?([\w-]+)>=', declared))
