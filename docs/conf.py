"""Builds the manual as a site: `make docs`. Every warning is an error there."""

import importlib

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


def setup(app):
    app.connect("env-check-consistency", report_missing_entries)
