"""Decides which files a `ModelCheckpoint` saves and removes."""

from typing import Any

from lightning.pytorch import Trainer


def last_saved_step(saver: Any) -> int:
    return int(saver._last_global_step_saved)


def count_versions(saver: Any) -> None:
    """Make it add a version to a name that is taken."""
    saver._enable_version_counter = True


def forget_saved_files(saver: Any) -> None:
    """Make it forget the files that it has saved or has been told of, so that it removes none of them."""
    saver.best_k_models = {}
    saver.best_model_path = ""
    saver.best_model_score = None
    saver.kth_best_model_path = ""
    saver.last_model_path = ""
    saver._last_checkpoint_saved = ""


def free_path(saver: Any, trainer: Trainer, name: str) -> str:
    """Return a path in its folder, with a version where it would add one. This is a collective call."""
    path: str = saver.format_checkpoint_name({}, name)
    version = saver.STARTING_VERSION
    while saver._enable_version_counter and saver.file_exists(path, trainer):
        path = saver.format_checkpoint_name({}, name, ver=version)
        version += 1
    return path


def save_as_final(saver: Any, trainer: Trainer, path: str | None, *, ranks_it: bool) -> None:
    """Let it save this step as its last, and as its best if it is. `path` is a checkpoint of this step, if any."""
    candidates = saver._monitor_candidates(trainer)
    if path is not None:
        saver._last_checkpoint_saved = path  # What `save_last="link"` points at.
    if ranks_it and (saver.monitor in candidates or (saver.monitor is None and path is None)):
        saver._save_topk_checkpoint(trainer, candidates)
    saver._save_last_checkpoint(trainer, candidates)
