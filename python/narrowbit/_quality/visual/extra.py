"""Late imports of what only the `diffusion` extra installs."""

import importlib
from typing import Any


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"pictures and clips need {error.name}: pip install 'narrowbit[diffusion]'"
        ) from error
