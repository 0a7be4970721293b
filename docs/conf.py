"""Builds the manual as a site: `make docs`. Every warning is an error there."""

import importlib
import re

from sphinx.util import logging

import lightning_lr
from lightning_lr import compat

project, release = "lightning_lr", lightning_lr.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", f"lightning_lr {release}", False
default_role = "code"
smartquotes = False  # Quoted words are values, to be pasted.
myst_heading_anchors = 3
add_module_names = False
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False  # Lightning's hooks are in its own manual.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

MODULES = [
    "lightning_lr",
    *(f"lightning_lr.{name}" for name in ("cli", "demo", *map("compat.{}".format, compat.__all__))),
]


def report_missing_entries(app, environment):
    entries = environment.get_domain("py").objects
    for module in MODULES:
        for name in importlib.import_module(module).__all__:
            if f"{module}.{name}" not in entries:
                logging.getLogger(__name__).warning(f"{module}.{name} has no entry in reference.md")


def take_the_methods_in(app, page, source):
    """They lie beside the benchmarks, outside the site's folder."""
    if page == "benchmarks":
        text = (app.srcdir.parent / "benchmarks" / "README.md").read_text()
        source[0] = re.sub(r"\]\((\w+\.py)\)", r"](../benchmarks/\1)", text).replace("../docs/", "")
    source[0] = source[0].replace("(../benchmarks/README.md", "(benchmarks.md")


def setup(app):
    app.connect("source-read", take_the_methods_in)
    app.connect("env-check-consistency", report_missing_entries)
