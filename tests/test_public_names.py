"""The names that the manual documents exist, and every exported name is documented."""

import pkgutil
import re

from tests.harness import ROOT
from tests.public import PUBLIC


def test_the_documented_names_are_the_exported_ones():
    reference = (ROOT / "docs/reference.md").read_text()
    documented = [pkgutil.resolve_name(name) for name in re.findall(r"auto(?:class|function):: ([\w.]+)", reference)]
    for module in map(pkgutil.resolve_name, re.findall(r"automodule:: ([\w.]+)", reference)):
        documented += [getattr(module, name) for name in module.__all__]
    only_returned = {"PeakSearch", "Preview"}
    assert {each.__name__ for each in documented} == PUBLIC.keys() | only_returned
