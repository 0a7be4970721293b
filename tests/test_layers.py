import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

import lightning_lr
from lightning_lr.trainer import internals
from tests.harness import ROOT, python

PACKAGE = ROOT / "lightning_lr"
LAYERS = ["schedules", "control", "optim", "compat", "trainer", "report", "tuning"]
WITH_LIGHTNING = {"torch", "lightning", "typing_extensions", "fsspec"}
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


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_above_it(layer):
    allowed = {f"lightning_lr.{name}" for name in LAYERS[: LAYERS.index(layer) + 1]}
    allowed |= sys.stdlib_module_names | LIBRARIES.get(layer, set())
    for path, node in nodes(PACKAGE / layer):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for module in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                assert ".".join(module.split(".")[: 2 if module.startswith("lightning_lr") else 1]) in allowed, path


def private_attributes(source):
    """Those read or set on anything but the package's own objects, whose classes define theirs through `self`."""
    attributes = [(path, node) for path, node in source if isinstance(node, ast.Attribute)]
    ours = {node.name for _, node in source if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {node.id for _, node in source if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    ours |= {n.attr for _, n in attributes if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
    private = [(path, node.attr) for path, node in attributes if node.attr[0] == "_" and node.attr[-2:] != "__"]
    return {(path, name) for path, name in private if name not in ours}


def test_the_guard_sees_an_attribute_that_is_also_written():
    source = [("file", node) for node in ast.walk(ast.parse("loop._steps += 1; self._own = loop._steps"))]
    assert private_attributes(source) == {("file", "_steps")}


def test_lightnings_private_attributes_are_probed_and_kept_in_their_files():
    from_torch = {
        "_foreach_zero_",
        "_foreach_add_",
        "_foreach_mul",
        "_foreach_norm",
        "_version",
        "_params",
        "_shapes",
        "_get_default_store",
    }
    from_python = {"_replace", "_asdict"}
    probed = {name for paths in internals.REQUIRED.values() for path in paths for name in path.split(".")}
    found = private_attributes(list(nodes(PACKAGE)))
    lightnings = {(path, name) for path, name in found if name not in from_torch | from_python | {"_repr_png_"}}
    assert {name for _, name in lightnings} == {name for name in probed if name[0] == "_"} - {"_clip_gradients"}
    assert all(path.name == "internals.py" or path.parent.name == "workarounds" for path, _ in lightnings)


def test_no_module_is_imported_in_a_circle():
    imports = {}
    for path, node in nodes(PACKAGE):
        if isinstance(node, ast.ImportFrom) and path.name != "__init__.py":
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            imports.setdefault(name, set()).update([node.module, *(f"{node.module}.{a.name}" for a in node.names)])
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(imports)


def test_the_import_loads_no_extra():
    check = "import sys, lightning_lr; print({'plotext', 'lightning_lr.cli', 'lightning_lr.report'} & set(sys.modules))"
    assert python("-c", check).stdout.strip() == "set()"


@pytest.mark.parametrize("command", [["-m", "lightning_lr"], [Path(sys.executable).with_name("lightning-lr")]])
def test_the_command_does_not_import_lightning(command):
    result = python("-X", "importtime", *command, "preview", "--schedule=Cosine", "--total_steps=10")
    assert "cosine" in result.stdout
    assert re.findall(r"\| +(torch|lightning|pytorch_lightning)$", result.stderr, re.M) == ["torch"]


def test_elsewhere_the_import_makes_short_class_names_known_to_a_stock_cli():
    program = (
        "import lightning_lr; from lightning.pytorch import cli; from lightning.pytorch.demos import boring_classes; "
        "flags = ['--trainer.callbacks+=ScheduleCallback', '--trainer.callbacks.schedule=Cosine']; "
        "print(cli.LightningCLI(boring_classes.BoringModel, args=flags, run=False).trainer.callbacks[0])"
    )
    assert python("-c", program).stdout.strip() == "ScheduleCallback(schedule=Cosine())"


def test_the_changelog_has_this_version():
    assert f"\n## {lightning_lr.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_pytorch_lightning_is_optional():
    program = (
        "import sys; sys.modules['pytorch_lightning'] = None; from tests.harness import rates; "
        "from lightning_lr import *; print(rates(ScheduleCallback(Linear()), max_steps=2))"
    )
    assert python("-c", program).stdout.strip() == "[1.0, 0.5]"


def test_every_imported_library_is_declared():
    declared = re.search(r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1].lower()
    names = [
        n.module if isinstance(n, ast.ImportFrom) else n.names[0].name
        for _, n in nodes(PACKAGE)
        if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    libraries = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"lightning_lr"}
    assert [name for name in libraries if f"{name.replace('_', '-')}>=" not in declared] == []
