"""The public names and their arguments, as plain values. `python -m tests.frozen.public_api` prints them."""

import importlib
import inspect
import json

MODULES = [
    "lightning_lr",
    "lightning_lr.cli",
    "lightning_lr.demo",
    *(f"lightning_lr.compat.{name}" for name in ("detectron", "fairseq", "paddle", "timm", "transformers")),
]
NOT_OURS = ("ScheduleCLI", "ScheduleWarning")  # They take the arguments of their base classes.


def arguments(function):
    """The name, kind and default of each argument."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """What this package gives a class, apart from the hooks that only Lightning calls."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lightning_lr")]
    names = {name for base in ours for name in vars(base) if not name.startswith(("_", "on_"))}
    found = {name: getattr(cls, name) for name in sorted(names)}
    return {name: arguments(member) if inspect.isroutine(member) else None for name, member in found.items()}


def describe():
    api = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            api[f"{module.__name__}.{name}"] = None if name in NOT_OURS else arguments(thing)
            if isinstance(thing, type):
                api |= {f"{module.__name__}.{name}.{member}": taken for member, taken in members(thing).items()}
    return api


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(taken)}" for name, taken in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
