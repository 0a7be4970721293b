import ast
import sys

import pytest

import lightning_lr
from tests.harness import ROOT, python

PACKAGE = ROOT / "lightning_lr"
LAYERS = ["schedules", "control", "optim", "compat", "trainer"]
LIBRARIES = {"optim": {"torch"}, "compat": {"torch"}, "trainer": {"torch", "lightning", "pytorch_lightning"}}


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


def test_lightnings_private_attributes_are_touched_in_one_file():
    """Elsewhere, a private attribute must be one that this package defines, or one of these from torch."""
    known = {"_foreach_zero_", "_foreach_add_", "_version", "_get_default_store"}
    for _, node in nodes(PACKAGE):
        if isinstance(node, ast.FunctionDef):
            known.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            known.add(node.attr if isinstance(node, ast.Attribute) else node.id)
    private = ((path, node.attr) for path, node in nodes(PACKAGE) if isinstance(node, ast.Attribute))
    foreign = {path.name for path, name in private if name[0] == "_" and name[-2:] != "__" and name not in known}
    assert foreign == {"internals.py"}


def test_the_import_loads_no_extra():
    check = "import sys, lightning_lr; print({'plotext', 'lightning_lr.cli', 'lightning_lr.report'} & set(sys.modules))"
    assert python("-c", check).stdout.strip() == "set()"


def test_every_export_exists_and_is_documented():
    assert all(getattr(lightning_lr, name).__doc__ for name in lightning_lr.__all__)
