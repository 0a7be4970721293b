"""Random mixtures of features, with a resume from any hook. Every update must use the oracle's rate.

`FUZZ_CASES` sets how many there are. Each is fixed by its number.
"""

import os
from pathlib import Path

import pytest

from tests.fuzz.mixture import Run, draw, go_back_to_saved_files

pytestmark = pytest.mark.slow


@pytest.mark.timeout(30)
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_CASES", "50"))))
def test_a_random_mixture(seed, record_property):
    case = draw(seed)
    Path("files").mkdir()
    whole = Run(case)
    met = whole.check()
    if whole.saved is not None:
        go_back_to_saved_files()
        met = Run(case, whole).check()
    record_property("features", sorted(met))
