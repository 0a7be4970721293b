"""Hides the parts of a URL that may be secret: the user and password, and the query."""

import contextlib
import re
import traceback
from collections.abc import Iterator

_HIDDEN = "***"
_SCHEME = r"[A-Za-z][\w+.-]{1,30}:(?://|/(?=[^/\s]))"  # `Path` leaves only one of the slashes.
_WHOLE_URL = re.compile(rf"({_SCHEME})(.*)", re.DOTALL)
_URL_IN_TEXT = re.compile(rf"({_SCHEME})(\S*[^\s'\"),.\]])")


def hide_in_path(path: object) -> str:
    """Return a path or a URL as it may be shown."""
    return _WHOLE_URL.sub(_without_secrets, str(path))


def hide_in_text(text: str) -> str:
    """Return a text with every URL in it as it may be shown. There, a URL ends at the first space."""
    return _URL_IN_TEXT.sub(_without_secrets, text)


@contextlib.contextmanager
def hidden_in_errors() -> Iterator[None]:
    """Replace another library's error, if it or one of its causes would print a secret."""
    try:
        yield
    except Exception as error:
        printed = "".join(traceback.format_exception(error, limit=0))
        if hide_in_text(printed) == printed:
            raise
        kind = next((each for each in (FileNotFoundError, OSError, TypeError) if isinstance(error, each)), ValueError)
        raise kind(hide_in_text(str(error))).with_traceback(error.__traceback__) from None


def _without_secrets(url: re.Match[str]) -> str:
    scheme, rest = url.groups()
    address, question_mark, query = rest.partition("?")
    if "@" in query and ":" in address:  # The question mark may lie within a password.
        return scheme + _HIDDEN
    user, _, host_and_path = address.rpartition("@")
    if user and (":" in user or "/" not in user):
        address = f"{_HIDDEN}@{host_and_path}"
    return scheme + address + (f"?{_HIDDEN}" if question_mark else "")
