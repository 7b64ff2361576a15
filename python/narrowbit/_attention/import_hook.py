"""Offers our attention to transformers once both are imported, in either order.

transformers has no plug-in mechanism, and importing it takes seconds that many users of narrowbit
need not pay.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_WATCHED = "transformers.modeling_utils"
_REGISTRAR = "narrowbit._attention.registration"


def install() -> None:
    if sys.modules.get(_WATCHED) is None:
        sys.meta_path.insert(0, _Finder())
    else:
        _register()


def _register() -> None:
    """A transformers release that we do not fit must still load its own models."""
    try:
        importlib.import_module(_REGISTRAR)
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f'attn_implementation="narrowbit" is not available with this transformers: {error}',
            stacklevel=1,
        )


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._inner
        self._inner.exec_module(module)
        _register()
