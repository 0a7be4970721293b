"""Notices that a user has touched the file which asks for the cooldown."""

from lightning.pytorch import Trainer

from lightning_lr.trainer.reporter import say
from lightning_lr.trainer.requests.files import Sighting, SteeringFile


class TriggerFile:
    """Compares the file with what the run first found there, also in an earlier job. Its calls are collective."""

    def __init__(self, trainer: Trainer, path: str, first_seen: tuple[str, str] | None) -> None:
        self._trainer = trainer
        self._file = SteeringFile(trainer, path)
        is_same_file = first_seen is not None and first_seen[0] == self._file.name
        # The file's name and stamp, on rank zero. It stays None until a look has worked.
        self.first_seen = first_seen if is_same_file else None
        self.was_touched_before_the_job = trainer.strategy.broadcast(self._has_changed(self._file.at_first))

    def was_touched(self) -> bool:
        sighting = self._file.look() if self._trainer.is_global_zero else None
        return self._trainer.strategy.broadcast(self._has_changed(sighting))

    def _has_changed(self, sighting: Sighting | None) -> bool:
        if sighting is None:
            return False
        if self.first_seen is None:
            self.first_seen = self._file.name, sighting.stamp
            if sighting.stamp:
                say(
                    f"The trigger file {self._file.name} is from before this run. Touch it again to start the cooldown."
                )
        return sighting.stamp not in ("", self.first_seen[1])
