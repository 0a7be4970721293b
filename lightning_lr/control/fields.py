"""Reads plain saved values one by one, so that any damage is named before it can do harm."""

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeVar

from lightning_lr.schedules.checks import brief

T = TypeVar("T")

_LARGEST_COUNT = 1e18
_LARGEST_NUMBER = 1e308


def damaged(reason: str) -> ValueError:
    return ValueError(
        f"The saved lightning_lr state is damaged: {reason}. Resume from another checkpoint, or delete this "
        "state from it to continue at its global_step without the plateau's history."
    )


class Fields:
    """Wraps a saved dict or list. Each method checks one entry and returns it."""

    def __init__(self, saved: object, path: str) -> None:
        if not isinstance(saved, dict | list | tuple):
            raise damaged(f"{path} is {brief(saved)}")
        self._saved: dict[Any, Any] = saved if isinstance(saved, dict) else dict(enumerate(saved))
        self._path = path

    def __contains__(self, key: object) -> bool:
        return key in self._saved

    def raw(self, key: str | int) -> Any:
        if key not in self._saved:
            raise damaged(f"{self._path} lacks {key!r}")
        return self._saved[key]

    def checked(self, key: str | int, valid: bool) -> Any:
        if not valid:
            raise damaged(f"{self._path}.{key} is {brief(self.raw(key))}")
        return self.raw(key)

    def is_set(self, key: str) -> bool:
        return self.raw(key) is not None

    def optional(self, key: str, read: Callable[..., T], *arguments: Any) -> T | None:
        """Read an entry with one of the other methods. Return None if it is left out or None."""
        return None if self._saved.get(key) is None else read(key, *arguments)

    def of_type(self, key: str | int, kind: type) -> Any:
        return self.checked(key, isinstance(self.raw(key), kind))

    def one_of(self, key: str, options: Iterable[object]) -> Any:
        return self.checked(key, isinstance(self.raw(key), str | None) and self.raw(key) in options)

    def number(self, key: str | int, lowest: float = 0, highest: float = _LARGEST_NUMBER) -> float:
        value = self.raw(key)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        self.checked(key, is_number and lowest <= value <= highest)
        return value if type(value) is int else float(value)

    def positive(self, key: str | int) -> float:
        return self.number(key, lowest=1 / _LARGEST_NUMBER)

    def ticks(self, key: str | int) -> float:
        return self.number(key, highest=_LARGEST_COUNT)

    def count(self, key: str | int, lowest: int = 0) -> int:
        """Return a whole number. It may be saved as a float, as `max_steps=1e4` was."""
        return int(self.checked(key, self.number(key, lowest, _LARGEST_COUNT) % 1 == 0))

    def section(self, key: str | int) -> "Fields":
        return Fields(self.raw(key), f"{self._path}.{key}")

    def numbers(self, key: str | int) -> list[float]:
        """Return a list of numbers, which may be negative."""
        return [self.section(key).number(index, -_LARGEST_NUMBER) for index in range(len(self.items(key)))]

    def items(self, key: str | int) -> list[Any]:
        return list(self.checked(key, isinstance(self.raw(key), list | tuple)))

    def sections(self, key: str) -> list["Fields"]:
        return [Fields(item, f"{self._path}.{key}") for item in self.items(key)]
