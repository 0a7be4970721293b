"""Looks at a file through which a user steers a running job. It may be a local path or a URL."""

from typing import NamedTuple

from fsspec.core import url_to_fs

from lightning_lr.trainer.messages import Warner

# File systems have different names for the time of the last change. The first one that a file has is used.
_TIMES = ("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "modification_time", "created")
# Other entries may change while the file does not, such as a signed URL.
_CONTENTS = ("size", "ETag", "etag", "Content-MD5", "Digest")
_NOT_THERE = (404, 410)  # Statuses of HTTP.


class Sighting(NamedTuple):
    stamp: str  # It changes whenever the file is written or touched. It is empty if there is no file.
    text: str = ""


class SteeringFile:
    """Looks at one file. A look that fails never raises an error, because that would end the job."""

    def __init__(self, path: str, warn: Warner) -> None:
        self.path, self._warn = path, warn
        self._filesystem, self._inner_path = url_to_fs(path)

    def look(self, characters: int = 0) -> Sighting | None:
        """Return the file's stamp and its first characters, or None if the look has failed."""
        try:
            self._filesystem.invalidate_cache()
            info = self._filesystem.info(self._inner_path)
            if info["type"] == "directory":
                self._warn(f"{self.path} is a folder, so it cannot steer the run. Give the path of a file.")
                return Sighting("")
            stamp = [next((info[key] for key in _TIMES if key in info), None), *map(info.get, _CONTENTS)]
            return Sighting(str(stamp), self._read(characters) if characters else "")
        except Exception as error:
            # For HTTP, fsspec reports every failure as a missing file, with the real error as its cause.
            has_failed = "http" in self._filesystem.protocol and getattr(error.__cause__, "status", 0) not in _NOT_THERE
            if isinstance(error, FileNotFoundError) and not has_failed:
                return Sighting("")
            self._warn(
                f"A look at {self.path} failed with {type(error.__cause__ or error).__name__}. The run goes on "
                "unchanged, and looks again every 10 batches. If this lasts, check the path and the permissions.",
                topic=f"failed look at {self.path}",
            )
            return None

    def _read(self, characters: int) -> str:
        with self._filesystem.open(self._inner_path, "rb") as file:
            return str(file.read(characters).decode("utf-8-sig", "replace"))
