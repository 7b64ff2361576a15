"""Loads the compiled core, and explains a load that fails."""

import importlib.metadata

# First, so that the core shares the OpenMP runtime that PyTorch loads.
import torch

_VERSIONS = f"narrowbit {importlib.metadata.version('narrowbit')} under torch {torch.__version__}"

try:
    import narrowbit._native as native
except ImportError as error:
    raise ImportError(
        f"{_VERSIONS} could not load its compiled core ({error}). Reinstall narrowbit on this "
        "machine with `pip install --force-reinstall --no-deps .` in its source folder."
    ) from error

try:
    native.bind_tensor_types(torch.Tensor, torch.nn.Parameter)
except (AttributeError, RuntimeError, ValueError) as error:
    raise ImportError(
        f"{_VERSIONS} cannot exchange tensors ({error}). Install torch 2.10 or newer."
    ) from error

__all__ = ["native"]
