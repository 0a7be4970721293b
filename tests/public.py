"""Everything that the package exports, by name."""

import importlib

MODULES = [
    "lightning_lr",
    "lightning_lr.cli",
    "lightning_lr.demo",
    *(f"lightning_lr.compat.{name}" for name in ("detectron", "fairseq", "paddle", "timm", "transformers")),
]
PUBLIC = {name: getattr(module, name) for module in map(importlib.import_module, MODULES) for name in module.__all__}
