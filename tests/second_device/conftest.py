import os
from unittest import mock

import pytest
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only

from tests.second_device import device


@pytest.fixture(autouse=True)
def _installed():
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip(f"torch {torch.__version__} is too old for a device that is written in Python")
    device.install()
    with mock.patch.dict(os.environ):  # Ranks that are threads leave their settings in the process.
        yield
    rank_zero_only.rank = 0
