"""Optional libraries, imported on demand."""

import importlib
from types import ModuleType


class MissingExtraError(ModuleNotFoundError):
    pass


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f'This needs {package}, which cannot be imported. In a clone of lightning_lr, run: pip install ".[{extra}]"'
        ) from error
