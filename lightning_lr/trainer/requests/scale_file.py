"""Reads the factor that a user writes into a file while the job runs."""

import time

import yaml
from lightning.pytorch import Trainer

from lightning_lr.schedules import checks
from lightning_lr.trainer.reporter import say, warn
from lightning_lr.trainer.requests.files import Sighting, SteeringFile

_MOST_BYTES = 200
_TIME_TO_FINISH_WRITING = 0.05  # Seconds.
_LOWEST_USUAL = 0.01  # A bare number at or below this may be meant as a rate.
_HIGHEST_USUAL = 10  # One above this may be meant as a percentage.
_TIMES = "xX\N{MULTIPLICATION SIGN}"


class ScaleFile:
    """Gives the factor in each new version of the file once. Only rank zero looks at it."""

    def __init__(self, trainer: Trainer, path: str, seen: str | None, is_fresh_run: bool) -> None:
        self._trainer = trainer
        self._file = SteeringFile(trainer, path)
        self._is_left_over = is_fresh_run and seen is None  # Whatever the first look finds is an earlier run's.
        self.seen = seen  # The version that has been dealt with.

    def pass_over(self) -> None:
        """Ignore what the file holds now."""
        if (sighting := self._look()) is not None:
            self._note(sighting)

    def new_factor(self) -> float | None:
        """Return the factor in the file, or None if no factor has been written since the last look."""
        sighting = self._look()
        if sighting is None or sighting.version == self.seen:
            return None
        if self._is_left_over:
            if sighting.content.strip():
                say(f"The scale file {self._file.name} is from before this run. Write it again to apply it.")
            self._note(sighting)
            return None
        if not sighting.content.strip() or self._is_being_written(sighting):
            return None
        self._note(sighting)
        try:
            return _factor_in(sighting.content)
        except ValueError as error:
            warn(self._trainer, f"The scale file {self._file.name} was not applied: {error}", topic=sighting.version)
            return None

    def _look(self) -> Sighting | None:
        return self._file.look(_MOST_BYTES + 1)

    def _note(self, sighting: Sighting) -> None:
        self.seen = sighting.version
        self._is_left_over = False

    def _is_being_written(self, sighting: Sighting) -> bool:
        time.sleep(_TIME_TO_FINISH_WRITING)
        return self._look() != sighting


def _factor_in(content: bytes) -> float | None:
    """Return the factor that these bytes spell, or None if they spell nothing."""
    if len(content) > _MOST_BYTES:
        raise ValueError(f"it is longer than {_MOST_BYTES} bytes. Write one factor into it, such as 0.5.")
    try:
        text = yaml.load(content, yaml.BaseLoader)  # It knows the encodings, and builds nothing but text.
        if text is None:
            return None
        number = text.strip(_TIMES) if isinstance(text, str) else None
        factor = checks.number("scale", number, above=0)
    except (ValueError, yaml.YAMLError):
        raise ValueError("it holds no positive finite number. Write one factor into it, such as 0.5.") from None
    if number == text and not _LOWEST_USUAL < factor <= _HIGHEST_USUAL:
        raise ValueError(
            f"{text} may be meant as a rate or a percentage, but the file takes a factor, such as 0.5. To multiply "
            f"by {text}, write x{text}."
        )
    return factor
