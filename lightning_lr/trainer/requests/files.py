"""Files through which a user steers a running job, on a local path or at a URL."""

import os
from typing import Any

from fsspec.core import url_to_fs


def stamp(path: str) -> object:
    """Something that changes whenever the file is touched. None if it is not there."""
    try:
        if "://" not in path:  # fsspec rounds times to floats, which may hide a touch.
            status = os.stat(os.path.expanduser(path))
            return status.st_mtime_ns, status.st_ctime_ns
        filesystem, inner = _uncached(path)
        return filesystem.info(inner)
    except OSError:
        return None


def read(path: str, most: int) -> str:
    """Its first characters. Empty if it is not there."""
    try:
        with _open(path) as file:
            return str(file.read(most).decode("utf-8-sig", "replace"))
    except OSError:
        return ""


def _open(path: str) -> Any:
    filesystem, inner = _uncached(path)
    return filesystem.open(inner, "rb")


def _uncached(url: str) -> tuple[Any, str]:
    filesystem, inner = url_to_fs(url)
    filesystem.invalidate_cache()
    return filesystem, inner
