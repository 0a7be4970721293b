"""Text for a terminal or a pipe."""

import shutil
import sys
import textwrap
from collections.abc import Sequence


def plain(text: object) -> str:
    """A user's name with its control characters spelt out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def width() -> int:
    return min(max(shutil.get_terminal_size((80, 24)).columns, 40), 120)


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        plain(text), width(), initial_indent=indent, subsequent_indent=indent + "  ", break_on_hyphens=False
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    """Names to the left, figures to the right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(sizes[0]), *map(str.rjust, row[1:], sizes[1:])]) for row in cells)


def can_print(text: str) -> bool:
    try:
        text.encode(sys.stdout.encoding or "utf-8")
    except UnicodeEncodeError:
        return False
    return True


def emit(text: str) -> None:
    print(text if can_print(text) else text.encode("ascii", "backslashreplace").decode())
