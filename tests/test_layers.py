import ast
import graphlib
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest

import lightning_lr
from lightning_lr import Constant
from lightning_lr.control.controller import Controller
from lightning_lr.control.plan import Plan
from lightning_lr.control.state import State
from lightning_lr.schedules.run import Run
from lightning_lr.trainer.adapters import internals
from tests.harness import ROOT, python

PACKAGE = ROOT / "lightning_lr"
LAYERS = ["schedules", "control", "optim", "compat", "trainer", "report", "tuning"]
WITH_LIGHTNING = {"torch", "lightning", "typing_extensions", "fsspec", "yaml"}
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
    allowed |= {"lightning_lr.old_pickles"} if layer not in ("schedules", "control") else set()
    for path, node in nodes(PACKAGE / layer):
        if isinstance(node, ast.Import | ast.ImportFrom) and not is_only_for_the_type_of_a_search(path, node):
            for module in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                assert ".".join(module.split(".")[: 2 if module.startswith("lightning_lr") else 1]) in allowed, path


FEATURES = {"binding", "budget", "plateau", "recovery", "requests"}
SHARED = {"adapters", "checkpoint", "messages", "options", "rule", "state"}
FOR_USERS = {"__init__", "callback", "module"}


def imported_from_trainer(folder):
    """Each file of a folder, with each module of `trainer/` that it imports."""
    for path, node in nodes(PACKAGE / "trainer" / folder):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_lr.trainer"):
            yield from ((path, f"{node.module}.{alias.name}".split(".")[2:]) for alias in node.names)


def test_the_trainer_layer_has_its_layout_and_the_tests_mirror_it():
    parts = {path.stem for path in (PACKAGE / "trainer").iterdir() if path.name != "__pycache__"}
    assert parts == FEATURES | SHARED | FOR_USERS | {"fit", "workarounds"}
    tested = {path.parent.name for path in (ROOT / "tests" / "trainer").glob("*/test_*.py")}
    assert tested >= FEATURES | {"adapters", "fit", "workarounds"}


@pytest.mark.parametrize("folder", [*sorted(FEATURES), "adapters", "state"])
def test_the_features_do_not_import_each_other(folder):
    for path, module in imported_from_trainer(folder):
        # The tracker only says where the loop stands. DivergenceRecovery is a callback of its own, which joins the fit.
        may_use_fit = module[:2] == ["fit", "tracker"] or (folder == "recovery" and module[0] in ("fit", "callback"))
        assert module[0] in SHARED | {folder} or (may_use_fit and folder in FEATURES), (path, module)


def test_only_the_controller_reaches_its_state():
    controller = Controller(Plan(Constant(), None, Run()), state := State("lr", []))
    assert [name for name in dir(controller) if getattr(controller, name) is state] == ["_state"]
    reaching = {path.name for path, node in nodes(PACKAGE) if isinstance(node, ast.Attribute) and node.attr == "_state"}
    assert reaching == {"controller.py"}


def private_attributes(source):
    """Those used on anything but the package's own objects, as attributes or as text for `getattr` and `vars`."""
    attributes = [(path, node) for path, node in source if isinstance(node, ast.Attribute)]
    ours = {node.name for _, node in source if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {node.id for _, node in source if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    ours |= {n.attr for _, n in attributes if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
    used = [(path, node.attr) for path, node in attributes]
    fragments = {part for _, node in source if isinstance(node, ast.JoinedStr) for part in node.values}
    texts = [(path, node) for path, node in source if isinstance(node, ast.Constant) and node not in fragments]
    used += [(path, node.value) for path, node in texts if type(node.value) is str]
    private = {(path, name) for path, name in used if re.fullmatch(r"_[a-z]\w*", name)}
    return {(path, name) for path, name in private if name not in ours and not name.startswith("_lightning_lr")}


def test_the_check_sees_attributes_that_are_written_or_reached_through_text():
    code = "loop._steps += 1; self._own = getattr(loop, '_a', vars(loop)['_b']); getattr(self, '_own')"
    found = private_attributes([("file", node) for node in ast.walk(ast.parse(code))])
    assert {name for _, name in found} == {"_steps", "_a", "_b"}


def test_every_private_attribute_is_listed_and_lightnings_are_kept_in_their_files():
    conventions = {"_replace", "_asdict", "_repr_png_", "_target_", "_partial_"}  # Of Python, IPython and Hydra.
    probed = {name for paths in internals.REQUIRED.values() for path in paths for name in path.split(".")}
    source = [(path, node) for path, node in nodes(PACKAGE) if path.name != "old_pickles.py"]
    listing = ast.parse((PACKAGE / "trainer/adapters/internals.py").read_text()).body
    last_listed = max(node.end_lineno for node in listing if isinstance(node, ast.Assign))
    source = [(p, n) for p, n in source if p.name != "internals.py" or getattr(n, "lineno", 0) > last_listed]
    found = {(path, name) for path, name in private_attributes(source) if name not in conventions}
    lightnings = {(path, name) for path, name in found if name not in internals.OF_OTHER_LIBRARIES}
    assert {name for _, name in lightnings} == {name for name in probed if name[0] == "_"} - {"_clip_gradients"}
    assert {name for _, name in found} >= set(internals.OF_OTHER_LIBRARIES)
    assert all(path.name == "internals.py" or path.parent.name == "workarounds" for path, _ in lightnings)


def test_the_listed_attributes_of_other_libraries_exist():
    """Each is looked up in the installed source of its library, since many exist only on some objects."""
    for name, module in internals.OF_OTHER_LIBRARIES.items():
        imported = importlib.import_module(module)
        assert hasattr(imported, name) or re.search(rf"\b{name}\b", inspect.getsource(imported)), name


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


def test_every_imported_library_is_declared():
    declared = re.search(r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1].lower()
    names = [
        n.module if isinstance(n, ast.ImportFrom) else n.names[0].name
        for _, n in nodes(PACKAGE)
        if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    libraries = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"lightning_lr"}
    assert [name for name in libraries if f"{name.replace('_', '-')}>=" not in declared] == []
