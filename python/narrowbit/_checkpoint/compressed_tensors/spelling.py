"""How the format spells each part of a scheme. The reader and the writer share these tables."""

from typing import Any

from narrowbit._checkpoint.coding.specs import Element
from narrowbit._nn.schemes import Activations

METHOD = "compressed-tensors"

# Each holds one byte a weight, as [N, K].
PLAIN_FORMATS = ("int-quantized", "float-quantized", "naive-quantized")
PACKED_FORMAT = "pack-quantized"

# The `type` and `num_bits` of each.
ELEMENTS: dict[Element, tuple[str, int]] = {
    "int8": ("int", 8),
    "fp8": ("float", 8),
    "int4": ("int", 4),
    "mxfp4": ("float", 4),
    "nvfp4": ("float", 4),
}

ACTIVATIONS: dict[Activations, dict[str, Any]] = {
    "token": {"strategy": "token", "dynamic": True},
    "static": {"strategy": "tensor", "dynamic": False},
    "tensor": {"strategy": "tensor", "dynamic": True},
    "group": {"strategy": "group", "dynamic": True, "group_size": 128},
}

# The format has no place for GPT-2's Conv1D: its own loader would skip those layers and take their
# codes for float weights. It rejects unknown keys among a group's `weights`, so this one turns
# that silent fault into an error. Version 1 stores such a weight as [N, K], like any other.
CONV1D_KEY = "conv1d_needs_narrowbit"
CONV1D_MARK = {"version": 1}
