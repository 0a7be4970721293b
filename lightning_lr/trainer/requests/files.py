"""Looks at a file through which a user steers a running job. It may be a local path or a URL."""

import hashlib
from typing import NamedTuple

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

from lightning_lr.schedules.secrets import hide_in_path
from lightning_lr.trainer.reporter import warn

# File systems have different names for the time of the last change. The first one that a file has is used.
_TIMES = ("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "modification_time", "created")
# Other entries may change while the file does not, such as a signed URL.
_CONTENTS = ("size", "ETag", "etag", "Content-MD5", "Digest")
_NOT_THERE = (404, 410)  # Statuses of HTTP.


class Sighting(NamedTuple):
    stamp: str  # It changes whenever the file is written or touched. It is empty if there is no file.
    content: bytes = b""
    is_folder: bool = False

    @property
    def version(self) -> str:
        """What a checkpoint remembers of the file. A mistaken path must not put another file's text there."""
        return hashlib.sha256(f"{self.stamp} {self.content.decode('utf-8-sig', 'replace')}".encode()).hexdigest()


class SteeringFile:
    """Looks at one file. Creating one is a collective call, which refuses a path that cannot be a file.

    A look that fails never raises an error, because that would end the job.
    """

    def __init__(self, trainer: Trainer, path: str) -> None:
        self._trainer = trainer
        self.name = hide_in_path(path)
        try:
            self._filesystem, self._inner_path = url_to_fs(path)
        except Exception as error:  # Its text may quote the whole URL.
            raise ValueError(
                f"{self.name} cannot be opened ({type(error).__name__}). Check it, and that fsspec has the package "
                "for its protocol."
            ) from None
        self.at_first = self.look() if trainer.is_global_zero else None
        if trainer.strategy.broadcast(self.at_first is not None and self.at_first.is_folder):
            raise ValueError(f"{self.name} is a folder, so it cannot steer the run. Give the path of a file.")

    def look(self, most_bytes: int = 0) -> Sighting | None:
        """Return the file's stamp and its first bytes, or None if the look has failed."""
        try:
            self._filesystem.invalidate_cache()
            info = self._filesystem.info(self._inner_path)
            if info["type"] == "directory":
                return Sighting("", is_folder=True)
            stamp = [next((info[key] for key in _TIMES if key in info), None), *map(info.get, _CONTENTS)]
            return Sighting(str(stamp), self._read(most_bytes) if most_bytes else b"")
        except Exception as error:
            # For HTTP, fsspec reports every failure as a missing file, with the real error as its cause.
            has_failed = "http" in self._filesystem.protocol and getattr(error.__cause__, "status", 0) not in _NOT_THERE
            if isinstance(error, FileNotFoundError) and not has_failed:
                return Sighting("")
            cause = type(error.__cause__ or error).__name__
        # Outside the handler: a warning that is raised as an error would carry the URL along as its context.
        warn(
            self._trainer,
            f"A look at {self.name} failed with {cause}. The run goes on unchanged, and looks again every 10 batches. "
            "If this lasts, check the path and the permissions.",
            topic=f"failed look at {self.name}",
        )
        return None

    def _read(self, most_bytes: int) -> bytes:
        with self._filesystem.open(self._inner_path, "rb") as file:
            return bytes(file.read(most_bytes))
