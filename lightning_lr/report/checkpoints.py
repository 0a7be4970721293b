"""Reading this library's state from a checkpoint, without its weights and without running its code."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from lightning_lr.trainer.checkpoint import states_in


def read_states(given: str | Path) -> dict[str, Any]:
    path = Path(given).expanduser()
    if path.is_dir():
        if not (path / "meta.pt").is_file():
            raise ValueError(
                f"{given} is a folder without a meta.pt, so it is no sharded checkpoint of FSDP or "
                "ModelParallelStrategy. For DeepSpeed, give the mp_rank_00_model_states.pt within it."
            )
        path /= "meta.pt"
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {given}: check the path.")
    checkpoint = _load(path)
    states = states_in(checkpoint) if isinstance(checkpoint, dict) else {}
    if not states:
        raise ValueError(f"{given} holds no lightning_lr state: it was saved without a schedule, or as weights only.")
    return states


def _load(path: Path) -> Any:
    not_one = f"{path} is not a checkpoint, or is cut short or damaged: give a .ckpt file that Lightning saved."
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(not_one)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"{path} holds more than weights and plain values{f' ({named[1]})' if named else ''}. Reading it could "
            "run code, so it is not read. Keep such objects out of save_hyperparameters()."
        ) from None
    except Exception:  # torch raises nearly every kind of error on a damaged archive.
        raise ValueError(not_one) from None
