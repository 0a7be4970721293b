"""Lengths as people type them: `500`, `"500 steps"`, `"2ep"`, `"5%"`."""

import numbers
import re
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple

from lightning_lr.schedules.checks import brief

Length = int | float | str

MAX_LENGTH = 10**15  # Floats still count in ones here.
WHOLE_RUN = "100%"

_MAX_CHARACTERS = 64
_TEXT = re.compile(r"(\+?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)\s*([a-z%]*(?: [a-z]+)?)", re.ASCII)
_THOUSANDS = re.compile(r"\+?[1-9]\d{0,2}\.\d{3}")  # Much of Europe writes a thousand as 1.000.
_COUNTS = ("", " steps", " samples", " tokens")
_UNITS = {
    "": ("", 1),
    "%": ("%", 1),
    **dict.fromkeys(["step", "steps"], (" steps", 1)),
    **dict.fromkeys(["ep", "epoch", "epochs"], ("ep", 1)),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], ("s", 1)),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], ("s", 60)),
    **dict.fromkeys(["h", "hr", "hour", "hours"], ("s", 3600)),
    **dict.fromkeys(["d", "day", "days"], ("s", 86400)),
    **dict.fromkeys(["sample", "samples"], (" samples", 1)),
    **dict.fromkeys(["tok", "token", "tokens"], (" tokens", 1)),
}
_UNITS |= {
    f"{prefix}{space}{word}": (unit, multiple)
    for word, (unit, _) in _UNITS.items()
    if unit in (" steps", " samples", " tokens")
    for prefix, multiple in (("k", 10**3), ("m", 10**6), ("b", 10**9), ("g", 10**9), ("t", 10**12))
    for space in ("", " ")
} | {"k": ("", 10**3)}  # A bare "5m" might be minutes, and "1B" is more likely tokens than steps.

BUDGET_UNITS = {" samples": "sample", " tokens": "token", "s": "second"}


class Amount(NamedTuple):
    """A parsed length. The unit is `""` (ticks), `" steps"`, `"ep"`, `"%"` or one of `BUDGET_UNITS`."""

    size: Decimal
    unit: str


def parse(value: object, name: str = "length") -> Amount:
    def refuse(reason: str) -> ValueError:
        return ValueError(f"{name}={brief(value)} {reason}.")

    spellings = (
        'write a count (500), "500 steps", epochs ("2ep"), a share of the run ("5%") or of a budget ("2M tokens")'
    )
    too_long = f"is beyond the limit of {MAX_LENGTH:.0e}: give a shorter length"
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise refuse(f"is not a length: {spellings}")
    if isinstance(value, int) and value > MAX_LENGTH:  # Too many digits to print, perhaps.
        raise refuse(too_long)
    text = "-" if isinstance(value, int) and value < 0 else " ".join(str(value)[: 2 * _MAX_CHARACTERS].lower().split())
    if text.startswith("-"):
        raise refuse("is negative: a length is 0 or more")
    match = _TEXT.fullmatch(text) if len(text) <= _MAX_CHARACTERS else None
    if match is None or match[2] not in _UNITS:
        raise refuse(f"is not a length: {spellings}")
    unit, multiple = _UNITS[match[2]]
    size = Decimal(match[1]) * multiple
    if isinstance(value, str) and multiple == 1 and unit in _COUNTS and _THOUSANDS.fullmatch(match[1]):
        raise refuse(f"is ambiguous: write {match[1].replace('.', '')} for thousands, or {float(match[1]):g}")
    if unit == "" and size == 1 and not match[1].lstrip("+").isdigit():
        raise refuse('is ambiguous: write 1 for one step or epoch, or "100%" for the whole run')
    if unit == "" and 0 < size < 1:
        size, unit = size * 100, "%"
    if unit == "%" and size > 100:
        raise refuse('is more than the whole run: give at most "100%", or a count of steps')
    if size > MAX_LENGTH:
        raise refuse(too_long)
    if unit in _COUNTS and size != size.to_integral_value():
        raise refuse(f"is not a whole number: {spellings}")
    return Amount(size, unit)


def normalize(name: str, value: object, *, positive: bool = False) -> int | str:
    """The one spelling that a length is stored and compared in."""
    size, unit = parse(value, name)
    if size == 0 and positive:
        raise ValueError(f"{name}={brief(value)} is empty: give a length above 0.")
    if unit == "" or size == 0:
        return int(size)
    digits = f"{size.normalize():f}"
    return f"{digits if len(digits) < 40 else size.normalize()}{unit}"


def exceeds(first: Length, second: Length) -> bool:
    """Whether `first` is the longer in every run. Different units cannot be compared yet."""
    a = parse(first)
    b = parse(second)
    return (a.unit == b.unit or b.size == 0) and a.size > b.size


def check_ascending(name: str, lengths: list[int | str]) -> None:
    for earlier, later in pairwise(lengths):
        if exceeds(earlier, later):
            raise ValueError(f"{name} are not sorted: {earlier!r} stands before {later!r}. Put them in order.")
