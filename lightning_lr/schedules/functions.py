"""Names for users' functions, so that a schedule holding one has a plain form.

A name only ever leads back to a function that this process has already put into a schedule. Looking it up
in a module instead would let a checkpoint choose the code that runs.
"""

import contextlib
import functools
import hashlib
import inspect
import re
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# The live functions under each name. Closures, methods and callable objects may share one.
_KNOWN: dict[str, list["weakref.ref[Callable[..., Any]]"]] = {}


def path_of(thing: type | types.FunctionType) -> str:
    # A spawned process knows the main script under another name.
    return f"{str(thing.__module__).replace('__mp_main__', '__main__')}.{thing.__qualname__}"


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


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with that many arguments, as far as its signature tells."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It has none.
        pass
    return True


def with_total(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the step and the total, from one that may take just the step."""
    return function if accepts(function, 2) else functools.partial(_without_total, function)


def _without_total(function: Callable[[int], float], step: int, total: object) -> float:
    return function(step)


def _without_addresses(thing: object) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(thing))


@dataclass(frozen=True)
class Absent:
    """A function known only by name. A checkpoint holding one still opens; training with it fails."""

    name: str

    def __call__(self, *args: object) -> float:
        functions = _functions_named(self.name)
        if len(functions) > 1:
            raise ValueError(
                f"the name {self.name} is ambiguous: several functions of this process share it, and differ in what "
                "they hold. Build the schedule from the one that you mean, for example by passing it to "
                "load_from_checkpoint."
            )
        if not functions:
            raise ValueError(
                f"the function {self.name} was saved by name only. Build the schedule from it in this "
                "process, for example by passing it to load_from_checkpoint. For spawned processes, define "
                "it with def at the top of a module."
            )
        return float(with_total(functions[0])(*args) if len(args) == 2 else functions[0](*args))


def _contents(function: Callable[..., Any]) -> object:
    """What a function holds that its name may not tell."""
    if isinstance(function, types.FunctionType):
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return cells, function.__defaults__, function.__kwdefaults__
    if isinstance(function, functools.partial):
        return function.func, function.args, function.keywords
    owner = getattr(function, "__self__", function)
    return getattr(owner, "__dict__", owner) if "__eq__" not in vars(type(owner)) else owner


def _hold_the_same(first: Callable[..., Any], second: Callable[..., Any]) -> bool:
    try:
        return bool(_contents(first) == _contents(second))
    except (RuntimeError, ValueError):  # Arrays have no one truth value.
        return False


def _functions_named(name: str) -> list[Callable[..., Any]]:
    """The latest one, and those that differ from it."""
    live = [function for reference in reversed(_KNOWN.get(name, [])) if (function := reference()) is not None]
    return live[:1] + [other for other in live[1:] if not _hold_the_same(live[0], other)]


def remember(function: Callable[..., Any] | str) -> Callable[..., Any]:
    """Note a function under its name, or find the one that a name stands for."""
    if isinstance(function, str):
        found = _functions_named(function)
        return found[0] if len(found) == 1 else Absent(function)
    if not isinstance(function, Absent):
        name = name_of(function)
        others = [
            reference for reference in _KNOWN.get(name, []) if reference() is not None and reference() is not function
        ]
        with contextlib.suppress(TypeError):  # Some callables cannot be weakly referenced.
            _KNOWN[name] = [*others, weakref.ref(function)]
    return function
