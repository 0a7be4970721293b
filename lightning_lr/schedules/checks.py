"""Checks of single arguments, each failing with the argument's name and the remedy."""

import contextlib
import difflib
import math
import os
import reprlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from lightning_lr.schedules.secrets import hide_in_path, hide_in_text

MAX_SIZE = 10_000
_SIGNATURE = "lightning_lr: "

# Other libraries' words, and ours for them. The nearest spelling would mislead.
_OTHER_LIBRARIES = {
    **dict.fromkeys(["warmup_ratio", "warmup_steps", "warmup_epochs", "warmup_iters", "num_warmup_steps"], ("warmup",)),
    **dict.fromkeys(["end_value", "min_value", "min_lr", "lr_min", "eta_min", "lr_end"], ("end_value", "min_value")),
    **dict.fromkeys(["end_factor", "min_factor", "min_lr_rate"], ("end_factor", "min_factor")),
    **dict.fromkeys(
        ["t_max", "total_iters", "total_steps", "num_training_steps", "max_steps"], ("total_steps", "length")
    ),
    "step_size": ("every",),
}


class _Short(reprlib.Repr):
    """Hides secrets before it shortens a text, since half a URL could no longer be recognized."""

    def repr1(self, x: Any, level: int) -> str:
        is_path = isinstance(x, str | bytes | os.PathLike)
        if is_path and (shown := hide_in_path(x)) != str(x):
            return self.repr_str(shown, level)
        return super().repr1(x, level)


_SHORT = _Short()
_SHORT.maxstring = _SHORT.maxother = 80


class ScheduleWarning(UserWarning):
    """The category of all this library's warnings. Each message also starts with "lightning_lr:".

    Example:
        >>> import warnings
        >>> from lightning_lr import ScheduleWarning
        >>> warnings.simplefilter("error", ScheduleWarning)  # Stop the run instead of warning.
    """


def signed(message: str) -> str:
    """Return a message as the user gets it: under our name, and without the secrets of any URL."""
    return _SIGNATURE + hide_in_text(message)


def warn(message: str) -> None:
    warnings.warn(signed(message), ScheduleWarning, stacklevel=2)


@contextlib.contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Hold back all warnings. Afterwards, the list has the messages of our own."""
    ours: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield ours
    ours += [str(each.message).removeprefix(_SIGNATURE) for each in caught if each.category is ScheduleWarning]


def brief(value: object) -> str:
    try:
        return _SHORT.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"


def suggestion(typed: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    spellings = {name.lower(): name for name in known}
    if meant := [name for name in _OTHER_LIBRARIES.get(str(typed)[:80].lower(), ()) if name in spellings]:
        return f" Did you mean {meant[0]!r}?"
    nearest = difflib.get_close_matches(str(typed)[:80].lower(), spellings, n=1, cutoff=cutoff)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def number(name: str, value: Any, *, above: float | None = None, at_most: float = math.inf) -> float:
    """A finite number, 0 or more. Text is read too, since YAML leaves `1e-4` as text."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        result = math.nan
    high_enough = result >= 0 if above is None else result > above
    if not (math.isfinite(result) and high_enough and result <= at_most):
        lower = "of 0 or more" if above is None else f"above {above:g}"
        upper = f" and at most {at_most:g}" if at_most < math.inf else ""
        raise ValueError(f"{name}={brief(value)} is not valid: give a finite number {lower}{upper}.")
    return result


def whole_number(name: str, value: Any, *, at_least: int = 0) -> int:
    try:
        result = number(name, value)
    except ValueError:
        result = -1.0
    if result < at_least or not result.is_integer():
        raise ValueError(f"{name}={brief(value)} is not valid: give a whole number of {at_least} or more.")
    return value if isinstance(value, int) else int(result)


def options_of(choices: Any) -> tuple[str, ...]:
    """The words of a type from `choices.py`."""
    return get_args(get_args(choices)[0])


def choice(name: str, value: object, options: Any) -> Any:
    """One of `options`, in any case and spacing. They are a tuple, or a type from `choices.py`."""
    known = options if isinstance(options, tuple) else options_of(options)
    typed = value.strip().lower() if isinstance(value, str) else value
    if typed not in known:
        listed = ", ".join(map(repr, known))
        raise ValueError(f"{name}={brief(value)} is not valid: choose from {listed}.{suggestion(typed, known)}")
    return str(typed)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name}={brief(value)} is not valid: give True or False.")
    return value


def items(name: str, value: Any, example: str) -> list[Any]:
    """A non-empty list, from anything with a length that is not text."""
    if isinstance(value, str | bytes | dict) or not hasattr(value, "__len__") or len(value) == 0:
        raise ValueError(f"{name}={brief(value)} is not valid: give a list such as {example}.")
    check_size(name, len(value))
    return list(value)


def listed_before(cls: type, mixin: type, base: str) -> None:
    """Behind that base class, a mixin would silently do nothing."""
    if any(earlier.__name__ == base for earlier in cls.__mro__[: cls.__mro__.index(mixin)]):
        raise TypeError(f"{mixin.__name__} must come before {base}: class {cls.__name__}({mixin.__name__}, {base}).")


def check_size(name: str, size: int) -> None:
    if size > MAX_SIZE:
        raise ValueError(
            f"{name} has more than {MAX_SIZE:,} entries, which is the limit. "
            "Use Repeat or Function for so long a pattern."
        )
