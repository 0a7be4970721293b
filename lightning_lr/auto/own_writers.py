"""Finds code of the user's that sets the rate by hand, which is a schedule of its own."""

import dis
import inspect
from itertools import pairwise
from types import FunctionType

from lightning.pytorch import Trainer

from lightning_lr.trainer.adapters import internals, other_callbacks

_BEFORE_TRAINING = ("__init__", "setup", "configure_optimizers", "on_fit_start", "on_load_checkpoint")


def find(trainer: Trainer) -> str | None:
    """Return the name of a method of the module or of a callback that assigns to a group's "lr"."""
    for holder in (trainer.lightning_module, *other_callbacks.callbacks_of(trainer)):
        for cls in type(holder).__mro__:
            is_foreign = internals.is_lightnings(cls) or cls.__module__.startswith(("lightning_lr.", "torch."))
            for name, method in () if is_foreign else vars(cls).items():
                is_in_use = name not in _BEFORE_TRAINING and inspect.getattr_static(holder, name, None) is method
                if is_in_use and isinstance(method, FunctionType) and _sets_the_rate(method):
                    return f"{cls.__name__}.{name}"
    return None


def _sets_the_rate(function: FunctionType) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    if "param_groups" not in code.co_names:
        return False
    pairs = pairwise(dis.get_instructions(code))
    return any(key.argval == "lr" and then.opname in ("STORE_SUBSCR", "DUP_TOP_TWO", "COPY") for key, then in pairs)
