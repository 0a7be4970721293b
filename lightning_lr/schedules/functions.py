"""Names for users' functions, so that a schedule holding one has a plain form.

A name only ever leads back to a function that this process has already put into a schedule. Looking it up
in a module instead would let a checkpoint choose the code that runs.
"""

import contextlib
import hashlib
import re
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_KNOWN: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()


def path_of(thing: type | types.FunctionType) -> str:
    # A spawned process knows the main script under another name.
    return f"{thing.__module__.replace('__mp_main__', '__main__')}.{thing.__qualname__}"


def is_local(thing: object) -> bool:
    """Whether it is a lambda or a closure."""
    return isinstance(thing, types.FunctionType) and "<" in thing.__qualname__


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, Absent):
        return function.name
    if isinstance(function, types.MethodType):
        return name_of(function.__func__)
    if not isinstance(function, types.FunctionType):
        return _without_addresses(function)
    if not is_local(function):
        return path_of(function)
    # Lambdas and closures share names, so their code and the numbers they hold tell them apart.
    code = function.__code__
    held = [cell.cell_contents for cell in function.__closure__ or ()] + list(function.__defaults__ or ())
    constants = [value for value in (*code.co_consts, *held) if isinstance(value, int | float | str)]
    digest = hashlib.blake2b(repr((code.co_code, code.co_names, constants)).encode(), digest_size=4)
    return f"{path_of(function)}#{digest.hexdigest()}"


def _without_addresses(thing: object) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(thing))


@dataclass(frozen=True)
class Absent:
    """A function known only by name. A checkpoint holding one still opens; training with it fails."""

    name: str

    def __call__(self, *args: object) -> float:
        function = _KNOWN.get(self.name)
        if function is None:
            raise ValueError(
                f"the function {self.name} was saved by name only. Build the schedule from it in this "
                "process, for example by passing it to load_from_checkpoint. For spawned processes, define "
                "it with def at the top of a module."
            )
        return float(function(*args))


def remember(function: Callable[..., Any] | str) -> Callable[..., Any]:
    """Note a function under its name, or find the one that a name stands for."""
    if isinstance(function, str):
        return _KNOWN.get(function, Absent(function))
    if not isinstance(function, Absent):
        with contextlib.suppress(TypeError):  # Some callables cannot be weakly referenced.
            _KNOWN[name_of(function)] = function
    return function
