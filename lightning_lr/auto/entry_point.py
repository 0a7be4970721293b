"""What Lightning calls for every Trainer. It is installed beside the package, so that using it imports nothing."""

import os
from typing import Any


def callbacks() -> list[Any]:
    """Return the callback that `LIGHTNING_LR` asks for, if any."""
    if not os.environ.get("LIGHTNING_LR", "").strip():
        return []
    from lightning_lr.auto import environment

    return [environment.callback()]
