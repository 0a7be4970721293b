"""Tells the user: on rank zero, without the secrets of any URL, and each warning only once in a fit.

What has been told is kept on the Trainer as plain text, so any code that has the Trainer can report.
"""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_lr.control.history import Event, sentence
from lightning_lr.schedules import checks
from lightning_lr.trainer.adapters import other_callbacks

_TOPICS = "_lightning_lr_topics"


def say(line: str) -> None:
    rank_zero_info(checks.signed(line))


def say_once(trainer: Trainer, line: str, topic: str | None = None) -> None:
    if _is_news(trainer, topic or line):
        say(line)


def announce(event: Event | None) -> None:
    if event is not None:
        say(sentence(event))


def warn(trainer: Trainer, message: str, topic: str | None = None) -> None:
    """Warn, unless this fit has already been told of that topic. By default each message is its own topic."""
    if _is_news(trainer, topic or message) and trainer.is_global_zero:
        checks.warn(message)


def warn_of_length(trainer: Trainer, message: str, topic: str | None = None) -> None:
    """Warn of what follows from the run's length, unless `fast_dev_run` has cut it short on purpose."""
    if not other_callbacks.is_dev_run(trainer):
        warn(trainer, message, topic)


def warn_on_this_rank(message: str) -> None:
    """Warn of what rank zero cannot know."""
    checks.warn(message)


def has_told(trainer: Trainer, topic: str) -> bool:
    return topic in _topics(trainer)


def forget(trainer: Trainer) -> None:
    """Let the next fit or search be told everything afresh."""
    _topics(trainer).clear()


def _is_news(trainer: Trainer, topic: str) -> bool:
    is_news = not has_told(trainer, topic)
    _topics(trainer).add(topic)
    return is_news


def _topics(trainer: Trainer) -> set[str]:
    topics: set[str] = vars(trainer).setdefault(_TOPICS, set())
    return topics
