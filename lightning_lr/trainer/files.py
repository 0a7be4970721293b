"""Files through which a user steers a running job, on a local path or at a URL."""

import functools
import os
from typing import Any

from fsspec.core import url_to_fs


def stamp(path: str) -> object:
    """Something that changes whenever the file is touched. None if it is not there."""
    try:
        if "://" not in path:  # fsspec rounds times to floats, which may hide a touch.
            status = os.stat(os.path.expanduser(path))
            return status.st_mtime_ns, status.st_ctime_ns
        filesystem, inner = url_to_fs(path)
        filesystem.invalidate_cache()
        return filesystem.info(inner)
    except OSError:
        return None


@functools.lru_cache
def _located(path: str, folder: str) -> Any:
    """Parsing the path costs more than reading the file."""
    return url_to_fs(path)


def read(path: str, most: int) -> str:
    """Its first characters. Empty if it is not there."""
    filesystem, inner = _located(path, os.getcwd())
    try:
        filesystem.invalidate_cache()
        with filesystem.open(inner, "rb") as file:
            return str(file.read(most).decode("utf-8-sig", "replace"))
    except OSError:
        return ""
