"""Prints messages and warnings on rank zero."""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_lr.control.history import Event, sentence
from lightning_lr.schedules import checks
from lightning_lr.schedules.secrets import hide_in_text
from lightning_lr.trainer.adapters import other_callbacks


def say(line: str) -> None:
    rank_zero_info(f"lightning_lr: {hide_in_text(line)}")


def announce(event: Event | None) -> None:
    if event is not None:
        say(sentence(event))


class Warner:
    """Warns on rank zero, once for each topic."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._topics: set[str] = set()

    def __call__(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._topics and self._trainer.is_global_zero:
            self._topics.add(topic or message)
            checks.warn(message)

    def has_warned(self, topic: str) -> bool:
        return topic in self._topics

    def about_length(self, message: str, topic: str | None = None) -> None:
        if not other_callbacks.is_dev_run(self._trainer):
            self(message, topic)
