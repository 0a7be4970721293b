import gc
import importlib.util
import sys
import types

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.at_start import sitecustomize  # noqa: F401
from tests.harness import printed

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """A full collection takes a third of a second with all that the tests import, and many tests cause one."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def said():
    """The lines that rank zero has printed."""
    with printed() as lines:
        yield lines


@pytest.fixture
def timm(monkeypatch):
    """Only its schedulers, since its models need torchvision."""
    if (found := importlib.util.find_spec("timm")) is None:
        pytest.skip("timm is not installed")
    package = types.ModuleType("timm")
    package.__path__ = found.submodule_search_locations
    monkeypatch.setitem(sys.modules, "timm", package)
    package.scheduler = importlib.import_module("timm.scheduler")
    return package.scheduler
