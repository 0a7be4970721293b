"""Reading this library's state from a checkpoint, without its weights and without running its code."""

import copy
import gc
import pickle
import re
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_lr.schedules.secrets import hide_in_path
from lightning_lr.trainer.checkpoint import EMPTY_LOOP, states_in

_LEVELS_SEARCHED = 5
# Within a checkpoint's folder: that of FSDP and ModelParallelStrategy, of ZeRO stages 0 to 2, and of stage 3.
_STATE_FILES = ("meta.pt", "mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")


def read_states(path_or_url: str | Path) -> dict[str, Any]:
    given = hide_in_path(path_or_url)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            path = _local_file(str(path_or_url), folder)
        except Exception as error:  # Its text may quote the whole URL.
            raise OSError(f"{given} cannot be read ({type(error).__name__}): check it, or try again.") from None
        if path is None:
            raise FileNotFoundError(f"There is no file {given}: check the path.")
        if path.is_dir():
            raise ValueError(
                f"{given} is a folder without a meta.pt or a checkpoint/*_model_states.pt, so it is no checkpoint "
                "of FSDP, ModelParallelStrategy or DeepSpeed. Give a .ckpt file or folder."
            )
        states = _states_of(_load(path, given))
        gc.collect()  # This ends the mapping. Windows does not delete a file that is mapped.
    if not states:
        raise ValueError(f"{given} holds no lightning_lr state: it was saved without a schedule, or as weights only.")
    return states


def _states_of(checkpoint: Any) -> dict[str, Any]:
    """Return the states, which share no memory with the file."""
    states = (states_in(checkpoint) if isinstance(checkpoint, dict) else {}) or _scheduler_states(checkpoint)
    return copy.deepcopy(states)


def _local_file(path_or_url: str, downloads: str) -> Path | None:
    """Return the file that holds the state, a folder if there is no such file in the one given, or None."""
    filesystem, path = url_to_fs(path_or_url)
    if filesystem.isdir(path):
        inside = [f"{path}/{folder}{name}" for folder in ("", "checkpoint/") for name in _STATE_FILES]
        path = next(filter(filesystem.isfile, inside), None)
        if path is None:
            return Path(downloads)
    if not filesystem.isfile(path):
        return None
    if isinstance(filesystem, LocalFileSystem):
        return Path(path)
    filesystem.get_file(path, f"{downloads}/checkpoint")  # Only a local file can be memory-mapped.
    return Path(downloads, "checkpoint")


def _scheduler_states(checkpoint: Any) -> dict[str, Any]:
    """Those of `ScheduledLR`, wherever a Fabric or plain checkpoint keeps them, given the part that a callback adds."""
    found = []
    level = [checkpoint]
    for _ in range(_LEVELS_SEARCHED):
        found += [
            item for item in level if isinstance(item, dict) and {"version", "hyperparameter", "run"} <= item.keys()
        ]
        holders = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        level = [inner for item in holders for inner in (item.values() if isinstance(item, dict) else item)]
    return {str(number): {"loop": EMPTY_LOOP} | state for number, state in enumerate(found)}


def _load(path: Path, given: str) -> Any:
    not_one = f"{given} is not a checkpoint, or is cut short or damaged: give a .ckpt file that Lightning saved."
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(not_one)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if named is None:
            raise ValueError(not_one) from None
        raise ValueError(
            f"{given} holds more than weights and plain values ({named[1]}). Reading it could "
            "run code, so it is not read. Keep such objects out of save_hyperparameters()."
        ) from None
    except Exception:  # torch raises nearly every kind of error on a damaged archive.
        raise ValueError(not_one) from None
