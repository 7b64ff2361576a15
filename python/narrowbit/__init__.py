"""Quantize models to 8 or 4 bits and run them fast, with the same bits on CPU and GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from narrowbit._attention import import_hook as _import_hook

if TYPE_CHECKING:
    from narrowbit import compat, ops
    from narrowbit._api import load, optimize, quantize, save
    from narrowbit._attention.drop_in import attention
    from narrowbit._checkpoint import NarrowbitConfig, QuarkConfig, register, unregister
    from narrowbit._nn import QuantizedLinear
    from narrowbit._plan import Plan
    from narrowbit._quality.gate import gate
    from narrowbit._quality.reports import Report
    from narrowbit._tune import UnmetLimitError, tune

__all__ = [
    "NarrowbitConfig",
    "Plan",
    "QuantizedLinear",
    "QuarkConfig",
    "Report",
    "UnmetLimitError",
    "attention",
    "compat",
    "gate",
    "load",
    "ops",
    "optimize",
    "quantize",
    "register",
    "save",
    "tune",
    "unregister",
]

# Importing PyTorch takes seconds, which `narrowbit --help` should not pay.
_HOMES = {
    "Plan": "_plan",
    "QuantizedLinear": "_nn",
    "Report": "_quality.reports",
    "attention": "_attention.drop_in",
    "gate": "_quality.gate",
    **dict.fromkeys(("load", "optimize", "quantize", "save"), "_api"),
    **dict.fromkeys(("UnmetLimitError", "tune"), "_tune"),
    **dict.fromkeys(("NarrowbitConfig", "QuarkConfig", "register", "unregister"), "_checkpoint"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        value: Any = importlib.import_module("importlib.metadata").version(__name__)
    elif name in _HOMES:
        value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    elif name in __all__:
        value = importlib.import_module(f"{__name__}.{name}")
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__


_import_hook.install()
